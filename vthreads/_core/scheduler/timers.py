"""One carrier's timers. Only that carrier touches them.

A timer only notifies its waiter, which reads the clock itself, so nothing needs cancelling. Timers
of waits that have ended are swept out whenever the heap has doubled.

Behind a long queue of woken tasks, a heartbeat would stop for as long as they all take, which is
0.1 s behind 500 turns of 0.2 ms. So a few sleepers may pass such a queue, for at most half of the
time. They never pass each other. A timeout does not pass, since one of those tasks may still end
its wait.
"""

from collections import deque
from heapq import heapify, heappop, heappush

from vthreads._core import sweeping
from vthreads._core.task import SLEEP, Task, Wait

LONG_QUEUE = 32
FEW_SLEEPERS = 16
_LONGEST_BREAK = 0.01

Ticket = list[Task]  # A sleeper's is empty once it has run.


class Timers:
    __slots__ = ("_next_pass", "_passed", "_passed_at", "_queued", "_sweep_at", "heap", "passing")

    def __init__(self) -> None:
        self.heap: list[tuple[float, Wait]] = []
        self._sweep_at = sweeping.FIRST_SWEEP
        self.passing: list[Ticket] = []  # These sleepers are due, and wait for their turn to pass.
        # These are the last sleepers to have passed the queue, and to have joined its end.
        self._passed: Ticket | None = None
        self._queued: Ticket = []
        self._passed_at = self._next_pass = 0.0

    def add(self, deadline: float, waiter: Wait) -> None:
        heap = self.heap
        if len(heap) >= self._sweep_at:
            heap[:] = [timer for timer in heap if timer[1].ticket]
            heapify(heap)
            self._sweep_at = sweeping.next_sweep(len(heap))
        heappush(heap, (deadline, waiter))

    def fire(self, now: float, ready: deque[Task]) -> float | None:
        """Make ready each task whose time has come. Return the next deadline."""
        heap, passing = self.heap, self.passing
        while heap:
            deadline, waiter = heap[0]
            ticket = waiter.ticket
            if deadline > now and ticket:
                break
            heappop(heap)
            if waiter.on is SLEEP and ticket:
                if passing or (not self._queued and len(ready) > LONG_QUEUE):
                    passing.append(ticket)
                    continue
                self._queued = ticket
            ready.extend(ticket.copy())
        if passing or self._passed is not None:
            self._let_pass(now, ready)
        return heap[0][0] if heap else None

    def _let_pass(self, now: float, ready: deque[Task]) -> None:
        if self._passed is not None and not self._passed:
            self._passed, self._next_pass = None, now + min(now - self._passed_at, _LONGEST_BREAK)
        if not self.passing:
            return
        sleepers = [task for ticket in self.passing for task in ticket.copy()]
        if len(ready) <= LONG_QUEUE or len(sleepers) > FEW_SLEEPERS:
            ready.extend(sleepers)
            self._queued = self.passing[-1]
        elif self._passed is None and now >= self._next_pass:
            ready.extendleft(reversed(sleepers))
            self._passed, self._passed_at = self.passing[-1], now
        else:
            return
        self.passing.clear()
