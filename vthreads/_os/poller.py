"""Pollers: epoll on Linux, and a portable one on `selectors`.

Both have one contract. `arm(fd, events)` asks for a single report, replacing any earlier request
for `fd`. A report is only a hint. Any thread may call `ring` and `arm`, but only one at a time may
`poll`.
"""

import contextlib
import ctypes
import selectors
import sys
from collections.abc import Sequence
from typing import Protocol

from vthreads._cpython.sections import atomic
from vthreads._os.unpatched import os, select

READ, WRITE, URGENT = select.POLLIN, select.POLLOUT, select.POLLPRI
FAILED = select.POLLERR | select.POLLHUP | select.POLLNVAL
_LONGEST = 86400.0  # the system calls overflow on long timeouts; callers loop
_RING = (1).to_bytes(8, sys.byteorder)


class Bell:
    """A descriptor that any thread can make readable.

    It closes with its last reference, so a late `ring` can never write into another file.
    """

    def __init__(self) -> None:
        self.fd = self._write_end = -1
        if hasattr(os, "eventfd"):
            self.fd = self._write_end = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        else:
            self.fd, self._write_end = os.pipe()
            os.set_blocking(self.fd, False)
            os.set_blocking(self._write_end, False)

    def ring(self) -> None:
        try:  # noqa: SIM105 (`suppress` would double the cost of a wake-up)
            os.write(self._write_end, _RING)
        except BlockingIOError:
            pass

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.fd, 4096)

    @atomic
    def close(self) -> None:
        opened = {self.fd, self._write_end} - {-1}
        self.fd = self._write_end = -1
        for fd in opened:
            os.close(fd)

    __del__ = close


class _Mute(Bell):
    """A closed poller's bell. Ended threads still name their carrier, and must not hold its own."""

    def __init__(self) -> None:
        self.fd = self._write_end = -1

    def ring(self) -> None:
        pass


class Poller(Protocol):
    bell: Bell

    def fileno(self) -> int:
        """A descriptor that is readable while `poll` has something to say."""

    def arm(self, fd: int, events: int) -> None:
        """Raises `PermissionError` for a file that is always ready, such as a regular one."""

    def poll(self, timeout: float | None) -> Sequence[tuple[int, int]]:
        """Wait for reports, as pairs of descriptor and events. The bell is among them."""

    def doze(self, timeout: float | None) -> None:
        """Wait until `poll` has something to say, allocating as little as possible on waking."""

    def close(self) -> None: ...


if sys.platform == "linux":
    _epoll_poll = select.epoll.poll
    _libc_poll = ctypes.CDLL(None)["poll"]

    class EpollPoller:
        """Arms one-shot at each wait, because registering once loses a reused descriptor."""

        def __init__(self) -> None:
            self.bell = Bell()
            self._epoll = select.epoll()
            self._epoll.register(self.bell.fd, READ)
            self.epoll_fd = self._epoll.fileno()
            self._pollfd = (ctypes.c_int * 2)(self._epoll.fileno(), READ | READ << 16)

        def fileno(self) -> int:
            return self._epoll.fileno()

        def arm(self, fd: int, events: int) -> None:
            try:
                self._epoll.modify(fd, events | select.EPOLLONESHOT)
            except FileNotFoundError:
                self._epoll.register(fd, events | select.EPOLLONESHOT)

        def poll(self, timeout: float | None) -> Sequence[tuple[int, int]]:
            return _epoll_poll(self._epoll, timeout)

        def doze(self, timeout: float | None) -> None:
            # Unlike `epoll.poll` this builds no list, which could start a collection here.
            _libc_poll(self._pollfd, 1, int(1000 * min(timeout or _LONGEST, _LONGEST)))

        def close(self) -> None:
            self._epoll.close()
            self.bell = _Mute()


class SelectorPoller:
    """For macOS and BSD. `selectors` has no urgent data, so that counts as readable."""

    def __init__(self) -> None:
        self.bell = Bell()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.bell.fd, selectors.EVENT_READ)

    def fileno(self) -> int:
        return self._selector.fileno()

    def arm(self, fd: int, events: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(fd)
        wanted = selectors.EVENT_WRITE if events & WRITE else 0
        if events & READ or not wanted:
            wanted |= selectors.EVENT_READ
        self._selector.register(fd, wanted)

    def poll(self, timeout: float | None) -> Sequence[tuple[int, int]]:
        reports = []
        for key, events in self._selector.select(timeout):
            if key.fd != self.bell.fd:
                self._selector.unregister(key.fd)
            readable = READ | URGENT | FAILED if events & selectors.EVENT_READ else 0
            reports.append((key.fd, readable | (WRITE if events & selectors.EVENT_WRITE else 0)))
        return reports

    def doze(self, timeout: float | None) -> None:
        self._selector.select(min(timeout or _LONGEST, _LONGEST))

    def close(self) -> None:
        self._selector.close()
        self.bell = _Mute()


new_poller: type[Poller] = SelectorPoller
if sys.platform == "linux":
    new_poller = EpollPoller
