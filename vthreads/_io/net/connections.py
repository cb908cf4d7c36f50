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
from typing import Any

from vthreads._core import Host, atomic, blocking_unbounded, current_host, lifecycle
from vthreads._cpython.twin import Twin
from vthreads._io.net.names import resolved
from vthreads._io.net.socket_call import call, error_of, repeat, require_ready
from vthreads._io.net.socket_modes import fileno, timeout_in_c
from vthreads._io.readiness import is_ready
from vthreads._os.poller import READ, WRITE
from vthreads._os.unpatched import os
from vthreads._sync.lock import Lock
from vthreads._sync.waits import poll_until

_Socket: Any = _socket.socket
_connect, _connect_ex = _Socket.connect, _Socket.connect_ex
_accept, _listen, _getsockopt = _Socket._accept, _Socket.listen, _Socket.getsockopt
_set_blocking = os.set_blocking
_TIMED_OUT = -1

# By descriptor: listeners with no duplicate here or in another process. Each has a dict whose one
# entry is the host that is asking and accepting now.
private_listeners: dict[int, dict[int, Host]] = {}
# By process and socket: a lock, so that all the threads at a shared listener need one OS thread.
_shared_turns: weakref.WeakValueDictionary[tuple[int, int], Lock] = weakref.WeakValueDictionary()
lifecycle.before_fork.add(lifecycle.Stage.IO, private_listeners.clear)


@atomic
def _begin(sock: Any, address: Any) -> int:
    fd = fileno(sock)
    if timeout_in_c(sock) is not None:
        return int(_connect_ex(Twin().mirror(sock, fd), address))
    _set_blocking(fd, False)
    try:
        return int(_connect_ex(sock, address))
    finally:
        if fileno(sock) == fd:
            _set_blocking(fd, True)


def _conclude(twin: Any, address: Any) -> int:
    require_ready(twin, WRITE)
    if address is not None:  # this leaves the state of a blocking connect, as asking does not
        return int(_connect_ex(twin, address))
    return int(_getsockopt(twin, _socket.SOL_SOCKET, _socket.SO_ERROR))


def _establish(host: Host, sock: Any, address: Any) -> int:
    """Return 0, an error number, or `_TIMED_OUT`."""
    blocks = timeout_in_c(sock) is None
    code = _begin(sock, address)
    if code == errno.EAGAIN and blocks:  # a Unix listener's backlog is full, and poll cannot tell
        return poll_until(lambda: {_begin(sock, address)} - {errno.EAGAIN}, sock).pop()
    if code != errno.EINPROGRESS and not (code == errno.EALREADY and blocks):
        return code
    try:
        again = address if blocks and sys.platform == "linux" else None
        return int(call(host, sock, WRITE, _conclude, again))
    except TimeoutError:
        return _TIMED_OUT
    except BlockingIOError:
        return code


def _connects_in_c(host: Host, sock: Any) -> bool:
    fd, timeout = fileno(sock), timeout_in_c(sock)
    if not host.cooperative or timeout == 0 or fd < 0:
        return True
    return timeout is None and not os.get_blocking(fd)


def connect(sock: Any, address: Any, /) -> None:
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


def connect_ex(sock: Any, address: Any, /) -> int:
    host, address = current_host(), resolved(sock, address)
    if _connects_in_c(host, sock):
        return int(_connect_ex(sock, address))
    code = _establish(host, sock, address)
    return errno.EWOULDBLOCK if code == _TIMED_OUT else code


def listen(sock: Any, /, *backlog: int) -> None:
    was_listening = _is_listening(sock)
    _listen(sock, *backlog)
    if not was_listening and not os.get_inheritable(fileno(sock)):
        private_listeners[fileno(sock)] = {}


def _is_listening(sock: Any) -> bool:
    try:
        return bool(_getsockopt(sock, _socket.SOL_SOCKET, _socket.SO_ACCEPTCONN))
    except OSError:  # macOS will not say
        return False


def accept(sock: Any, /) -> Any:
    host, fd, timeout = current_host(), fileno(sock), timeout_in_c(sock)
    # Even a platform thread takes turns at a private listener, lest it take what another has seen.
    if timeout is None and (turn := private_listeners.get(fd)) is not None:
        try:
            accepted = _accept_in_turn(sock, sock, turn, host)
        except BlockingIOError:
            accepted = False
        if accepted is False:
            accepted = _wait_for_turn(host, sock, turn)
        if accepted is not None:
            return accepted
    if timeout == 0 or not host.cooperative or fd < 0:
        return _accept(sock)
    if timeout is not None:
        return call(host, sock, READ, _accept)
    if sys.platform == "linux" and not _is_listening(sock):
        return _accept(sock)  # which fails
    with _shared_turns.setdefault((os.getpid(), id(sock)), Lock()):
        own = call(host, sock, READ, _duplicate_when_ready)
        try:
            return blocking_unbounded(_accept, Twin().mirror(sock, own))
        finally:
            os.close(own)


@atomic
def _wait_for_turn(host: Host, sock: Any, turn: dict[int, Host]) -> Any:
    host.cooperative += 1  # A platform thread must hear of a `close` too.
    try:
        twin = Twin().mirror(sock, fileno(sock))
        return repeat(host, sock, READ, twin, _accept_in_turn, (sock, turn, host))
    finally:
        host.cooperative -= 1


@atomic
def _accept_in_turn(twin: Any, sock: Any, turn: dict[int, Host], host: Host) -> Any:
    """Return None if the listener has been shared meanwhile."""
    if fileno(twin) not in private_listeners and fileno(twin) == fileno(sock):
        return None
    try:
        if turn.setdefault(0, host) is host and is_ready(fileno(twin), READ):
            return _accept(twin)
    finally:
        if turn.get(0) is host:
            del turn[0]
    raise BlockingIOError


def _duplicate_when_ready(twin: Any) -> int:
    require_ready(twin, READ)
    return int(os.dup(fileno(twin)))
