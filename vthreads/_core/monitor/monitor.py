"""The monitor: an OS thread that looks at each carrier in turn, and sleeps when they all do."""

from collections.abc import Callable, Sequence

from vthreads._config import FREE_THREADED
from vthreads._core import lifecycle, notices
from vthreads._core.monitor import forcing, pacing, preemption
from vthreads._core.monitor.standby import standby
from vthreads._core.monitor.time_accounts import Interval, Stopwatch
from vthreads._core.monitor.trimming import Trimmer
from vthreads._core.monitor.watch import TICK, Watch
from vthreads._core.scheduler import bound_carrier
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.scheduler.pool import Pool
from vthreads._core.scheduler.run_queues import ROUND
from vthreads._core.task import DOZING
from vthreads._cpython import gc_state, sections
from vthreads._cpython.preemption_requests import WHOLE_STACK
from vthreads._os.unpatched import Signal, monotonic


def _look_at_bound_carriers(now: float) -> None:
    """They are never preempted, so they are stopped only for an exception."""
    for carrier in bound_carrier.watched.copy():
        bound_carrier.watched.discard(carrier)  # Whoever changes the task adds it afterwards.
        task, request = carrier.task, carrier.preemption_request
        has_exception = preemption.has_async_exception(task)
        if request is not None and (has_exception or forcing.may_come(task)):
            bound_carrier.watched.add(carrier)
            if has_exception or forcing.due_at(task) <= now:
                request.arm(WHOLE_STACK)


class Monitor:
    def __init__(self, pools: Callable[[], Sequence[Pool]]) -> None:
        self._pools = pools
        self._watches: dict[Carrier, Watch] = {}
        self._trimmer = Trimmer()

    def run(self, begun: Signal) -> None:
        sections.stay_inside()
        lifecycle.monitor_start.run()  # It must be their proxy before any virtual thread starts.
        begun.send()
        stopwatch = Stopwatch()
        standby.signal.wait()
        notices.keep_running("monitor", lambda: self._loop(stopwatch))

    def _loop(self, stopwatch: Stopwatch) -> None:
        pause = 0.0
        while True:
            now = monotonic()
            is_collecting = bool(gc_state.in_progress)
            interval = stopwatch.lap(now, pause)
            if is_collecting:  # The collection has kept the GIL, and no call is to blame.
                interval = interval._replace(gil_wait=0)
            pacing.tick()
            _look_at_bound_carriers(now)
            pause = self._look_at_carriers(interval)
            for pool in self._pools():
                pool.rebalance()
            threads = sum(pool.thread_count() for pool in self._pools())
            self._trimmer.look(threads, self._may_sleep())
            if standby.fall_asleep(self._may_sleep):
                pause = 0.0
            sections.wait_idly(standby.signal.wait, pause or None)

    def _look_at_carriers(self, interval: Interval) -> float:
        """Return how soon to look again."""
        earlier = self._watches
        self._watches = {
            carrier: earlier.get(carrier) or Watch(pool, carrier, request)
            for pool in self._pools()
            for carrier in pool.carriers
            if (request := carrier.preemption_request) is not None
        }
        for retired in earlier.keys() - self._watches.keys():
            earlier[retired].reset()
        pauses = [watch.look(interval) for watch in self._watches.values()]
        return max(min([TICK, *pauses]), ROUND)

    def _may_sleep(self) -> bool:
        if bound_carrier.watched or (FREE_THREADED and bound_carrier.alive):
            return False
        return not any(watch.tries for watch in self._watches.values()) and all(
            carrier.state is DOZING for pool in self._pools() for carrier in pool.carriers
        )

    def report_open_stalls(self) -> None:
        """Any thread may call this, as the process exits."""
        for watch in list(self._watches.values()):
            watch.report_open_stall()
