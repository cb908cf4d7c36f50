"""One blocking call on a socket: attempts that never wait, with parking in between.

An attempt is a function of an alias that raises `BlockingIOError` until the call is complete. The
call stays among the descriptor's waiters while it makes one, so that a `close` on another OS thread
knows of it, and neither fails it nor lets it read from the next file to get that number.
"""

import _socket
import errno
from collections.abc import Callable
from typing import Any, TypeVar

from vthreads._core import FileWaiter, Host, atomic, reactor_of, take_duplicate
from vthreads._cpython.socket_alias import Alias, borrow, give_back
from vthreads._io.net import socket_modes
from vthreads._io.net.socket_modes import fileno, timeout_in_c, timeout_of
from vthreads._io.readiness import is_ready, is_shut_down, pause_if_stuck
from vthreads._os.poller import READ
from vthreads._os.unpatched import monotonic, os

T = TypeVar("T")
Attempt = Callable[..., Any]


def error_of(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def require_ready(alias: _socket.socket, events: int) -> None:
    """An attempt that moves no data."""
    if not is_ready(fileno(alias), events):
        raise BlockingIOError


def call(
    host: Host, sock: _socket.socket, events: int, attempt: Callable[..., T], *args: object
) -> T:
    """Make the whole call. It has an alias of its own, since an audit hook may park inside it."""
    # With no timeout, `MSG_DONTWAIT` is enough to keep C from waiting.
    alias = None if timeout_in_c(sock) is None else Alias().mirror(sock, fileno(sock))
    try:
        return attempt(alias or sock, *args)
    except BlockingIOError:
        pass
    return repeat(host, sock, events, alias or Alias().mirror(sock, -1), attempt, args)


def _attempt_on(
    fd: int, alias: Alias | None, attempt: Callable[..., T], args: tuple[object, ...]
) -> T:
    if alias is not None:
        alias.fields[0] = fd
        return attempt(alias, *args)
    alias = borrow(fd)
    try:
        return attempt(alias, *args)
    finally:
        give_back(alias)


def _without_dontwait(args: tuple[object, ...]) -> tuple[object, ...]:
    """A receiving method's last argument is its flags."""
    if args and isinstance(flags := args[-1], int):
        return (*args[:-1], flags & ~_socket.MSG_DONTWAIT)
    return args


@atomic
def repeat(
    host: Host,
    sock: _socket.socket,
    events: int,
    alias: Alias | None,
    attempt: Callable[..., T],
    args: tuple[object, ...],
    earlier: FileWaiter | None = None,
) -> T:
    """Make the rest of a call whose first attempt has failed. With no `alias` it borrows one.

    `earlier` is the call's first wait, if the C has made that.
    """
    fd = fileno(sock)
    deadline = duplicate = None
    timeout = timeout_in_c(sock)
    if timeout:
        deadline = monotonic() + timeout
    elif timeout is not None:  # TLS has set it to 0, and keeps the user's timeout elsewhere.
        timeout = timeout_of(sock)
        deadline = None if timeout is None else monotonic() + timeout
    elif socket_modes.kernel_timeouts_used:
        limit = socket_modes.kernel_timeout(fd, events)
        deadline = None if limit is None else monotonic() + limit
    if earlier is not None:
        timeout = deadline = earlier.deadline  # From here on, only the truth of `timeout` matters.
        duplicate = take_duplicate(earlier)
        fd = fd if duplicate is None else duplicate.fd
    reactor = reactor_of(host)
    try:
        while fd >= 0:
            waiter = FileWaiter(host, sock)
            try:
                reactor.add(fd, events, waiter)
                # `close` clears the number and then looks for waiters, so one of us sees the other.
                if fileno(sock) != fd and duplicate is None and not waiter.replacements:
                    break
                woken = waiter.wait(deadline)
                if woken and not waiter.replacements:
                    return _attempt_on(fd, alias, attempt, args)
            except BlockingIOError:
                woken = True
            finally:
                reactor.remove(fd, events, waiter)
                if duplicate := take_duplicate(waiter) or duplicate:
                    fd = duplicate.fd
            if not woken:
                raise TimeoutError("timed out") if timeout else error_of(errno.EAGAIN)
            if events == READ and timeout is None and is_shut_down(fd):
                args = _without_dontwait(args)
            pause_if_stuck(fd, events, deadline, sock)
        raise error_of(errno.EBADF)
    finally:
        duplicate = None  # Otherwise a traceback would keep the file open.
