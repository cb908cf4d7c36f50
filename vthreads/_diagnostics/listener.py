"""The inspection socket's descriptor and file: making them, and clearing up after the dead.

The program does not know of either, so it may close the one, as daemons do, or delete the other.
Each is checked to be still ours before it is used.
"""

import _socket
import contextlib
import struct
import sys
from collections.abc import Callable
from typing import Any

from vthreads._diagnostics import address
from vthreads._os.unpatched import os

_Socket: Any = _socket.socket
_accept, _bind, _listen, _connect = _Socket._accept, _Socket.bind, _Socket.listen, _Socket.connect
close_socket = _Socket.close


def _new_socket(fd: int | None = None) -> Any:
    sock = _Socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
    sock.setblocking(False)
    return sock


def _identity(stat: Callable[[Any], os.stat_result], file: str | int) -> tuple[int, int] | None:
    try:
        found = stat(file)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def knock(path: str) -> bool:
    """Connect and hang up. Return False if nothing listens there."""
    sock = _new_socket()
    try:
        _connect(sock, path)
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)
    finally:
        close_socket(sock)
    return True


def _sweep(folder: str) -> None:
    """Remove the sockets of processes that ended without clearing up."""
    for name in os.listdir(folder):
        pid = name.removesuffix(".sock")
        with contextlib.suppress(OSError, ValueError, OverflowError):
            try:
                os.kill(int(pid), 0)
            except ProcessLookupError:
                if not knock(f"{folder}/{name}"):  # it may live in another PID namespace
                    os.unlink(f"{folder}/{name}")


def _is_same_user(sock: Any) -> bool:
    if sys.platform != "linux":
        return True  # the folder's mode decides
    _, user, _ = struct.unpack("iII", sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


class Listener:
    def __init__(self) -> None:
        self._user = os.geteuid()
        self._folder = address.make_folder()
        self.path = address.socket_in(self._folder, os.getpid())
        _sweep(self._folder)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)  # from before an `exec`, or from an earlier process with this PID
        sock = _new_socket()
        try:
            _bind(sock, self.path)
            os.chmod(self.path, 0o600)
            _listen(sock, 128)
        except BaseException:
            close_socket(sock)
            raise
        self.fd: int = sock.detach()  # bare, so that no finalizer closes a number that is reused
        self._descriptor = _identity(os.fstat, self.fd)
        self._file = _identity(os.stat, self.path)

    def _has_descriptor(self) -> bool:
        return _identity(os.fstat, self.fd) == self._descriptor

    def _has_file(self) -> bool:
        return _identity(os.stat, self.path) == self._file

    def is_sound(self) -> bool:
        return self._user == os.geteuid() and self._has_descriptor() and self._has_file()

    def accept(self) -> Any:
        """A connection from this user, or None. Raises `BlockingIOError` if none is waiting."""
        if not self._has_descriptor():
            raise BlockingIOError
        listening = _new_socket(self.fd)
        try:
            sock = _new_socket(_accept(listening)[0])
        finally:
            listening.detach()
        if _is_same_user(sock):
            return sock
        close_socket(sock)
        return None

    def close(self) -> None:
        """Let go of the descriptor. The file stays, as a forked child must leave it."""
        if self._has_descriptor():
            os.close(self.fd)
        self.fd = -1

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            if self._has_file():
                os.unlink(self.path)
            _sweep(self._folder)  # forked children often end by `os._exit`
        self.close()
