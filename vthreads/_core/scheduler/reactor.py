"""A reactor: which of one carrier's waiters wait for which descriptors. Many may share one.

The carrier owns the table. A waiter stays in it until its own thread has resumed, so that whoever
closes a descriptor can find every call still in progress on it.
"""

from collections.abc import Sequence

from vthreads._core.waiter import FileWaiter
from vthreads._os import poller
from vthreads._os.poller import FAILED

_CROWD = 4  # One report wakes at most this many waiters.


class Reactor:
    __slots__ = ("poller", "sent_on", "table")

    def __init__(self) -> None:
        self.poller = poller.new_poller()
        # This lists each descriptor's waiters, with the events that they want.
        self.table: dict[int, list[tuple[int, FileWaiter]]] = {}
        self.sent_on = -1  # The running task has just written to this socket.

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

    def remove(self, fd: int, events: int, waiter: FileWaiter) -> None:
        watching = self.table[fd]
        if len(watching) == 1:
            del self.table[fd]
        else:
            watching.remove((events, waiter))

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

    def _rearm(self, fd: int, events: int) -> None:
        try:
            self.poller.arm(fd, events)
        except OSError:  # It was closed without our knowledge, as the calls will find out.
            for _, waiter in self.table[fd]:
                waiter.wake()
