"""A reactor: which of one carrier's waiters wait for which descriptors. Many may share one.

The carrier owns the table. A waiter stays in it until its own thread has resumed, so that whoever
closes a descriptor can find every call still in progress on it.
"""

from collections import defaultdict
from collections.abc import Sequence

from vthreads._core.parking_lot import ParkingLot
from vthreads._core.waiter import FileWaiter
from vthreads._os import poller
from vthreads._os.poller import FAILED

# One report wakes at most this many of the waiters that want the same events. Waking them all would
# make an `accept` among 300 threads twenty times as slow.
_AT_ONCE = 4


class _Crowd(dict[tuple[int, FileWaiter], None]):
    """The waiters of a descriptor that has several. No step but a failure looks at them all."""

    def __init__(self, first: tuple[int, FileWaiter]) -> None:
        self._lines: defaultdict[int, ParkingLot] = defaultdict(ParkingLot)  # They are by events.
        self.add(*first)

    def add(self, events: int, waiter: FileWaiter) -> None:
        self[events, waiter] = None
        self._lines[events].append(waiter)

    def remove(self, events: int, waiter: FileWaiter) -> None:
        del self[events, waiter]
        waiter.claim()
        self._lines[events].discard(waiter)

    def wanted(self) -> int:
        wanted = 0
        for events, line in self._lines.items():
            if line:
                wanted |= events
        return wanted

    def wake(self, happened: int) -> None:
        """Few of a crowd can be served. If the descriptor stays ready it is reported again."""
        for events, line in self._lines.items():
            if happened & FAILED:
                line.wake_all()
            elif happened & events:
                for _ in range(min(len(line), _AT_ONCE)):
                    line.wake_one()


class Reactor:
    __slots__ = ("epoll", "poller", "sent_on", "table")

    def __init__(self) -> None:
        self.poller = poller.new_poller()
        self.epoll: int = getattr(self.poller, "epoll_fd", -1)  # The C fast path arms this itself.
        # This lists each descriptor's waiters, with the events that they want.
        self.table: dict[int, list[tuple[int, FileWaiter]] | _Crowd] = {}
        self.sent_on = -1  # The running task has just written to this socket.

    def add(self, fd: int, events: int, waiter: FileWaiter) -> None:
        watching = self.table.get(fd)
        if watching is None:
            self.table[fd] = [(events, waiter)]
        else:
            if isinstance(watching, list):
                watching = self.table[fd] = _Crowd(watching[0])
            watching.add(events, waiter)
            events = watching.wanted()
        self.poller.arm(fd, events)

    def remove(self, fd: int, events: int, waiter: FileWaiter) -> None:
        watching = self.table[fd]
        if isinstance(watching, list) or len(watching) == 1:
            del self.table[fd]
        else:
            watching.remove(events, waiter)

    def deliver(self, reports: Sequence[tuple[int, int]]) -> None:
        """Wake the waiters whose descriptors the poller has reported."""
        table = self.table
        for fd, happened in reports:
            watching = table.get(fd)
            if watching is None:
                if fd == self.poller.bell.fd:
                    self.poller.bell.silence()
            elif isinstance(watching, list):
                wanted, waiter = watching[0]
                if happened & (wanted | FAILED):
                    waiter.wake()
                elif waiter.ticket:
                    self._rearm(fd, wanted)
            else:
                watching.wake(happened)
                if wanted := watching.wanted():
                    self._rearm(fd, wanted)

    def _rearm(self, fd: int, events: int) -> None:
        try:
            self.poller.arm(fd, events)
        except OSError:  # It was closed without our knowledge, as the calls will find out.
            for _, waiter in self.table[fd]:
                waiter.wake()
