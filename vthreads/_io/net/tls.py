"""TLS: OpenSSL's calls made without waiting, with parking when they want the socket.

OpenSSL reads the descriptor itself, so that must be non-blocking, and changing the mode for each
call would race between a reader and a writer. So from its first TLS call a socket's timeout in C
is 0, and the timeout that the user sees is kept beside it.

OpenSSL also keeps the descriptor's number, so a duplicate is no use to it. A socket that is closed
during a call therefore keeps its descriptor until that call returns.
"""

import _socket
import contextlib
import errno
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vthreads._core import Host, before_receiving, current_host, note_sending, wait_fd
from vthreads._cpython.objects import id_of
from vthreads._cpython.socket_alias import Alias
from vthreads._io.net.socket_call import error_of
from vthreads._io.net.socket_lifetime import close_descriptor, take_descriptor
from vthreads._io.net.socket_modes import HELD, fileno, timeout_in_c, timeout_of
from vthreads._os.poller import READ, WRITE
from vthreads._os.unpatched import monotonic

_Method = Callable[..., object]
_NO_SOCKET = "Underlying socket connection gone"  # This error has no code of its own.
_set_timeout_in_c = _socket.socket.settimeout
_sockets: weakref.WeakValueDictionary[int, _socket.socket] = weakref.WeakValueDictionary()


class _Held:
    """A TLS socket's timeout and calls in progress. Any thread may use it."""

    __slots__ = ("calls", "gone", "timeout", "alias", "unclosed")

    def __init__(self) -> None:
        self.timeout: float | None = 0.0  # This is the user's timeout, while the one in C is 0.
        self.calls: list[Host] = []  # It has the host of each call in progress.
        self.unclosed: list[int] = []  # It has the descriptor from `close` to the last call's end.
        self.gone = False  # Once this is true, the descriptor's number may be another file's.
        self.alias: Alias | None = None  # OpenSSL uses it once the socket is closed.

    def is_idle(self) -> bool:
        return all(host.gone for host in tuple(self.calls))  # A fork leaves calls behind.

    def finish_closing(self) -> None:
        try:
            fd = self.unclosed.pop()
        except IndexError:
            return
        self.gone = True
        close_descriptor(fd)


def _has_ended(sock: _socket.socket) -> bool:
    """Whether an `SSLSocket` is a plain socket again."""
    return getattr(sock, "_sslobj", None) is None


def _hold(sock: _socket.socket) -> _Held:
    _sockets[id_of(sock)] = sock
    held: _Held = vars(sock).setdefault(HELD, _Held())
    return held


def _restore_timeout(sock: _socket.socket, held: _Held) -> None:
    if fileno(sock) >= 0 and timeout_in_c(sock) == 0:
        with contextlib.suppress(OSError):  # It may have been closed meanwhile.
            _set_timeout_in_c(sock, held.timeout)
            held.timeout = 0.0


def restore_all_timeouts() -> None:
    """At exit, for the finalizers that run once the patches are gone."""
    for sock in list(_sockets.values()):
        _restore_timeout(sock, getattr(sock, HELD))


def _settle(sock: _socket.socket, held: _Held) -> None:
    """TLS has ended on this socket. The last call to end restores its timeout, or closes it."""
    if held.is_idle():
        _restore_timeout(sock, held)
        held.finish_closing()


def getblocking(sock: _socket.socket, /) -> bool:
    return timeout_of(sock) != 0


def settimeout(sock: _socket.socket, timeout: float | None, /) -> None:
    held = getattr(sock, HELD, None)
    if held is None:
        _set_timeout_in_c(sock, timeout)
    elif fileno(sock) < 0 or timeout_in_c(sock) != 0 or (_has_ended(sock) and held.is_idle()):
        _set_timeout_in_c(sock, timeout)
        held.timeout = 0.0
    elif timeout is None or (type(timeout) is float and 0 <= timeout < 1e6):
        held.timeout = timeout
    else:
        scratch = Alias().mirror(sock, fileno(sock))
        _set_timeout_in_c(scratch, timeout)  # This raises the stdlib's own errors.
        held.timeout = timeout_in_c(scratch)


def setblocking(sock: _socket.socket, flag: bool, /) -> None:
    settimeout(sock, None if flag else 0.0)


def ending(original: _Method) -> _Method:
    """Wrap a method of `SSLSocket` that may leave it a plain socket."""

    def call(sock: _socket.socket, /, *args: object, **kwargs: object) -> object:
        try:
            return original(sock, *args, **kwargs)
        finally:
            if _has_ended(sock) and hasattr(sock, HELD):
                _settle(sock, getattr(sock, HELD))

    return call


def detaching(original: _Method) -> _Method:
    def detach(sock: _socket.socket, /) -> object:
        if (held := getattr(sock, HELD, None)) is not None and held.is_idle():
            _restore_timeout(sock, held)
        return original(sock)

    return detach


def closing(original: _Method) -> _Method:
    def close(sock: _socket.socket, /) -> None:
        held = getattr(sock, HELD, None)
        fd = -1 if held is None else take_descriptor(sock)
        original(sock)
        if held is not None and fd >= 0:
            held.unclosed.append(fd)
            host = current_host()
            # A signal handler that closes the socket ends its own thread's call.
            if held.is_idle() or (not host.is_carrier and host in held.calls):
                held.finish_closing()

    return close


def parking(method: _Method, operation: str | None, module: ModuleType) -> _Method:
    """Wrap a method of `_ssl._SSLSocket`. `module` is `_ssl`."""
    wants_read, wants_write = module.SSLWantReadError, module.SSLWantWriteError

    def call(connection: Any, /, *args: object) -> object:
        sock = connection.owner
        if not isinstance(sock, _socket.socket) or not hasattr(sock, "_sslobj"):
            return method(connection, *args)  # It uses memory buffers, which never wait.
        held = getattr(sock, HELD, None) or _hold(sock)
        host = current_host()
        held.calls.append(host)
        try:
            fd, timeout = fileno(sock), timeout_in_c(sock)
            if timeout == 0:
                timeout = held.timeout
            elif fd >= 0:
                held.timeout = timeout
                _set_timeout_in_c(sock, 0)
            deadline = monotonic() + timeout if timeout else None
            if operation == "write":
                note_sending(host, fd)
            elif timeout != 0:
                before_receiving(host, fd)
            uses_alias = False
            while fd >= 0 and not held.gone:
                try:
                    return method(connection, *args)
                except (wants_read, wants_write) as error:
                    if timeout == 0:
                        raise
                    events = READ if isinstance(error, wants_read) else WRITE
                except module.SSLError as error:
                    if _NO_SOCKET not in str(error) or fileno(sock) >= 0 or uses_alias:
                        raise
                    # From 3.15 C refuses a closed socket, but this call began before the close.
                    held.alias = held.alias or Alias().mirror(sock, fd)
                    held.alias.replace_in_tls(sock, connection)
                    uses_alias = True
                    continue
                outcome = wait_fd(fd, events, deadline, sock)
                if outcome is False:
                    name = operation or ("read" if events == READ else "write")
                    raise TimeoutError(f"The {name} operation timed out")
                if outcome is not True:  # It was detached, or closed by its number.
                    del outcome
                    break
            raise error_of(errno.EBADF)
        finally:
            held.calls.remove(host)
            if _has_ended(sock):
                _settle(sock, held)

    return call
