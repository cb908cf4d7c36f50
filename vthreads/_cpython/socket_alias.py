"""A non-blocking alias: a socket object that borrows another's descriptor and never waits.

A socket with a timeout waits inside C whatever flags it is given, and changing its timeout for
one call would show in other threads. An alias has a timeout of 0 of its own. Pointing it at a
descriptor is one store, and making one takes no descriptor, so it works when none is left.
"""

import _socket
import functools
import weakref

from vthreads._cpython import capi
from vthreads._cpython.objects import id_of

_close = _socket.socket.close
_SIZE = _socket.socket.__basicsize__ - capi.HEADER


@functools.cache
def _blank() -> bytes:
    """The fields of a closed socket whose timeout is 0."""
    model = _socket.socket(_socket.AF_UNIX)
    model.setblocking(False)
    _close(model)
    return bytes(capi.memory(id_of(model) + capi.HEADER, _SIZE))


# `socket.socket` makes an enum of each, and a subclass may use the names for something else.
family_of, type_of, _protocol_of = (
    vars(_socket.socket)[name].__get__ for name in ("family", "type", "proto")
)


class Alias(_socket.socket):
    """Put the descriptor in `fields[0]`, then call `_socket.socket`'s original methods on it."""

    __slots__ = ("__weakref__", "fields")

    def __init__(self) -> None:
        memory = capi.memory(id_of(self) + capi.HEADER, _SIZE)
        memory[:] = _blank()
        self.fields = memory.cast("i")

    def mirror(self, sock: _socket.socket, fd: int) -> "Alias":
        """For calls that take or give an address, which need more than the descriptor."""
        fields = self.fields
        fields[0], fields[1], fields[2] = fd, family_of(sock), type_of(sock)
        fields[3] = _protocol_of(sock)
        return self

    def replace_in_tls(self, sock: _socket.socket, connection: object) -> None:
        """Make an `_ssl._SSLSocket` use this alias. Its first field refers weakly to `sock`."""
        field = capi.words(id_of(connection) + capi.HEADER, 1)
        known, new = [id_of(each) for each in weakref.getweakrefs(sock)], weakref.ref(self)
        capi.incref(new)
        unused = id_of(new)
        if field[0] in known:  # Otherwise another thread's call has already replaced it.
            field[0], unused = unused, field[0]
        capi.decref(unused)

    # The descriptor is borrowed, so nothing is closed. A finalizer written in Python would swallow
    # the exception of any signal handler that ran inside it.
    __del__ = int


_spares: list[Alias] = []
give_back = _spares.append


def prepare() -> None:
    """Make the first alias, which needs a descriptor for a moment, while one can be had."""
    _spares.append(Alias())


def borrow(fd: int) -> Alias:
    """An alias of `fd` that is the caller's alone, even if a hook or finalizer switches threads."""
    try:
        alias = _spares.pop()
    except IndexError:
        alias = Alias()
    alias.fields[0] = fd
    return alias
