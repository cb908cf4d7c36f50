"""Waiting for descriptors, and what closing one does to the calls that wait for it.

In the kernel, a call that is blocked on a descriptor keeps its file when another thread closes it.
So here, closing gives each parked call a duplicate to go on with. A signal handler is the
exception: it has interrupted its own thread's call, which starts again and finds nothing.
"""

import contextlib
import errno

from vthreads._core.current import current_host
from vthreads._core.runtime import runtime
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.scheduler.reactor import Reactor
from vthreads._core.task import Host
from vthreads._core.waiter import FileWaiter, Replacement
from vthreads._cpython.sections import atomic
from vthreads._os import unpatched
from vthreads._os.unpatched import os


class _SharedDuplicate:
    """A duplicate of a closed descriptor. Its `fd` is -1 if the calls are to fail.

    It counts its users, because without the GIL an object may be freed long after its last use.
    """

    def __init__(self, closed: int, fd: int) -> None:
        self.closed, self.fd = closed, fd
        self.users: list[None] = [None]
        self._open = [fd] if fd >= 0 else []

    def release(self) -> None:
        self.users.pop()
        if not self.users:
            self._close()

    @atomic
    def _close(self) -> None:
        with contextlib.suppress(IndexError):
            os.close(self._open.pop())

    @atomic
    def __del__(self) -> None:
        """A call may have ended before it saw this. Nothing can race with the last reference."""
        for fd in self._open:
            os.close(fd)


class Duplicate:
    """One call's use of the duplicate of a closed descriptor, until it drops this object."""

    __slots__ = ("_shared", "closed", "fd")

    def __init__(self, shared: Replacement) -> None:
        self._shared, self.closed, self.fd = shared, shared.closed, shared.fd

    @atomic
    def __del__(self) -> None:
        self._shared.release()


def take_duplicate(waiter: FileWaiter) -> Duplicate | None:
    """What the call must go on with, if its one descriptor has been closed during the wait."""
    return Duplicate(waiter.replacements.pop()) if waiter.replacements else None


class _PlatformReactor:
    """It only lists the platform threads' waits, since each of them polls for itself."""

    def __init__(self) -> None:
        self.waiters: dict[FileWaiter, list[tuple[int, int]]] = {}

    def add(self, fd: int, events: int, waiter: FileWaiter) -> None:
        waiter.files = files = self.waiters.setdefault(waiter, [])
        files.append((fd, events))

    def remove(self, fd: int, events: int, waiter: FileWaiter) -> None:
        self.waiters.pop(waiter, None)


_platform_reactor = _PlatformReactor()


def reactor_of(host: Host) -> Reactor | _PlatformReactor:
    return host.reactor if isinstance(host, Carrier) else _platform_reactor


@atomic
def wait_fd(fd: int, events: int, deadline: float | None, on: object) -> Duplicate | bool:
    """Wait until `fd` may be ready. Return False at `deadline`, or a duplicate if it was closed."""
    if fd < 0:
        return True  # The caller's next attempt will find that out.
    waiter = FileWaiter(current_host(), on)
    reactor = reactor_of(waiter.host)
    try:
        reactor.add(fd, events, waiter)
        outcome = waiter.wait(deadline) is not None
    except BaseException:
        take_duplicate(waiter)  # Otherwise the traceback would keep the file open.
        raise
    finally:
        reactor.remove(fd, events, waiter)
    return take_duplicate(waiter) or outcome


@atomic
def wait_fds(files: dict[int, int], deadline: float | None, on: str) -> None:
    """Wait until one of `files`, events by descriptor, may be ready. Closing is no event."""
    host = current_host()
    reactor = reactor_of(host)
    files = dict(files)
    duplicates: list[Duplicate] = []
    try:
        while min(files, default=0) >= 0:
            waiter = FileWaiter(host, on)
            replacements: list[Replacement] = []
            waiter.replacements = replacements
            added = []
            try:
                for fd, events in files.items():
                    added.append((fd, events))
                    # A regular file is refused, and is being asked for what it never has.
                    with contextlib.suppress(PermissionError):
                        reactor.add(fd, events, waiter)
                waiter.wait(deadline)
            except OSError as error:
                if error.errno != errno.EBADF:  # It was closed just now, as the caller will see.
                    raise
            finally:
                for fd, events in added:
                    reactor.remove(fd, events, waiter)
                known = len(duplicates)
                duplicates += map(Duplicate, replacements)
            if len(duplicates) == known:
                return
            files.update([(each.fd, files.pop(each.closed, 0)) for each in duplicates[known:]])
    finally:
        duplicates.clear()


@atomic
def _yield_for_reply(carrier: Carrier) -> None:
    carrier.yield_to(carrier.queues.yielded)


def note_sending(host: Host, fd: int) -> None:
    if isinstance(host, Carrier):
        host.reactor.sent_on = fd


def before_receiving(host: Host, fd: int) -> None:
    """Just after a send a reply is seldom there, so a carrier's other threads go first.

    Under load that saves a failed read and a park, which are a quarter of an echo's time.
    """
    if isinstance(host, Carrier):
        just_sent, host.reactor.sent_on = host.reactor.sent_on == fd, -1
        if just_sent and (host.ready or host.queues.yielded):
            _yield_for_reply(host)


def _waiting_for(fd: int) -> list[FileWaiter]:
    found = []
    for pool in runtime.pools:
        for carrier in pool.carriers:
            if watching := carrier.reactor.table.get(fd):
                # Its carrier may be changing it. Without the GIL, only `copy` is one step.
                found += [waiter for _, waiter in watching.copy()]
    if _platform_reactor.waiters:
        for waiter, files in _platform_reactor.waiters.copy().items():
            if not waiter.host.gone and any(watched == fd for watched, _ in files):
                found.append(waiter)
    return found


def before_close(fd: int) -> None:
    if waiters := _waiting_for(fd):
        _hand_over(fd, waiters)


@atomic
def _hand_over(fd: int, waiters: list[FileWaiter]) -> None:
    host = current_host()
    try:
        duplicate = _SharedDuplicate(fd, os.dup(fd))
    except OSError:  # No descriptors are left.
        duplicate = _SharedDuplicate(fd, -1)
    for waiter in waiters:
        if waiter.replacements is None:
            waiter.replacements = []
        if any(earlier.closed == fd for earlier in waiter.replacements):
            continue  # It has not run since an earlier file with this number was closed.
        if waiter.host is host and not host.is_carrier:
            waiter.replacements.append(_SharedDuplicate(fd, -1))
        else:
            duplicate.users.append(None)
            waiter.replacements.append(duplicate)
        waiter.wake()
    duplicate.release()
    # A call that had resumed on another OS thread may be making its attempt with this number.
    resumed = {waiter for waiter in waiters if waiter.on is None and waiter.host is not host}
    unpatched.sleep_until(lambda: not resumed or resumed.isdisjoint(_waiting_for(fd)), 0.00005)
