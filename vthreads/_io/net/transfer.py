"""Sending and receiving. These replace the methods of `_socket.socket`.

Each attempt passes `MSG_DONTWAIT`, so the descriptor keeps the blocking mode that the user set.
A socket with no timeout promises more than one attempt gives: a send sends everything, and
`MSG_WAITALL` fills the buffer.

`recv`, `recv_into`, `send` and `sendall` carry nearly all traffic, so their common case has a short
path.
"""

import _socket
from collections.abc import Callable, Iterable, Sequence
from operator import index
from typing import TYPE_CHECKING, Any, TypeVar, cast

from vthreads._core import (
    FileWaiter,
    Host,
    before_receiving,
    blocking_unbounded,
    current_host,
    note_sending,
)
from vthreads._cpython.buffers import view_of
from vthreads._cpython.socket_alias import borrow, family_of, give_back, type_of
from vthreads._io.net import socket_modes
from vthreads._io.net.connections import private_listeners
from vthreads._io.net.names import resolved
from vthreads._io.net.socket_call import Attempt, call, repeat, require_ready
from vthreads._io.net.socket_modes import fileno, timeout_in_c, timeout_of
from vthreads._os.poller import READ, WRITE
from vthreads._sync.waits import poll_until

if TYPE_CHECKING:
    from typing_extensions import Buffer

T = TypeVar("T")
Socket = _socket.socket
_Sender = Callable[..., int]
_NO_FLAGS = 0  # It is compared by identity, which leaves 0.0 and the like to be refused.
_DONTWAIT, _WAITALL, _PEEK = _socket.MSG_DONTWAIT, _socket.MSG_WAITALL, _socket.MSG_PEEK
_READ_NEVER_WAITS = _DONTWAIT | _socket.MSG_OOB | getattr(_socket, "MSG_ERRQUEUE", 0)
_recv, _recv_into = Socket.recv, Socket.recv_into
_recvfrom, _recvfrom_into = Socket.recvfrom, Socket.recvfrom_into
_recvmsg, _recvmsg_into = Socket.recvmsg, Socket.recvmsg_into
_send, _sendall = Socket.send, Socket.sendall
_sendto: _Sender = Socket.sendto
_sendmsg: _Sender = Socket.sendmsg


def _stays_in_c(host: Host, sock: Socket, never_waits: int) -> bool:
    timeout = timeout_in_c(sock)
    if timeout == 0:  # TLS holds it at 0, whatever the user has set.
        timeout = timeout_of(sock)
    elif not host.cooperative:
        return True
    return timeout == 0 or (timeout is None and bool(never_waits))


# Receiving


class _Filling:
    """The attempts of a call with `MSG_WAITALL`."""

    def __init__(self, view: memoryview, flags: int) -> None:
        self._view, self._flags, self.count = view, flags & ~_WAITALL | _DONTWAIT, 0

    def __call__(self, alias: Socket) -> None:
        while self.count < len(self._view):
            with self._view[self.count :] as rest:
                count = _recv_into(alias, rest, 0, self._flags)
            if not count:
                return
            self.count += count


def _fill(host: Host, sock: Socket, view: memoryview, flags: int) -> int:
    filling = _Filling(view, flags)
    try:
        call(host, sock, READ, filling)
    except OSError:
        if not filling.count:
            raise
    return filling.count


def _receive(sock: Socket, method: Attempt, args: tuple[Any, ...], flags: int) -> object:
    host, flags = current_host(), index(flags)
    if _stays_in_c(host, sock, flags & _READ_NEVER_WAITS):
        return method(sock, *args, flags)
    if not (flags & _WAITALL and timeout_of(sock) is None and type_of(sock) == _socket.SOCK_STREAM):
        return call(host, sock, READ, method, *args, flags | _DONTWAIT)
    if method is _recv and not flags & _PEEK and index(args[0]) > 0:
        with memoryview(bytearray(index(args[0]))) as view:
            return bytes(view[: _fill(host, sock, view, flags)])
    if method is _recv_into and not flags & _PEEK:
        with view_of(args[0]) as whole, whole.cast("B") as view:
            if 0 <= index(args[1]) <= len(view) and not view.readonly:
                with view[: args[1] or None] as wanted:
                    return _fill(host, sock, wanted, flags)
    if method in (_recv, _recvfrom, _recvmsg) and index(args[0]) > 0:
        call(host, sock, READ, require_ready, READ)  # So an idle peer costs no OS thread.
    return blocking_unbounded(method, sock, *args, flags)


