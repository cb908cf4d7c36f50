"""Closing, detaching and sharing a descriptor, each of which a parked socket call must know of."""

import _socket
from collections.abc import Callable

from vthreads import _core
from vthreads._core import blocking_unbounded
from vthreads._cpython import objects
from vthreads._cpython.patching import original
from vthreads._io.files import os_calls
from vthreads._io.net import socket_modes
from vthreads._io.net.connections import private_listeners

take_descriptor = _socket.socket.detach
_close = original(_socket.close)


def close_descriptor(fd: int, /) -> None:
    os_calls.before_close(fd)
    if socket_modes.lingering_used and type(fd) is int and socket_modes.lingers(fd):
        blocking_unbounded(_close, fd)
    else:
        _close(fd)


def close(sock: _socket.socket, /) -> None:
    fd = take_descriptor(sock)  # This comes first, so that a call about to park sees it.
    if fd >= 0:
        close_descriptor(fd)


def detach(sock: _socket.socket, /) -> int:
    fd = take_descriptor(sock)
    _core.before_close(fd)
    return fd


def duplicating(original: Callable[[int], int]) -> Callable[[int], int]:
    def dup(fd: int, /) -> int:
        duplicate = original(fd)
        private_listeners.pop(fd, None)
        private_listeners.pop(duplicate, None)  # A freed listener may have had this number.
        socket_modes.notice_changeable(duplicate)
        return duplicate

    return dup


def watching_inheritance(original: Callable[[int, bool], None]) -> Callable[[int, bool], None]:
    def set_inheritable(fd: int, inheritable: bool, /) -> None:
        original(fd, inheritable)
        if inheritable:
            private_listeners.pop(fd, None)

    return set_inheritable


def spawning(original: Callable[..., int]) -> Callable[..., int]:
    def fork_exec(*args: object) -> int:
        for fd in list(private_listeners):
            if objects.child_may_inherit(fd, args):
                private_listeners.pop(fd, None)
        return original(*args)

    return fork_exec
