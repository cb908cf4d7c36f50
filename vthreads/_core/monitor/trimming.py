"""Gives memory back to the system after a burst of threads has ended.

Parked stacks are copied to the C heap, and glibc keeps that memory for the process once they are
freed. After 300,000 threads that is most of a gigabyte.
"""

from vthreads._os import libc

_BURST = 10_000  # Fewer threads than this leave only a few tens of megabytes.


class Trimmer:
    """It belongs to the monitor."""

    def __init__(self) -> None:
        self._peak = self._last = 0

    def look(self, threads: int, is_idle: bool) -> None:
        """Trim once most of the threads have ended, and the rest have stopped ending."""
        has_settled = is_idle or threads >= self._last
        self._peak, self._last = max(self._peak, threads), threads
        if has_settled and self._peak >= _BURST + 2 * threads:
            self._peak = threads
            libc.trim_heap()
