"""How long a socket's calls may wait, which Python's timeout does not always tell.

The kernel has modes of its own: `O_NONBLOCK` set behind Python's back or through a duplicate,
`SO_RCVTIMEO`, `SO_SNDTIMEO` and `SO_LINGER`. Asking about them takes system calls, so no wait or
close asks until some socket is seen to have one.
"""

import _socket
import contextlib
import socket
import struct
from collections.abc import Callable
from stat import S_ISSOCK
from typing import Any, cast

from vthreads._cpython.patching import tracked_objects
from vthreads._cpython.socket_alias import Alias
from vthreads._io.calls import Policy
from vthreads._io.net import low_water
from vthreads._os.poller import READ, WRITE
from vthreads._os.unpatched import os

HELD = "_vthreads_tls"  # In this attribute a TLS socket keeps the timeout that its user sees.
fileno = _socket.socket.fileno
timeout_in_c = _socket.socket.gettimeout
_OPTIONS = (_socket.SO_RCVTIMEO, _socket.SO_SNDTIMEO, _socket.SO_LINGER, _socket.SO_RCVLOWAT)

kernel_timeouts_used = False
lingering_used = False


def timeout_of(sock: _socket.socket, /) -> float | None:
    timeout = timeout_in_c(sock)
    if timeout == 0 and (held := getattr(sock, HELD, None)) is not None:
        timeout = held.timeout
    return timeout


def _option(fd: int, option: int, layout: str) -> tuple[int, ...]:
    alias = Alias()
    alias.fields[0] = fd
    value = alias.getsockopt(_socket.SOL_SOCKET, option, struct.calcsize(layout))
    return struct.unpack(layout, value)


def kernel_timeout(fd: int, events: int) -> float | None:
    if not os.get_blocking(fd):
        return 0.0
    option = _socket.SO_RCVTIMEO if events == READ else _socket.SO_SNDTIMEO
    seconds, microseconds = _option(fd, option, "ll")
    return seconds + microseconds / 1e6 or None


def lingers(fd: int) -> bool:
    """Whether closing `fd` may wait for its data to be delivered."""
    try:
        return all(_option(fd, _socket.SO_LINGER, "ii"))
    except OSError:  # Closing it will raise the error.
        return False


def _inspect(sock: _socket.socket) -> None:
    """Look for modes that a socket got before patching, or in another process."""
    global kernel_timeouts_used, lingering_used
    fd = fileno(sock)
    lingering_used |= lingers(fd)
    low_water.notice(sock)
    with contextlib.suppress(OSError):  # It may be closed.
        for events in (READ, WRITE) if timeout_in_c(sock) is None else ():
            kernel_timeouts_used |= kernel_timeout(fd, events) is not None


def inspect_existing_sockets() -> None:
    for found in tracked_objects():
        if issubclass(type(found), socket.socket):
            _inspect(cast("socket.socket", found))


def watching_adoption(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap `socket.__init__`, since a descriptor may have come from another process."""

    def init(
        self: _socket.socket,
        family: int = -1,
        type: int = -1,
        proto: int = -1,
        fileno: int | None = None,
    ) -> None:
        original(self, family, type, proto, fileno)
        if fileno is not None and proto == -1:  # `accept` and `socketpair` give the protocol.
            _inspect(self)

    return init


def notice_changeable(fd: int) -> None:
    """`fd`'s blocking mode has changed, or can now change, without its socket object knowing."""
    global kernel_timeouts_used
    if not kernel_timeouts_used and S_ISSOCK(os.fstat(fd).st_mode):
        kernel_timeouts_used = True


def watching_options(original: Callable[..., None]) -> Callable[..., None]:
    def setsockopt(sock: _socket.socket, /, *args: object) -> None:
        global kernel_timeouts_used, lingering_used
        original(sock, *args)
        if args[1] in _OPTIONS and args[0] == _socket.SOL_SOCKET:
            if args[1] == _socket.SO_RCVLOWAT:
                low_water.notice(sock)
            elif args[1] != _socket.SO_LINGER:
                kernel_timeouts_used = True
            elif lingers(fileno(sock)):
                lingering_used = True

    return setsockopt


def watching_mode(command: int | None) -> Policy:
    """For `os.set_blocking`, or for `fcntl` or `ioctl` with the command that does the same."""

    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        def call(*args: Any) -> object:
            result = original(*args)
            if command is None or args[1] == command:
                fd = args[0].fileno() if hasattr(args[0], "fileno") else args[0]
                if not os.get_blocking(fd):
                    notice_changeable(fd)
            return result

        return call

    return wrap
