"""The monitor: an OS thread that watches the carriers, and sleeps when they all do.

It arms the preemption request of a carrier whose task has overrun its slice. A preemption request
that stays silent means that no Python code is running there: the carrier is pinned, and new threads
should go elsewhere. What is counted and logged of that is decided in `stalls.py`, which needs more
proof.
"""

from collections.abc import Callable, Sequence

from vthreads._config import FREE_THREADED, gil_enabled
from vthreads._core import lifecycle, notices
from vthreads._core.monitor import forcing, pacing, preemption
from vthreads._core.monitor.stalls import Interval, StallWatch, Stopwatch
from vthreads._core.monitor.standby import standby
from vthreads._core.scheduler import bound_carrier
from vthreads._core.scheduler.carrier import Carrier, PoolState
from vthreads._core.scheduler.pool import Pool
from vthreads._core.task import DOZING, HALTED
from vthreads._cpython import gc_state, sections
from vthreads._cpython.preemption_requests import PreemptionRequest
from vthreads._os.unpatched import monotonic

_TICK = 0.01
_SHORTEST_TICK = 0.0005
_PINNED_AFTER = 2  # A thread must be seen at one instruction so often, a tick or so apart.
_WHOLE_STACK = 12  # So many tries wire every caller, among which a forced interrupt seeks a loop.
_ALONE = 0.05  # A task that keeps nobody waiting is checked only for pins, and less often.
# Without the GIL a preemption request stops every core, which may then take milliseconds to get
# going. So tasks that only compute take longer turns, and those end together on every carrier.
_SLICES_AMONG_PEERS, _LONGEST_BEAT = 10, 0.1


def _due(carrier: Carrier, progress: float, now: float) -> float:
    """When to arm the preemption request for a task that has been running since `progress`."""
    time_slice = carrier.pool.settings.time_slice
    if carrier.pool.state is PoolState.EXITING or pacing.requests:
        return progress
    if not time_slice and carrier.queues.unstarted:
        return progress + _TICK
    timer_is_due = any(deadline <= now for deadline, _ in carrier.timers.heap[:1])
    queues = carrier.queues
    awaited = queues.unstarted or queues.ready or queues.yielded or carrier.reactor.table
    if time_slice and (awaited or timer_is_due):
        return progress + min(time_slice, 2 * _TICK)
    has_peers = time_slice and carrier.queues.preempted
    if gil_enabled():
        return progress + (min(time_slice, _ALONE) if has_peers else _ALONE)
    beat = min(time_slice * _SLICES_AMONG_PEERS, _LONGEST_BEAT) if has_peers else _LONGEST_BEAT
    return (round(progress / beat) + 1) * beat


def _look_at_bound_carriers(now: float) -> None:
    """They are never preempted, so they are stopped only for an exception or a collection."""
    for carrier in bound_carrier.watched.copy():
        bound_carrier.watched.discard(carrier)  # Whoever changes the task adds it afterwards.
        task, request = carrier.task, carrier.preemption_request
        has_exception = preemption.has_async_exception(task)
        if request is not None and (has_exception or forcing.may_come(task)):
            bound_carrier.watched.add(carrier)
            if has_exception or forcing.due_at(task) <= now:
                request.arm(_WHOLE_STACK)
    for each in bound_carrier.alive.copy().values() if pacing.requests else ():
        if each is not None and each.task.waiter is None and (request := each.preemption_request):
            request.arm(1)


class _Overrun:
    """A carrier with an armed request."""

    def __init__(self, progress: float) -> None:
        self.progress = progress  # It last ran Python code then, as far as we know.
        self.looks = self.sightings = 0
        self.looked_at = 0.0
        self.place: object = None