def _attempt(sock: Socket, method: Callable[..., T], *args: object) -> T | None:
    """Make one call that does not wait. Return None if it would have to."""
    alias = None
    if timeout_in_c(sock) is not None:
        sock = alias = borrow(fileno(sock))
    try:
        return method(sock, *args, _DONTWAIT)
    except BlockingIOError:
        return None
    finally:
        if alias is not None:
            give_back(alias)


def _receive_plainly(
    sock: Socket, method: Callable[..., T], args: tuple[object, ...], flags: int
) -> T:
    host = current_host()
    if flags is not _NO_FLAGS or not host.cooperative or timeout_in_c(sock) == 0:
        return cast(T, _receive(sock, method, args, flags))
    before_receiving(host, fileno(sock))
    received = _attempt(sock, method, *args)
    if received is None:
        return repeat(host, sock, READ, None, method, (*args, _DONTWAIT))
    return received


def receive_later(earlier: FileWaiter | None, sock: Socket, *args: object) -> object:
    """The rest of a `recv` or `recv_into` that the C has begun. `earlier` is its wait, if any."""
    method = _recv if len(args) == 1 else _recv_into
    return repeat(current_host(), sock, READ, None, method, (*args, _DONTWAIT), earlier)


def recv(sock: Socket, size: int, flags: int = 0, /) -> bytes:
    return _receive_plainly(sock, _recv, (size,), flags)


def recv_into(sock: Socket, /, buffer: "Buffer", nbytes: int = 0, flags: int = 0) -> int:
    return _receive_plainly(sock, _recv_into, (buffer, nbytes), flags)


def recvfrom(sock: Socket, size: int, flags: int = 0, /) -> object:
    return _receive(sock, _recvfrom, (size,), flags)


def recvfrom_into(sock: Socket, /, buffer: "Buffer", nbytes: int = 0, flags: int = 0) -> object:
    return _receive(sock, _recvfrom_into, (buffer, nbytes), flags)


def recvmsg(sock: Socket, size: int, ancillary_size: int = 0, flags: int = 0, /) -> object:
    return _receive(sock, _recvmsg, (size, ancillary_size), flags)


def recvmsg_into(
    sock: Socket, buffers: Iterable["Buffer"], ancillary_size: int = 0, flags: int = 0, /
) -> object:
    return _receive(sock, _recvmsg_into, (list(buffers), ancillary_size), flags)


# Sending


class _Sending:
    """The attempts of a call that sends all of `buffers`. `first(alias, *args)` begins it."""

    def __init__(self, buffers: Sequence["Buffer"], flags: int, count: int | None = None) -> None:
        self._buffers, self._flags, self.count = buffers, flags | _DONTWAIT, count

    def __call__(self, alias: Socket, first: _Sender, *args: object) -> int:
        if self.count is None:
            self.count = first(alias, *args)
        start = self.count
        for buffer in self._buffers:
            with view_of(buffer) as whole:
                while start < whole.nbytes:
                    with whole.cast("B") as view, view[start:] as rest:
                        count = _send(alias, rest, self._flags)
                    start += count
                    self.count += count
                start -= whole.nbytes
        return self.count


def _transmit(host: Host, sock: Socket, sending: _Sending, first: _Sender, *args: object) -> int:
    """Send as one system call would: some of it with a timeout, and otherwise all that it can."""
    if timeout_of(sock) is not None:
        return call(host, sock, WRITE, first, *args)
    try:
        return call(host, sock, WRITE, sending, first, *args)
    except OSError:
        if not sending.count:
            raise
        return sending.count


