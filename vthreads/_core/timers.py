"""One carrier's timers. Only that carrier touches them.

A timer only nudges its waiter, which reads the clock itself, so nothing needs cancelling. Timers
of waits that have ended are swept out whenever the heap has doubled.
"""

from collections import deque
from heapq import heapify, heappop, heappush

from vthreads._core.task import Task
from vthreads._core.waiter import Waiter
from vthreads._os.sections import atomic_step

_SMALLEST_SWEEP = 1024


class Timers:
    __slots__ = ("_sweep_at", "heap")

    @atomic_step
    def __init__(self) -> None:
        self.heap: list[tuple[float, Waiter]] = []
        self._sweep_at = _SMALLEST_SWEEP

    @atomic_step
    def add(self, deadline: float, waiter: Waiter) -> None:
        heap = self.heap
        if len(heap) >= self._sweep_at:
            heap[:] = [timer for timer in heap if timer[1].ticket]
            heapify(heap)
            self._sweep_at = 2 * len(heap) + _SMALLEST_SWEEP
        heappush(heap, (deadline, waiter))

    @atomic_step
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
