"""One run's virtual time, and the deadlines that its threads wait for."""

import itertools
import math
from heapq import heappop, heappush

from vthreads._core import SLEEP, Task, Wait
from vthreads._cpython.patching import original
from vthreads._os import unpatched

real_monotonic = original(unpatched.monotonic)
_real_time, _real_counter = original(unpatched.time.time), original(unpatched.time.perf_counter)

# Deadlines this close are one instant. Otherwise the rounding of sums such as 0.1 + 0.2 would
# decide their order, and that depends on where the clock began.
_TIE = 2e-7
_CREEP = 2.0**-20  # It is about a microsecond.
_EXACT = 1024  # A multiple of 1/1024 s is added to the clock without rounding.


class Clock:
    """It starts at the next whole second of each real clock, so that differences are exact."""

    def __init__(self) -> None:
        self.now = self.start = self._crept_to = float(math.ceil(real_monotonic()))
        self.wall_start = math.ceil(_real_time())
        self.counter_start = math.ceil(_real_counter())
        self.readings = 0  # It counts the program's readings since the clock last moved.
        self._timers: list[tuple[float, int, Wait]] = []
        self._order = itertools.count()

    @property
    def elapsed(self) -> float:
        return self.now - self.start

    def shown(self) -> float:
        """The time since the start, as the program sees it."""
        return max(self.now, self._crept_to) - self.start

    def creep(self) -> None:
        """Show the program a slightly later time, until the clock catches up with that."""
        self._crept_to = max(self.now, self._crept_to) + _CREEP

    def add(self, deadline: float, waiter: Wait) -> None:
        if deadline != math.inf:
            heappush(self._timers, (deadline, next(self._order), waiter))

    def next_deadline(self) -> float | None:
        timers = self._timers
        while timers:
            if timers[0][2].is_pending:
                return timers[0][0]
            heappop(timers)
        return None

    def has_only_sleepers(self) -> bool:
        return all(waiter.on is SLEEP for _, _, waiter in self._timers if waiter.is_pending)

    def advance(self, seconds: float) -> None:
        """Follow real time for a while, up to the next deadline at most."""
        self.now = max(self.now, min(self.now + seconds, self.next_deadline() or math.inf))
        self.readings = 0

    def jump(self) -> list[Task]:
        """Go to the next deadline. Return the tasks that wait for it, longest wait first."""
        timers = self._timers
        moment, order, waiter = heappop(timers)
        due = [(order, waiter)]
        latest = moment + _TIE
        while timers and timers[0][0] <= latest:
            deadline, order, waiter = heappop(timers)
            if waiter.is_pending:
                moment = deadline
                due.append((order, waiter))
        tasks = [task for _, waiter in sorted(due) if (task := waiter.waiting_task()) is not None]
        if moment > self.now:
            # The sum that gave the deadline may have been rounded down, and no wait may seem short.
            is_exact = ((moment - self.now) * _EXACT).is_integer()
            self.now = moment if is_exact else math.nextafter(moment, math.inf)
            self.readings = 0
        return tasks
