"""psycopg2: queries park in its wait callback, and all else is compensated.

The callback is one for the whole process, and while it is set psycopg2 refuses COPY, large objects
and replication, and ignores `connect_timeout`. So there are two kinds of call:

- A *parking* call sends one statement, after a BEGIN at most, and waits in the callback.
- A *plain* call runs on a compensating carrier with the callback unset. While any is in progress,
  every new call is plain. So is one on a connection that is in use, which waits for its turn.

A parking call is *unsettled* until it has sent its last statement. The callback must not vanish
before that, or the call would go on to block its carrier.

A user's own callback takes the place of ours, and is never unset.

An interrupt cancels either kind of call at the server. psycopg2 closes a connection whose callback
raises, so the callback keeps the interrupt, and the call raises it once the server has answered.
"""

import contextlib
import socket
from collections.abc import Callable, Iterator
from functools import partial
from types import GetSetDescriptorType, ModuleType
from typing import Protocol, TypeVar, cast

from vthreads._adapters import statements
from vthreads._adapters.libpq import Handle, Libpq
from vthreads._core import (
    atomic,
    blocking_unbounded,
    current_host,
    current_task,
    is_clean_up,
    join,
    lifecycle,
    postpone,
    wait_fd,
)
from vthreads._cpython.objects import id_of
from vthreads._cpython.patching import original
from vthreads._errors import Interrupted
from vthreads._io.calls import Call
from vthreads._os import unpatched
from vthreads._os.poller import READ, WRITE
from vthreads._os.unpatched import monotonic
from vthreads._sync.waits import poll_until, raise_if_interrupted

T = TypeVar("T")
_POLL_READ = 1  # `poll` returns this, or 2 for writing, or 0 when it is done.
_NO_TRANSACTION = 1  # This is one of a connection's statuses.
_LONGEST_BEGIN = 1.0


class _Connection(Handle, Protocol):
    status: int
    autocommit: bool

    def poll(self) -> int: ...

    def fileno(self) -> int: ...


# These hold the ids of connections.
_users: dict[int, int] = {}  # It gives the ident of the thread whose call is in progress.
_interrupts: dict[int, Interrupted | None] = {}  # Each parking call has an entry.
_unsettled: set[int] = set()
_in_block: set[int] = set()  # `with connection` begins a transaction even under autocommit.


def wait(connection: _Connection) -> None:
    """The wait callback."""
    key = id_of(connection)
    if connection.status != _NO_TRANSACTION or (connection.autocommit and key not in _in_block):
        _unsettled.discard(key)
    try:
        _await_answer(connection)
    except Interrupted as interrupt:
        if key not in _interrupts:
            raise
        is_begin = key in _unsettled  # A BEGIN ends by itself, and the statement is sent next.
        send_request = (lambda: None) if is_begin else partial(_send_cancel, connection)
        if not statements.cancel(send_request, partial(_await_answer, connection)):
            raise
        if is_begin:
            postpone(interrupt)
        else:
            _interrupts[key] = interrupt


def _await_answer(connection: _Connection) -> None:
    while state := connection.poll():
        if state != _POLL_READ:  # The server may have to send before it can receive more.
            wait_fd(connection.fileno(), READ | WRITE, None, "PostgreSQL")
        elif not _callback.libpq.has_buffered_input(connection):
            wait_fd(connection.fileno(), READ, None, "PostgreSQL")


def _send_cancel(connection: _Connection) -> None:
    """The request cannot be interrupted, so it has a thread of its own, which can be left."""
    join(statements.start_helper(_callback.libpq.prepare_cancel(connection)))


