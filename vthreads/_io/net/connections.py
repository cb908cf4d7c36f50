"""`connect` and `accept`, which have no flag to keep them from waiting.

`connect` makes the descriptor non-blocking for an instant. `accept` must not, since a listener
may be shared with other processes. Instead it asks first whether a connection is waiting. That is
safe only while nobody else can take it, so a listener that may be shared accepts on a compensating
carrier.
"""

import _socket
import errno
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext

from vthreads._core import Alarm, Host, atomic, blocking_unbounded, current_host, lifecycle
from vthreads._cpython.socket_alias import Alias
from vthreads._io.net.names import resolved
from vthreads._io.net.socket_call import call, error_of, repeat, require_ready
from vthreads._io.net.socket_modes import fileno, kernel_timeout, timeout_in_c
from vthreads._io.readiness import is_ready
from vthreads._os.poller import READ, WRITE
from vthreads._os.unpatched import monotonic, os
from vthreads._sync.lock import Lock
from vthreads._sync.waits import poll_until

Accepted = tuple[int, object]  # This is a new connection's descriptor and its peer's address.
_connect: Callable[..., None] = _socket.socket.connect
_connect_ex: Callable[..., int] = _socket.socket.connect_ex
_accept: Callable[[_socket.socket], Accepted] = vars(_socket.socket)["_accept"]
_listen, _getsockopt = _socket.socket.listen, _socket.socket.getsockopt
_set_blocking = os.set_blocking
_TIMED_OUT = -1
_MUST_WAIT: Accepted = (-1, None)

# These are the listeners that have no duplicate in this process or another, by descriptor. Each has
# a dict whose one entry is the host that is checking for a connection and accepting it now.
private_listeners: dict[int, dict[int, Host]] = {}
# Threads take turns at a shared listener, so that together they need only one OS thread.
# The key is the process's id and the socket's.
_shared_turns: weakref.WeakValueDictionary[tuple[int, int], Lock] = weakref.WeakValueDictionary()
lifecycle.before_fork.add(lifecycle.Stage.IO, private_listeners.clear)


@atomic
def _begin(sock: _socket.socket, address: object) -> int:
    fd = fileno(sock)
    if timeout_in_c(sock) is not None:
        return _connect_ex(Alias().mirror(sock, fd), address)
    _set_blocking(fd, False)
    try:
        return _connect_ex(sock, address)
    finally:
        if fileno(sock) == fd:
            _set_blocking(fd, True)


def _conclude(alias: _socket.socket, address: object) -> int:
    require_ready(alias, WRITE)
    # Connecting again marks the socket as connected, as a blocking `connect` would have.
    if address is not None:
        return _connect_ex(alias, address)
    return _getsockopt(alias, _socket.SOL_SOCKET, _socket.SO_ERROR)


def _establish(host: Host, sock: _socket.socket, address: object) -> int:
    """Return 0, an error number, or `_TIMED_OUT`."""
    blocks = timeout_in_c(sock) is None
    code = _begin(sock, address)
    # A Unix listener's backlog is full, and `poll` cannot tell when it has room.
    if code == errno.EAGAIN and blocks:
        limit = kernel_timeout(fileno(sock), WRITE)
        deadline = None if limit is None else monotonic() + limit
        codes = poll_until(lambda: {_begin(sock, address)} - {errno.EAGAIN}, sock, deadline)
        return codes.pop() if codes else code
    if code != errno.EINPROGRESS and not (code == errno.EALREADY and blocks):
        return code
    try:
        again = address if blocks and sys.platform == "linux" else None
        return call(host, sock, WRITE, _conclude, again)
    except TimeoutError:
        return _TIMED_OUT
    except BlockingIOError:
        return code


def _connects_in_c(host: Host, sock: _socket.socket) -> bool:
    fd, timeout = fileno(sock), timeout_in_c(sock)
    if not host.cooperative or timeout == 0 or fd < 0:
        return True
    return timeout is None and not os.get_blocking(fd)


def connect(sock: _socket.socket, address: object, /) -> None:
    host, address = current_host(), resolved(sock, address)
    if not _connects_in_c(host, sock):
        try:
            code = _establish(host, sock, address)
        except (TypeError, OverflowError) as error:
            error.args = (str(error).replace("connect_ex()", "connect()"),)
            raise
        if code:
            raise TimeoutError("timed out") if code == _TIMED_OUT else error_of(code)
    else:
        _connect(sock, address)


def connect_ex(sock: _socket.socket, address: object, /) -> int:
    host, address = current_host(), resolved(sock, address)
    if _connects_in_c(host, sock):
        return _connect_ex(sock, address)
    code = _establish(host, sock, address)
    return errno.EWOULDBLOCK if code == _TIMED_OUT else code


def listen(sock: _socket.socket, /, *backlog: int) -> None:
    was_listening = _is_listening(sock)
    _listen(sock, *backlog)
    if not was_listening and not os.get_inheritable(fileno(sock)):
        private_listeners[fileno(sock)] = {}


def _is_listening(sock: _socket.socket) -> bool:
    try:
        return bool(_getsockopt(sock, _socket.SOL_SOCKET, _socket.SO_ACCEPTCONN))
    except OSError:  # macOS does not have this option.
        return False


def accept(sock: _socket.socket, /) -> Accepted:
    host, fd, timeout = current_host(), fileno(sock), timeout_in_c(sock)
    # Platform threads take turns too, or one could take a connection that another has just seen.
    if timeout is None and (turn := private_listeners.get(fd)) is not None:
        try:
            accepted = _accept_in_turn(sock, sock, turn, host)
        except BlockingIOError:
            accepted = _MUST_WAIT
        if accepted is _MUST_WAIT:
            accepted = _wait_for_turn(host, sock, turn)
        if accepted is not None:
            return accepted
    if timeout == 0 or not host.cooperative or fd < 0:
        return _accept(sock)
    if timeout is not None:
        return call(host, sock, READ, _accept)
    if sys.platform == "linux" and not _is_listening(sock):
        return _accept(sock)  # This raises the kernel's own error.
    with _shared_turns.setdefault((os.getpid(), id(sock)), Lock()):
        own = call(host, sock, READ, _duplicate_when_ready)
        try:
            return blocking_unbounded(_accept, Alias().mirror(sock, own))
        finally:
            os.close(own)


@atomic
def _wait_for_turn(host: Host, sock: _socket.socket, turn: dict[int, Host]) -> Accepted | None:
    # Inside an alarm, a platform thread waits in the runtime, and so hears of a `close` too.
    with nullcontext() if host.is_carrier else Alarm(None):
        alias = Alias().mirror(sock, fileno(sock))
        return repeat(host, sock, READ, alias, _accept_in_turn, (sock, turn, host))


@atomic
def _accept_in_turn(
    alias: _socket.socket, sock: _socket.socket, turn: dict[int, Host], host: Host
) -> Accepted | None:
    """Return None if the listener has been shared meanwhile."""
    if fileno(alias) not in private_listeners and fileno(alias) == fileno(sock):
        return None
    try:
        if turn.setdefault(0, host) is host and is_ready(fileno(alias), READ):
            return _accept(alias)
    finally:
        if turn.get(0) is host:
            del turn[0]
    raise BlockingIOError


def _duplicate_when_ready(alias: _socket.socket) -> int:
    require_ready(alias, READ)
    return os.dup(fileno(alias))
