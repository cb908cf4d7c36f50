"""Running under a limit on memory, where an allocation can fail.

A switch copies the C stack to the heap, and greenlet ends the process if that fails. So a carrier
under a limit keeps a reserve. It lets the reserve go when it finds no room for a switch, and takes
it back before users' code runs again. A process without a limit pays nothing for this.
"""

import resource
from mmap import MAP_PRIVATE, mmap

from vthreads._config import FREE_THREADED
from vthreads._cpython.patching import original

_SWITCH = 64 << 10  # This is many times the C stack of a usual thread.
# Small blocks can be taken back around what a switch has kept. The free-threaded allocator reuses
# a block only for another of its size, so there each is as large as a switch is checked for.
_BLOCK = _SWITCH // 4 if FREE_THREADED else 4 << 10
_BLOCKS = (1 << 20) // _BLOCK
_THREAD = 24 << 10  # A new thread needs about this much address space.
_MARGIN = 2 << 20  # New threads leave this much to those that exist.

_getrlimit = original(resource.getrlimit)


def is_limited() -> bool:
    """Whether allocations will fail at a limit. At a cgroup's, the kernel kills the process."""
    return (
        _getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        or _getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
    )


def has_room_for_threads(count: int) -> bool:
    """Python maps a thread's frames from the system, so free room on the heap does not help."""
    try:
        mmap(-1, _MARGIN + count * _THREAD, flags=MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    return True


def _can_allocate(size: int) -> bool:
    try:
        bytes(size)
    except MemoryError:
        return False
    return True


class Reserve:
    """Memory that one carrier holds, so that it can free some when a switch finds none."""

    __slots__ = ("_blocks",)

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self.refill()

    def make_room(self) -> bool:
        """Call this just before a switch. Return False if even the reserve is not enough."""
        if _can_allocate(_SWITCH):
            return True
        self._blocks.clear()
        return _can_allocate(_SWITCH // 4)  # Saved stacks may have broken the reserve up.

    def refill(self) -> None:
        try:
            while len(self._blocks) < _BLOCKS:
                self._blocks.append(bytes(_BLOCK))
        except MemoryError:
            pass