def _hang_up(connection: _Connection) -> None:
    """Make a call that waits in C fail, after which psycopg2 counts the connection as closed."""
    with (
        contextlib.suppress(Exception),
        socket.socket(fileno=socket.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)


def _connection_of(owner: object) -> _Connection | None:
    """The blocking connection of a cursor or a connection, or None for any other object."""
    connection = getattr(owner, "connection", owner)
    return None if getattr(connection, "async_", True) else cast(_Connection, connection)


@contextlib.contextmanager
def _turn_at(connection: _Connection) -> Iterator[None]:
    """Threads that share a connection take turns, so that none cancels another's statement."""
    key, me = id_of(connection), current_task().ident
    is_nested = _users.get(key) == me
    try:
        poll_until(lambda: _users.setdefault(key, me) == me, "a PostgreSQL connection in use")
        yield
    finally:
        if not is_nested and _users.get(key) == me:
            del _users[key]


class _Callback:
    libpq: Libpq

    def __init__(self) -> None:
        self.set_in_c: Call = id
        self.chosen: object = wait
        self.plain_calls: set[object] = set()
        self.mutex = unpatched.Mutex()  # It guards the callback, and removal from `plain_calls`.

    @atomic
    def choose(self, callback: object, /) -> None:
        with self.mutex:
            self.chosen = wait if callback is None else callback
            self.set_in_c(None if self.plain_calls and self.chosen is wait else self.chosen)

    def call_plainly(self, fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        token = object()
        self.plain_calls.add(token)
        try:
            connection = _connection_of(args[0]) if args else None
            with contextlib.ExitStack() as stack:
                if connection is not None:
                    stack.enter_context(_turn_at(connection))
                if self.chosen is wait:
                    poll_until(lambda: not _unsettled, "PostgreSQL", monotonic() + _LONGEST_BEGIN)
                    self.choose(self.chosen)
                if connection is not None and self.chosen is wait:
                    self.libpq.set_blocking(connection, True)
                    if current_host().cooperative and not is_clean_up(fn.__name__):
                        cancel = partial(_send_cancel, connection)
                        stack.enter_context(statements.Watch(cancel, partial(_hang_up, connection)))
                return blocking_unbounded(fn, *args, **kwargs)
        finally:
            self._end_plain_call(token)

    @atomic
    def _end_plain_call(self, token: object) -> None:
        with self.mutex:
            if self.plain_calls == {token}:
                self.set_in_c(self.chosen)
            self.plain_calls.discard(token)

    def after_fork(self) -> None:
        self.mutex = unpatched.Mutex()
        for table in (self.plain_calls, _unsettled, _users, _interrupts):
            table.clear()
        self.choose(self.chosen)


_callback = _Callback()


def start(module: ModuleType) -> None:
    _callback.libpq = Libpq(str(module.__file__))
    _callback.set_in_c = original(module.set_wait_callback)
    _callback.choose(module.get_wait_callback())
    lifecycle.reset_in_child.add(lifecycle.Stage.IO, _callback.after_fork)


def set_callback(original: Call) -> Call:
    return _callback.choose


def get_callback(original: Call) -> Call:
    return lambda: _callback.chosen


def plain(original: Call) -> Call:
    return lambda *args, **kwargs: _callback.call_plainly(original, *args, **kwargs)


def plain_if_named(original: Call) -> Call:
    """Only a named cursor goes to the server for its rows."""

    def call(cursor: object, /, *args: object, **kwargs: object) -> object:
        if getattr(cursor, "name", None) is None:
            return original(cursor, *args, **kwargs)
        return _callback.call_plainly(original, cursor, *args, **kwargs)

    return call


def plain_setter(attribute: object) -> Call:
    descriptor = cast(GetSetDescriptorType, attribute)
    return cast(
        Call, property(descriptor.__get__, plain(descriptor.__set__), doc=attribute.__doc__)
    )


def parks(original: Call) -> Call:
    is_statement = original.__name__ not in ("commit", "rollback")

    def call(owner: object, /, *args: object, **kwargs: object) -> object:
        connection = _connection_of(owner)
        if connection is None:
            return original(owner, *args, **kwargs)
        if is_statement:  # It might be done before it could be cancelled.
            raise_if_interrupted()
        key, me = id_of(connection), current_task().ident
        if key not in _users and _users.setdefault(key, me) == me:
            try:
                _interrupts[key] = None
                _unsettled.add(key)  # This is first, so a plain call sees it or is seen by it.
                # A COPY whose file has raised is left unfinished, and only a plain call ends it.
                if not (_callback.plain_calls or _callback.libpq.is_in_statement(connection)):
                    # Otherwise libpq would send all of a long statement, with the GIL held.
                    _callback.libpq.set_blocking(connection, False)
                    return original(owner, *args, **kwargs)
            finally:
                interrupt = _interrupts.pop(key, None)
                _unsettled.discard(key)
                _users.pop(key, None)
                if interrupt is not None:
                    raise interrupt from None
        return _callback.call_plainly(original, owner, *args, **kwargs)

    return call


def enters(original: Call) -> Call:
    def call(connection: object, /) -> object:
        result = original(connection)
        _in_block.add(id_of(connection))
        return result

    return call


def exits(original: Call) -> Call:
    def call(connection: object, /, *exc_info: object) -> object:
        _in_block.discard(id_of(connection))
        return original(connection, *exc_info)

    return call
