"""Name look-ups: the system's resolver, on a compensating carrier unless the name is a number."""

import _socket
from collections.abc import Callable, Sequence

from vthreads._core import blocking, current_host
from vthreads._cpython.patching import original
from vthreads._cpython.socket_alias import family_of

_getaddrinfo: Callable[..., Sequence[tuple[int, int, int, str, tuple[object, ...]]]]
_getaddrinfo = original(_socket.getaddrinfo)


def _needs_lookup(host: object) -> bool:
    if isinstance(host, (bytes, bytearray)):
        host = host.decode("latin-1")
    if not isinstance(host, str):
        return False
    try:
        _socket.inet_pton(_socket.AF_INET6 if ":" in host else _socket.AF_INET, host)
    except OSError:
        return True
    except ValueError:  # It has a null or a surrogate, which the call itself will refuse.
        pass
    return False


def getaddrinfo(*args: object, **kwargs: object) -> object:
    if _needs_lookup(args[0] if args else kwargs.get("host")):
        return blocking(_getaddrinfo, *args, **kwargs)
    return _getaddrinfo(*args, **kwargs)


def resolved(sock: _socket.socket, address: object) -> object:
    """`address` with its host as a number, so that using it does not block in the resolver."""
    if (
        isinstance(address, tuple)
        and len(address) >= 2
        and current_host().is_carrier
        and _needs_lookup(address[0])
        and family_of(sock) in (_socket.AF_INET, _socket.AF_INET6)
        and isinstance(address[1], int)
    ):
        name = address[0]
        try:
            name = name.encode("ascii" if name.isascii() else "idna") if type(name) is str else name
        except UnicodeError:
            return address  # The call itself will refuse it.
        if name not in (b"", b"<broadcast>", "", "<broadcast>"):
            name = bytes(name) if isinstance(name, bytearray) else name
            return (blocking(_getaddrinfo, name, None, family_of(sock))[0][4][0], *address[1:])
    return address
