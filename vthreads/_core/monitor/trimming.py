"""Gives memory back to the system after a burst of threads has ended.

Parked stacks are copied to the C heap, and glibc keeps that memory for the process once they are
freed. After 300,000 threads that is most of a gigabyte.
"""

from vthreads._os import libc

_BURST = 10_000  # Fewer threads than this leave only a few tens of megabytes.


class Trimmer:
    """It belongs to the monitor."""

    def __init__(self) -> None:
        self._last = 0
        self._trim_below = 0

    def look(self, threads: int, is_idle: bool) -> None:
        """Trim once three quarters of the threads have ended, and the rest have stopped ending."""
        has_settled, self._last = is_idle or threads >= self._last, threads
        if threads >= _BURST:
            self._trim_below = max(self._trim_below, threads // 4)
        if has_settled and threads < self._trim_below:
            self._trim_below = threads // 4  # The rest may end later.
            libc.trim_heap()
