"""Which of one carrier's waiters wait for which descriptors. Any number may share one.

The carrier owns the table. A waiter stays in it until its own thread has resumed, so that whoever
closes a descriptor can find every call still in progress on it.
"""

from collections.abc import Sequence

from vthreads._core.waiter import FileWaiter
from vthreads._os import poller
from vthreads._os.poller import FAILED
from vthreads._os.sections import atomic_step

_CROWD = 4  # how many waiters one report wakes


class Watches:
    __slots__ = ("poller", "table")

    @atomic_step
    def __init__(self) -> None:
        self.poller = poller.new_poller()
        self.table: dict[int, list[tuple[int, FileWaiter]]] = {}  # events and waiter, by descriptor

    @atomic_step
    def add(self, fd: int, events: int, waiter: FileWaiter) -> None:
        watching = self.table.get(fd)
        if watching is None:
            self.table[fd] = [(events, waiter)]
        else:
            watching.append((events, waiter))
            for wanted, other in watching:
                if other.ticket:
                    events |= wanted
        self.poller.arm(fd, events)

    @atomic_step
    def remove(self, fd: int, events: int, waiter: FileWaiter) -> None:
        watching = self.table[fd]
        if len(watching) == 1:
            del self.table[fd]
        else:
            watching.remove((events, waiter))

    @atomic_step
    def deliver(self, reports: Sequence[tuple[int, int]]) -> None:
        """Wake the waiters whose descriptors the poller has reported."""
        table = self.table
        for fd, happened in reports:
            watching = table.get(fd)
            if watching is None:
                if fd == self.poller.bell.fd:
                    self.poller.bell.silence()
                continue
            still_wanted = 0
            # Few of a crowd can be served. If the descriptor stays ready it is reported again.
            room = len(watching) if happened & FAILED else _CROWD
            for wanted, waiter in watching:
                if room and happened & (wanted | FAILED):
                    room -= waiter.wake()
                elif waiter.ticket:
                    still_wanted |= wanted
            if still_wanted:
                self._rearm(fd, still_wanted)

    @atomic_step
    def _rearm(self, fd: int, events: int) -> None:
        try:
            self.poller.arm(fd, events)
        except OSError:  # closed behind our back: the calls will find that out themselves
            for _, waiter in self.table[fd]:
                waiter.wake()