class Monitor:
    def __init__(self, pools: Callable[[], Sequence[Pool]]) -> None:
        self._pools = pools
        self._overruns: dict[Carrier, _Overrun] = {}
        self._watches: dict[Carrier, StallWatch] = {}

    def run(self) -> None:
        sections.stay_inside()
        lifecycle.monitor_start.run()
        stopwatch = Stopwatch()
        standby.signal.wait()
        notices.keep_running("monitor", lambda: self._watch(stopwatch))

    def _watch(self, stopwatch: Stopwatch) -> None:
        pause = 0.0
        while True:
            now = monotonic()
            is_collecting = bool(gc_state.in_progress)
            interval = stopwatch.lap(now, pause)
            if is_collecting:  # That has kept the GIL, and no call is to blame.
                interval = interval._replace(gil_wait=0)
            pause = min(_TICK, self._look_for_stalls(interval))
            pacing.tick(now)
            _look_at_bound_carriers(now)
            for pool in self._pools():
                for carrier in pool.carriers:
                    if carrier.preemption_request is not None:
                        pause = min(pause, self._look_at(carrier, carrier.preemption_request, now))
                pool.rebalance()
            asleep = standby.fall_asleep(self._all_dozing)
            pause = 0 if asleep else max(pause, _SHORTEST_TICK)
            standby.signal.wait(pause or None)

    def _look_for_stalls(self, interval: Interval) -> float:
        """Return how soon to look again."""
        earlier = self._watches
        self._watches = {
            carrier: earlier.get(carrier) or StallWatch(pool, carrier, carrier.preemption_request)
            for pool in self._pools()
            for carrier in pool.carriers
            if carrier.preemption_request is not None
        }
        for retired in earlier.keys() - self._watches.keys():
            earlier[retired].finish()
        return min((watch.look(interval) for watch in self._watches.values()), default=_TICK)

    def _all_dozing(self) -> bool:
        following = any(watch.is_following for watch in self._watches.values())
        bound = bound_carrier.watched or (FREE_THREADED and bound_carrier.alive)
        return not (self._overruns or following or bound) and all(
            carrier.state is DOZING for pool in self._pools() for carrier in pool.carriers
        )

    def _look_at(self, carrier: Carrier, request: PreemptionRequest, now: float) -> float:
        """Return how soon to look again."""
        time_slice = carrier.pool.settings.time_slice or _TICK
        progress = max(carrier.mounted_at, carrier.answered_at)
        idle = carrier.task is carrier.idle_task or carrier.state is HALTED
        overrun = self._overruns.get(carrier)
        if overrun is not None and (idle or progress != overrun.progress):
            self._settle(carrier, request)
            overrun = None
        if idle:
            return time_slice
        forced_at = forcing.due_at(carrier.task)
        due = min(_due(carrier, progress, now), forced_at)
        if now < due:
            return min(due - now, time_slice)
        if overrun is None:
            overrun = self._overruns[carrier] = _Overrun(progress)
        overrun.looks += 1
        if overrun.looks > 1 and now - overrun.looked_at >= _TICK / 2:
            self._check_for_pin(carrier, request, now)
        request.arm(overrun.looks + (_WHOLE_STACK if forced_at <= now else 0))
        return time_slice if overrun.looks < 3 else _TICK

    def _check_for_pin(self, carrier: Carrier, request: PreemptionRequest, now: float) -> None:
        overrun = self._overruns[carrier]
        # Count sightings, not time: a collection or a busy machine can stop every thread at once.
        place = request.call_in_progress()
        overrun.sightings = overrun.sightings + 1 if place and place == overrun.place else 1
        overrun.place, overrun.looked_at = place, now
        if overrun.sightings >= _PINNED_AFTER:
            carrier.pinned = True

    def _settle(self, carrier: Carrier, request: PreemptionRequest) -> None:
        del self._overruns[carrier]
        if not (carrier in self._watches and self._watches[carrier].is_following):
            request.disarm()
        carrier.pinned = False

    def report_open_pins(self) -> None:
        for watch in list(self._watches.values()):
            watch.report_if_open()
