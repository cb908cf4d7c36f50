"""One carrier's timers. Only that carrier touches them.

A timer only notifies its waiter, which reads the clock itself, so nothing needs cancelling. Timers
of waits that have ended are swept out whenever the heap has doubled.
"""

from collections import deque
from heapq import heapify, heappop, heappush

from vthreads._core.task import Task, Wait

_SMALLEST_SWEEP = 1024


class Timers:
    __slots__ = ("_sweep_at", "heap")

    def __init__(self) -> None:
        self.heap: list[tuple[float, Wait]] = []
        self._sweep_at = _SMALLEST_SWEEP

    def add(self, deadline: float, waiter: Wait) -> None:
        heap = self.heap
        if len(heap) >= self._sweep_at:
            heap[:] = [timer for timer in heap if timer[1].ticket]
            heapify(heap)
            self._sweep_at = 2 * len(heap) + _SMALLEST_SWEEP
        heappush(heap, (deadline, waiter))

    def fire(self, now: float, ready: deque[Task]) -> float | None:
        """Make ready each task whose time has come. Return the next deadline."""
        heap = self.heap
        while heap:
            deadline, waiter = heap[0]
            if deadline > now and waiter.ticket:
                return deadline
            heappop(heap)
            ready.extend(waiter.ticket.copy())
        return None
