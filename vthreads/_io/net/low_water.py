"""`SO_RCVLOWAT`, which makes a blocking receive wait for more data. A non-blocking one ignores it.

So a socket with that option receives on a compensating carrier. Few programs use it, and the check
is added to the receiving methods only when some socket is seen to have it.
"""

import _socket
import functools
from collections.abc import Callable

from vthreads._core import atomic, blocking_unbounded, current_host
from vthreads._cpython.patching import wrap

_Method = Callable[..., object]
_NAMES = ("recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "recvmsg_into")
_unchecked: dict[str, _Method] = {name: getattr(_socket.socket, name) for name in _NAMES}
_getsockopt, _timeout_in_c = _socket.socket.getsockopt, _socket.socket.gettimeout


def _has_mark(sock: _socket.socket) -> bool:
    try:
        return _getsockopt(sock, _socket.SOL_SOCKET, _socket.SO_RCVLOWAT) > 1
    except OSError:  # It is closed.
        return False


def _checking(in_c: _Method, parking: _Method) -> _Method:
    def receive(sock: _socket.socket, /, *args: object, **kwargs: object) -> object:
        if current_host().cooperative and _timeout_in_c(sock) != 0 and _has_mark(sock):
            return blocking_unbounded(in_c, sock, *args, **kwargs)
        return parking(sock, *args, **kwargs)

    return receive


@atomic
def notice(sock: _socket.socket) -> None:
    """Call this for a socket that may have the option."""
    if _unchecked and _has_mark(sock):
        for name in _NAMES:
            if in_c := _unchecked.pop(name, None):
                wrap(_socket.socket, name, functools.partial(_checking, in_c))