def _transmit_to(host: Host, sock: Socket, sending: _Sending, first: _Sender, *args: object) -> int:
    if family_of(sock) != _socket.AF_UNIX or type_of(sock) != _socket.SOCK_DGRAM:
        return _transmit(host, sock, sending, first, *args)

    # Whether an unconnected socket is writable says nothing of the room at that address.
    def attempt() -> list[int]:
        try:
            return [first(sock, *args)]
        except BlockingIOError:
            return []

    if timeout_of(sock) is not None or socket_modes.kernel_timeout(fileno(sock), WRITE) is not None:
        return call(host, sock, WRITE, first, *args)
    return poll_until(attempt, sock)[0]


def send(sock: Socket, data: "Buffer", flags: int = 0, /) -> int:
    host = current_host()
    sent = None
    if flags is _NO_FLAGS and host.cooperative and (timeout := timeout_in_c(sock)) != 0:
        note_sending(host, fileno(sock))
        sent = _attempt(sock, _send, data)
        if sent is not None and (timeout or _is_all(sent, data)):
            return sent
    elif _stays_in_c(host, sock, (flags := index(flags)) & _DONTWAIT):
        return _send(sock, data, flags)
    return _transmit(host, sock, _Sending((data,), flags, sent), _send, data, flags | _DONTWAIT)


def _is_all(sent: int, data: "Buffer") -> bool:
    return sent == (len(data) if type(data) is bytes else view_of(data).nbytes)


def sendall(sock: Socket, data: "Buffer", flags: int = 0, /) -> None:
    host = current_host()
    sent = None
    if flags is _NO_FLAGS and host.cooperative and timeout_in_c(sock) != 0:
        note_sending(host, fileno(sock))
        sent = _attempt(sock, _send, data)
        if sent is not None and _is_all(sent, data):
            return
    elif _stays_in_c(host, sock, (flags := index(flags)) & _DONTWAIT):
        _sendall(sock, data, flags)
        return
    _send_all(host, sock, data, flags, sent)


def _send_all(host: Host, sock: Socket, data: "Buffer", flags: int, sent: int | None) -> None:
    sending = _Sending((data,), flags, sent)
    while True:
        before = sending.count or 0
        try:
            call(host, sock, WRITE, sending, _send, data, flags | _DONTWAIT)
            return
        except BlockingIOError:  # `SO_SNDTIMEO` ran out, but it starts again after any progress.
            if (sending.count or 0) == before:
                raise


def send_rest(sock: Socket, data: "Buffer", sent: int, is_sendall: bool) -> int | None:
    """The rest of a `send` or `sendall` whose first attempt has sent only some of `data`."""
    host = current_host()
    if is_sendall:
        _send_all(host, sock, data, 0, sent)
        return None
    if timeout_in_c(sock):
        return sent
    return _transmit(host, sock, _Sending((data,), 0, sent), _send, data, _DONTWAIT)


def sendto(sock: Socket, /, *args: Any) -> int:
    if len(args) not in (2, 3):
        return _sendto(sock, *args)
    host = current_host()
    data, flags = args[0], index(args[1]) if len(args) == 3 else 0
    address = resolved(sock, args[-1])
    if _stays_in_c(host, sock, flags & _DONTWAIT):
        return _sendto(sock, data, flags, address)
    if type_of(sock) == _socket.SOCK_DGRAM and family_of(sock) != _socket.AF_UNIX:
        return call(host, sock, WRITE, _sendto, data, flags | _DONTWAIT, address)  # It goes whole.
    sending = _Sending((data,), flags)
    return _transmit_to(host, sock, sending, _sendto, data, flags | _DONTWAIT, address)


def sendmsg(
    sock: Socket,
    buffers: Iterable["Buffer"],
    ancillary: Iterable[object] = (),
    flags: int = 0,
    address: object = None,
    /,
) -> int:
    host, flags = current_host(), index(flags)
    address = resolved(sock, address)
    if ancillary and family_of(sock) == _socket.AF_UNIX:
        private_listeners.clear()  # One may be on its way to another process.
    if _stays_in_c(host, sock, flags & _DONTWAIT):
        return _sendmsg(sock, buffers, ancillary, flags, address)
    buffers = list(buffers)
    args = (buffers, list(ancillary), flags | _DONTWAIT, address)
    transmit = _transmit if address is None else _transmit_to
    return transmit(host, sock, _Sending(buffers, flags), _sendmsg, *args)
