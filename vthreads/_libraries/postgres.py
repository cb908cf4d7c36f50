"""psycopg2: queries park in its wait callback, and all else is compensated.

The callback is one for the whole process, and while it is set psycopg2 refuses COPY, large objects
and replication, and ignores `connect_timeout`. So there are two kinds of call:

- A *parking* call sends one statement, after a BEGIN at most, and waits in the callback.
- A *plain* call runs on a compensating carrier with the callback unset. While any is in progress,
  every new call is plain. So is one on a connection with a parking call, which it waits for.

A parking call is *unsettled* until it has sent its last statement. The callback must not vanish
before that, or the call would go on to block its carrier.

A user's own callback takes the place of ours, and is never unset.
"""

from types import ModuleType
from typing import Any

from vthreads._core import atomic, blocking_unbounded, current_task, lifecycle, wait_fd
from vthreads._cpython.patching import original
from vthreads._io.calls import Call
from vthreads._os import unpatched
from vthreads._os.poller import READ, WRITE
from vthreads._os.unpatched import monotonic
from vthreads._sync.waits import poll_until

_POLL_READ = 1  # 0 is done, and 2 is write
_NO_TRANSACTION = 1  # a connection's status
_LONGEST_BEGIN = 1.0

# These hold the ids of connections.
_parking: dict[int, int] = {}  # with the ident of the thread
_unsettled: set[int] = set()
_in_block: set[int] = set()  # `with connection` begins a transaction even under autocommit


def wait(connection: Any) -> None:
    """The wait callback."""
    key = id(connection)
    if connection.status != _NO_TRANSACTION or (connection.autocommit and key not in _in_block):
        _unsettled.discard(key)
    while state := connection.poll():
        events = READ if state == _POLL_READ else WRITE
        wait_fd(connection.fileno(), events, None, "PostgreSQL")


class _Callback:
    def __init__(self) -> None:
        self.set_in_c: Call = id
        self.chosen: Any = wait
        self.plain_calls: set[object] = set()
        self.mutex = unpatched.Mutex()  # guards the callback, and removal from `plain_calls`

    @atomic
    def choose(self, callback: Any, /) -> None:
        with self.mutex:
            self.chosen = wait if callback is None else callback
            self.set_in_c(None if self.plain_calls and self.chosen is wait else self.chosen)

    def call_plainly(self, fn: Call, /, *args: Any, **kwargs: Any) -> Any:
        token = object()
        self.plain_calls.add(token)
        try:
            key = id(getattr(args[0], "connection", args[0]) if args else None)
            me = current_task().ident
            poll_until(lambda: _parking.get(key, me) == me, "a PostgreSQL connection in use")
            if self.chosen is wait:
                poll_until(lambda: not _unsettled, "PostgreSQL", monotonic() + _LONGEST_BEGIN)
                self.choose(self.chosen)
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
        self.plain_calls.clear()
        _unsettled.clear()
        _parking.clear()
        self.choose(self.chosen)


_callback = _Callback()


def start(module: ModuleType) -> None:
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

    def call(cursor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if cursor.name is None:
            return original(cursor, *args, **kwargs)
        return _callback.call_plainly(original, cursor, *args, **kwargs)

    return call


def plain_setter(attribute: Any) -> Any:
    return property(attribute.__get__, plain(attribute.__set__), doc=attribute.__doc__)


def parks(original: Call) -> Call:
    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        connection = getattr(owner, "connection", owner)
        if getattr(connection, "async_", True):
            return original(owner, *args, **kwargs)
        key, me = id(connection), current_task().ident
        if key not in _parking and _parking.setdefault(key, me) == me:
            _unsettled.add(key)  # first, so that a plain call sees this one or is seen by it
            try:
                if not _callback.plain_calls:
                    return original(owner, *args, **kwargs)
            finally:
                _unsettled.discard(key)
                _parking.pop(key, None)
        return _callback.call_plainly(original, owner, *args, **kwargs)

    return call


def enters(original: Call) -> Call:
    def call(connection: Any, /) -> Any:
        result = original(connection)
        _in_block.add(id(connection))
        return result

    return call


def exits(original: Call) -> Call:
    def call(connection: Any, /, *exc_info: object) -> Any:
        _in_block.discard(id(connection))
        return original(connection, *exc_info)

    return call
