"""The monitor's watch on one carrier: it ends long turns, and finds calls that hold the carrier.

Both go by one preemption request, which is armed once a turn has lasted for a while. If the task is
running Python code, it answers, and `preemption.py` decides what becomes of it. If the request goes
unanswered while the task stays at one instruction, the task is inside a call. The carrier is then
pinned, so new tasks go elsewhere, and the call is timed and recorded as a stall.

Only the monitor's thread runs this code, apart from `report_open_stall`.
"""

from types import CodeType

from vthreads._config import gil_enabled
from vthreads._core.monitor import forcing, pacing
from vthreads._core.monitor.stalls import SHORTEST_STALL, Stall
from vthreads._core.monitor.time_accounts import Interval, UsageMeter, time_in_call, time_with_gil
from vthreads._core.scheduler.carrier import Carrier, PoolState
from vthreads._core.scheduler.pool import Pool
from vthreads._core.task import HALTED
from vthreads._cpython.preemption_requests import WHOLE_STACK, PreemptionRequest
from vthreads._os.thread_usage import Usage

TICK = 0.01  # The monitor looks at least this often while any carrier is awake.
# Without the GIL each request stops every core, which costs a pool that computes a fifth of its
# speed. So a turn there lasts this many slices, if only other computations wait for it.
_LONG_TURN = 10


class Watch:
    def __init__(self, pool: Pool, carrier: Carrier, request: PreemptionRequest) -> None:
        self._pool, self._carrier, self._request = pool, carrier, request
        self._meter = UsageMeter(carrier)
        self._progress = 0.0  # The carrier last ran Python code then, as far as is known.
        self.tries = 0  # The request has been armed so often since then.
        # These describe the call in progress, from the look that first saw it.
        self._instruction: tuple[CodeType, int] | None = None
        self._sightings = 0
        self._seconds = 0.0
        self._stall: Stall | None = None

    def look(self, interval: Interval) -> float:
        """Return how soon to look again."""
        carrier, now = self._carrier, interval.now
        progress = max(carrier.mounted_at, carrier.answered_at)
        is_idle = carrier.is_idle or carrier.state is HALTED
        has_moved = progress != self._progress
        usage = self._meter.read() if has_moved or not is_idle else None
        if is_idle or has_moved:
            self.reset()
            self._progress = progress
        time_slice = self._pool.settings.time_slice or TICK
        if is_idle:
            return time_slice

        instruction = self._request.call_in_progress() if self.tries else None
        if instruction is not None and instruction == self._instruction:
            self._follow_call(interval, usage)
        else:
            self._end_call()
            if usage is not None and (kept := time_with_gil(interval, usage, now - progress)):
                self._add_to_stall(kept, keeps_gil=True)
                self._end_call()

        forced_at = forcing.due_at(carrier.task)
        due = min(progress + self._longest_silence(interval, usage), forced_at)
        if now < due and not self.tries:
            return min(min(max(due, progress + time_slice), forced_at) - now, time_slice)
        self.tries += 1
        self._instruction = instruction or self._request.call_in_progress()
        self._request.arm(WHOLE_STACK if forced_at <= now else self.tries)
        return TICK if carrier.pinned else min(time_slice, SHORTEST_STALL)

    def _longest_silence(self, interval: Interval, usage: Usage | None) -> float:
        """For how long the task may go on before it is asked to answer."""
        if self._pool.state is PoolState.EXITING or pacing.requests:
            return 0.0
        is_computing = interval.contended if gil_enabled() else usage is not None and usage.runnable
        time_slice = self._pool.settings.time_slice or TICK
        if is_computing and not gil_enabled() and not self._carrier.has_urgent_work(interval.now):
            return _LONG_TURN * min(time_slice, TICK)
        return min(time_slice, TICK if is_computing else SHORTEST_STALL)

    def _follow_call(self, interval: Interval, usage: Usage | None) -> None:
        self._sightings += 1
        # Time alone proves nothing, since a collection or a busy machine stops every thread at
        # once.
        if self._sightings > 1 and interval.now - self._progress >= TICK:
            self._carrier.pinned = True
        self._add_to_stall(time_in_call(interval, usage), keeps_gil=False)

    def _add_to_stall(self, seconds: float, keeps_gil: bool) -> None:
        self._seconds += seconds
        if self._stall is None and self._seconds >= SHORTEST_STALL:
            self._stall = Stall(self._pool, self._carrier, self._request.stack(), keeps_gil)
        if self._stall is not None:
            self._stall.has_lasted(self._seconds)

    def _end_call(self) -> None:
        self.report_open_stall()
        self._instruction, self._sightings, self._seconds, self._stall = None, 0, 0.0, None

    def reset(self) -> None:
        """The carrier has run Python code, or has retired."""
        if self.tries:
            self.tries = 0
            self._request.disarm()
            self._carrier.pinned = False
            self._end_call()

    def report_open_stall(self) -> None:
        if (stall := self._stall) is not None:
            stall.ends()
