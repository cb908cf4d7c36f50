"""The sockets and pipes that one run has made, and whether both ends of one are in that run.

Only then can the clock jump past a wait for it. Whatever is in doubt counts as leading outside,
which is slow but never wrong. Files are known by inode, since numbers are reused and duplicated.
"""

import _socket
import contextlib
import fcntl
import re
import socket
import struct
import termios
import weakref
from collections.abc import Iterable

from vthreads._cpython.patching import original
from vthreads._os.poller import READ, WRITE
from vthreads._os.unpatched import os

_ioctl = original(fcntl.ioctl)
_Socket = _socket.socket
_QUICK_ACK: int | None = getattr(socket, "TCP_QUICKACK", None)
_WATCHED = re.compile(rb"^tfd: *(\d+) +events: *([0-9a-f]+)", re.MULTILINE)
_EVERY_ADDRESS = ("0.0.0.0", "::")

File = tuple[int, int]  # Its device and inode.
Address = str | bytes | tuple[str, int] | None


def _file_of(fd: int) -> File | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _plain(address: object) -> Address:
    """One spelling for the two ends, though one may be IPv4 and the other IPv6."""
    if isinstance(address, tuple):
        host = str(address[0]).removeprefix("::ffff:")
        return "127.0.0.1" if host == "localhost" else host, address[1]
    return address if isinstance(address, (str, bytes)) else None


def _names_of(sock: socket.socket) -> tuple[Address, Address]:
    """Its own address and its peer's. Either is None if it has none."""
    own = peer = None
    with contextlib.suppress(OSError):
        own = _plain(_Socket.getsockname(sock))
        peer = _plain(_Socket.getpeername(sock))
    return own, peer


def _receives(own: Address, address: Address) -> bool:
    """Whether a socket that is bound to `own` gets what is sent to `address`."""
    if isinstance(own, tuple) and isinstance(address, tuple) and own[0] in _EVERY_ADDRESS:
        return own[1] == address[1] and address[0].startswith(("127.", "::1", *_EVERY_ADDRESS))
    return bool(own) and own == address


def _listens(sock: socket.socket) -> bool:
    try:
        return bool(_Socket.getsockopt(sock, socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:
        return False


def _watched_by(fd: int) -> list[tuple[int, int]] | None:
    """An epoll object's descriptors and events. None for any other file."""
    try:
        info = os.open(f"/proc/self/fdinfo/{fd}", os.O_RDONLY)
    except OSError:
        return None
    try:
        text = b"".join(iter(lambda: os.read(info, 65536), b""))
    finally:
        os.close(info)
    watched = [(int(number), int(events, 16)) for number, events in _WATCHED.findall(text)]
    return watched if watched or "eventpoll" in os.readlink(f"/proc/self/fd/{fd}") else None


def _has_delivered(sender: socket.socket, receiver: socket.socket) -> bool:
    """Whether no data is on its way. TCP holds a small write back until the last one has been
    acknowledged, which takes 40 ms of real time unless the receiver is told to hurry."""
    if _QUICK_ACK is None or sender.family == socket.AF_UNIX or sender.type != socket.SOCK_STREAM:
        return True
    try:
        _Socket.setsockopt(receiver, socket.IPPROTO_TCP, _QUICK_ACK, 1)
        return not struct.unpack("i", _ioctl(_Socket.fileno(sender), termios.TIOCOUTQ, bytes(4)))[0]
    except (OSError, ValueError):
        return False


class Endpoints:
    def __init__(self) -> None:
        self._sockets: dict[File | None, weakref.ref[socket.socket]] = {}
        self._pairs: dict[File | None, list[tuple[int, File | None]]] = {}
        self._destinations: dict[File | None, set[Address]] = {}
        # Each socket is in one of these two, once a wait has needed to know.
        self._connected: dict[tuple[Address, Address], File | None] = {}
        self._unconnected: set[File | None] = set()

    def add_socket(self, sock: socket.socket) -> None:
        file = _file_of(_Socket.fileno(sock))
        self._sockets[file] = weakref.ref(sock)
        self._unconnected.add(file)

    def add_pair(self, fds: Iterable[int]) -> None:
        ends = [(fd, _file_of(fd)) for fd in fds]
        for _, file in ends:
            self._pairs[file] = ends

    def add_destination(self, sock: socket.socket, address: object) -> None:
        self._destinations.setdefault(_file_of(_Socket.fileno(sock)), set()).add(_plain(address))

    def is_inside(self, fd: int, events: int) -> bool:
        """Whether only a simulated thread can make `fd` ready for `events`."""
        file = _file_of(fd)
        if file in self._pairs:
            return all(_file_of(end) == known for end, known in self._pairs[file] if end != fd)
        if file in self._sockets:
            sock = self._open_socket(file)
            return sock is None or self._leads_inside(sock, file, events)
        watched = _watched_by(fd)
        return watched is not None and all(self.is_inside(*each) for each in watched)

    def _open_socket(self, file: File | None) -> socket.socket | None:
        sock = self._sockets[file]() if file in self._sockets else None
        return sock if sock is not None and _Socket.fileno(sock) >= 0 else None

    def _leads_inside(self, sock: socket.socket, file: File | None, events: int) -> bool:
        own, peer = _names_of(sock)
        if sock.type == socket.SOCK_DGRAM:
            destinations = self._destinations.get(file, ()) if peer is None else (peer,)
            return all(self._is_bound(address, sock.type) for address in destinations)
        if peer is None:
            return _listens(sock)
        if (peer, own) not in self._connected:
            self._index()
        other = self._open_socket(self._connected.get((peer, own)))
        if other is None:  # The connection may not have been accepted yet.
            return self._is_bound(peer, sock.type)
        return not events & READ or bool(events & WRITE) or _has_delivered(other, sock)

    def _index(self) -> None:
        for file in list(self._unconnected):
            sock = self._open_socket(file)
            if sock is None:
                self._unconnected.remove(file)
            elif sock.type != socket.SOCK_DGRAM and (names := _names_of(sock))[1] is not None:
                self._unconnected.remove(file)
                self._connected[names] = file

    def _is_bound(self, address: Address, kind: int) -> bool:
        sockets = filter(None, map(self._open_socket, self._unconnected))
        return any(s.type == kind and _receives(_names_of(s)[0], address) for s in sockets)
