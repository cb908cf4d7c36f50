"""sqlite3: statements known to be quick run in place, and all else is compensated.

A statement is compensated until it has been seen to be quick. In place, two things keep it from
holding the carrier after all. The busy timeout is 0, and a statement that finds the database
locked is tried again on a compensating carrier. A progress handler lets other threads run if the
statement takes long.

A connection's calls run on various OS threads, so C's `check_same_thread` is off and the check is
made here. Threads take turns on a connection, since C would wait for its mutex on the carrier, or
let in a second thread of the same carrier.
"""

import functools
import gc
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import GetSetDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from vthreads._config import FREE_THREADED
from vthreads._core import Shield, blocking_unbounded, current_host, current_task, yield_if_overrun
from vthreads._io.calls import Call
from vthreads._io.files.pace import SLOW, Pace
from vthreads._os.unpatched import monotonic
from vthreads._sync.lock import RLock

_BUSY = 5  # This is `SQLITE_BUSY`, the low byte of an error code.
_STEPS_PER_LOOK = 100_000  # SQLite's virtual machine takes a few milliseconds for these.
_MOST_REMEMBERED = 4096
_LITERAL = r"'[^']*'|\b\d+\b"
_READS = {"select", "values"}
_REPEATABLE = {"insert", "update", "delete", "replace", "with", "begin", "commit", "end"}
_REPEATABLE |= {"rollback", "savepoint", "release", *_READS}
_StatementCache = type(functools.cache(id))

_c = SimpleNamespace()  # It holds the module's classes, and their unpatched methods.


def start(module: ModuleType) -> None:
    vars(_c).update(
        Connection=module.Connection,
        Cursor=module.Cursor,
        OperationalError=module.OperationalError,
        ProgrammingError=module.ProgrammingError,
        connection_of=module.Cursor.connection.__get__,
        cursor=_lists_cursor(module.Connection.cursor, 0),
        init_cursor=starts_cursor(module.Cursor.__init__),
        execute=module.Cursor.execute,
        fetchall=module.Cursor.fetchall,
        set_progress_handler=module.Connection.set_progress_handler,
    )


class _Statement:
    """What is known of the statements that differ only in their literals."""

    __slots__ = ("all_rows", "attaches", "one_row", "run")

    def __init__(self, text: str) -> None:
        words = re.findall(r"\w+", text.lower()) or [""]
        # A step whose pace is None never runs in place, because it could not be tried again
        # or it calls the user's code.
        safe = words[0] in _REPEATABLE and _callback_names.isdisjoint(words)
        self.run = Pace(1) if safe else None
        safe = safe and "returning" not in words  # Its last row commits, which may wait.
        self.one_row = Pace(1) if safe else None
        self.all_rows = Pace(1) if safe else None
        self.attaches = words[0] == "attach"


_callback_names: set[str] = set()
_statements: dict[str, _Statement] = {}  # The key is the text, with or without its literals.
_UNKNOWN = _Statement("")


def _learn(sql: str) -> _Statement:
    if len(_statements) >= _MOST_REMEMBERED:
        _statements.clear()
    if len(sql) > _MOST_REMEMBERED:
        return _UNKNOWN
    shape = re.sub(_LITERAL, "?", sql)
    statement = _statements[sql] = _statements[shape] = _statements.get(shape) or _Statement(shape)
    return statement


def note_callback(name: str) -> None:
    if name.lower() not in _callback_names:
        _callback_names.add(name.lower())
        _statements.clear()


class _ConnectionState:
    """Our state for one connection. `turn` guards it."""

    __slots__ = (
        "anchor",
        "cursors",
        "in_place",
        "listing",
        "owner",
        "compensates",
        "timeout",
        "turn",
    )

    def __init__(self, owner: int | None, compensates: bool) -> None:
        self.owner = owner  # If it is not None, only this thread may use the connection.
        self.compensates = compensates  # If so, nothing may run in place.
        self.turn = RLock()
        self.listing = RLock()  # Making a cursor holds this, so as not to wait for a query.
        self.cursors: dict[int, _Statement] = {}  # This is each cursor's statement, by its id.
        self.in_place = False  # The connection is set up for calls in place.
        self.timeout = 0  # This is the user's busy timeout, while the real one is 0.
        self.anchor: object = None

    def check_thread(self) -> None:
        ident = current_task().ident
        if self.owner not in (None, ident):
            raise _c.ProgrammingError(
                "SQLite objects created in a thread can only be used in that same thread. The"
                f" object was created in thread id {self.owner} and this is thread id {ident}."
            )

    def set_up(self, connection: object, in_place: bool) -> None:
        if in_place == self.in_place:
            return
        cursor = _c.Cursor.__new__(_c.Cursor)
        _c.init_cursor(cursor, connection)
        if in_place:
            [(self.timeout,)] = _c.fetchall(_c.execute(cursor, "PRAGMA busy_timeout"))
        _c.fetchall(_c.execute(cursor, f"PRAGMA busy_timeout = {0 if in_place else self.timeout}"))
        _c.set_progress_handler(connection, yield_if_overrun if in_place else None, _STEPS_PER_LOOK)
        self.in_place = in_place

    def call(
        self, connection: object, pace: Pace | None, fn: Call, args: tuple[object, ...]
    ) -> object:
        """Call `fn(*args)`, in place if `pace` allows."""
        host = current_host()
        if self.owner is None:
            with self.turn:
                return self._call(host.is_carrier, connection, pace, fn, args)
        if self.owner != host.task.ident:
            self.check_thread()
        return self._call(host.is_carrier, connection, pace, fn, args)

    def _call(
        self,
        on_carrier: bool,
        connection: object,
        pace: Pace | None,
        fn: Call,
        args: tuple[object, ...],
    ) -> object:
        if on_carrier and pace is not None and not pace.owed and not self.compensates:
            if not self.in_place:
                self.set_up(connection, True)
            began = monotonic()
            try:
                return fn(*args)
            except _c.OperationalError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != _BUSY or not self.timeout:
                    raise
            finally:
                if monotonic() - began > SLOW:
                    pace.ended_late(began)
        if self.in_place:
            self.set_up(connection, False)
        if not on_carrier:
            return fn(*args)
        if pace is None:
            return blocking_unbounded(fn, *args)
        result = blocking_unbounded(pace.timed, fn, *args)
        pace.pay()  # This comes last, so that no thread runs it in place before it has been timed.
        return result


_states: dict[int, _ConnectionState] = {}  # The key is the connection's id.


def _register(connection: object, state: _ConnectionState) -> _ConnectionState:
    # A connection takes no weak reference, but its cache of statements does, and dies with it.
    key = id(connection)

    def forget(anchor: object) -> None:
        if getattr(_states.get(key), "anchor", None) is anchor:
            del _states[key]

    for part in gc.get_referents(connection):
        if type(part) is _StatementCache and part.__wrapped__ is connection:
            state.anchor = weakref.ref(part, forget)
            return _states.setdefault(key, state)
    return state  # The connection is not open, so its calls only raise.


def _state_of(connection: object) -> _ConnectionState:
    """A connection from before patching may have unknown callbacks, so it always compensates."""
    return _states.get(id(connection)) or _register(connection, _ConnectionState(None, True))


def opens(original: Call) -> Call:
    def init(connection: object, /, *args: object, **kwargs: object) -> None:
        checked = args[4] if len(args) > 4 else kwargs.get("check_same_thread", True)
        if isinstance(checked, int) or sys.version_info >= (3, 12):  # Otherwise C refuses it.
            if len(args) > 4:
                args = (*args[:4], False, *args[5:])
            else:
                kwargs["check_same_thread"] = False
        _states.pop(id(connection), None)
        original(connection, *args, **kwargs)
        # Connections that share a cache share its mutexes too.
        shared = "cache=shared" in str(args[0] if args else kwargs["database"])
        _register(connection, _ConnectionState(current_task().ident if checked else None, shared))

    return init


def executes(original: Call) -> Call:
    def execute(cursor: object, /, *args: object) -> object:
        connection = _c.connection_of(cursor)
        state = _states.get(id(connection)) or _state_of(connection)
        statement = _UNKNOWN
        if args and type(sql := args[0]) is str:
            statement = _statements.get(sql) or _learn(sql)
            if statement.attaches:  # The other database may use a shared cache.
                state.compensates = True
        cursors = state.cursors
        if len(cursors) >= _MOST_REMEMBERED:
            cursors.clear()
        cursors[id(cursor)] = statement
        return state.call(connection, statement.run, original, (cursor, *args))

    return execute


def on_new_cursor(original: Call) -> Call:
    """For a connection's shortcuts, which in C go round the cursor's methods."""
    name = original.__name__
    return lambda connection, /, *args: getattr(_c.cursor(connection), name)(*args)


def fetches_one(original: Call) -> Call:
    def fetch(cursor: object, /) -> object:
        connection = _c.connection_of(cursor)
        state = _states.get(id(connection)) or _state_of(connection)
        pace = state.cursors.get(id(cursor), _UNKNOWN).one_row
        return state.call(connection, pace, original, (cursor,))

    return fetch


def fetches_many(original: Call) -> Call:
    def fetch(cursor: object, /, *args: object, **kwargs: object) -> object:
        connection = _c.connection_of(cursor)
        state = _states.get(id(connection)) or _state_of(connection)
        pace = state.cursors.get(id(cursor), _UNKNOWN).all_rows
        fn = functools.partial(original, **kwargs) if kwargs else original
        return state.call(connection, pace, fn, (cursor, *args))

    return fetch


def _connection_behind(owner: object) -> object:
    """The connection of a connection, a cursor or a blob."""
    if isinstance(owner, _c.Connection):
        return owner
    if isinstance(owner, _c.Cursor):
        return _c.connection_of(owner)
    return next((part for part in gc.get_referents(owner) if isinstance(part, _c.Connection)), None)


def compensates(original: Call) -> Call:
    def call(owner: object, /, *args: object, **kwargs: object) -> object:
        connection = _connection_behind(owner)
        fn = functools.partial(original, owner, *args, **kwargs)
        return _state_of(connection).call(connection, None, fn, ())

    return call


def ends_transaction(original: Call) -> Call:
    pace = Pace(1)

    def call(connection: object, /) -> object:
        return _state_of(connection).call(connection, pace, original, (connection,))

    return call


def exits(original: Call) -> Call:
    """C rolls back if its commit fails, so that is not something to try twice."""
    compensated, quickly = compensates(original), takes_turn(original)

    def call(connection: Any, /, *exc_info: object) -> object:
        return (compensated if connection.in_transaction else quickly)(connection, *exc_info)

    return call


def executes_many(original: Call) -> Call:
    compensated = compensates(original)

    def between_turns(
        connection: object, state: _ConnectionState, rows: Iterator[object]
    ) -> Iterator[object]:
        # The rows may come from another thread that needs the connection to make them.
        while True:
            state.turn.release()
            try:
                row = next(rows)
            except StopIteration:
                return
            finally:
                with Shield():
                    state.turn.acquire()
                state.set_up(connection, False)
            yield row

    def call(cursor: object, /, *args: object) -> object:
        connection = _c.connection_of(cursor)
        state = _state_of(connection)
        state.cursors.pop(id(cursor), None)
        rows = args[1] if len(args) == 2 else None
        if isinstance(rows, Iterable) and type(rows) is not list and state.owner is None:
            args = args[0], between_turns(connection, state, iter(rows))
        return compensated(cursor, *args)

    return call


def backs_up(original: Call) -> Call:
    compensated = compensates(original)

    def call(source: object, /, *args: object, **kwargs: object) -> object:
        target = args[0] if args else kwargs.get("target")
        if not isinstance(target, _c.Connection):
            return original(source, *args, **kwargs)
        fn = functools.partial(compensated, source, *args, **kwargs)
        return _state_of(target).call(target, None, fn, ())

    return call


def takes_turn(original: Call) -> Call:
    """For a call that neither waits nor runs a statement."""

    def call(owner: object, /, *args: object, **kwargs: object) -> object:
        state = _state_of(_connection_behind(owner))
        state.check_thread()
        with state.turn:
            return original(owner, *args, **kwargs)

    return call


def _lists_cursor(original: Call, connection_at: int) -> Call:
    """C lists a connection's cursors, and now and then replaces the list. It trusts to the GIL."""

    def call(*args: object, **kwargs: object) -> object:
        if len(args) <= connection_at or not isinstance(args[connection_at], _c.Connection):
            return original(*args, **kwargs)  # This raises the stdlib's own error.
        with _state_of(args[connection_at]).listing:
            return original(*args, **kwargs)

    return call if FREE_THREADED else original


def starts_cursor(original: Call) -> Call:
    return _lists_cursor(original, 1)


def makes_cursor(original: Call) -> Call:
    make = _lists_cursor(original, 0)

    def call(connection: object, /, *args: object, **kwargs: object) -> object:
        _state_of(connection).check_thread()
        return make(connection, *args, **kwargs)

    return call


def observes(original: Call) -> Call:
    """For hooks that would see our own statements, or a statement tried twice."""
    in_turn = takes_turn(original)

    def call(connection: object, /, *args: object, **kwargs: object) -> object:
        state = _state_of(connection)
        state.check_thread()
        with state.turn:
            state.set_up(connection, False)
            state.compensates = True
            return in_turn(connection, *args, **kwargs)

    return call


def commits_when_set(attribute: GetSetDescriptorType) -> property:
    return property(attribute.__get__, exits(attribute.__set__), doc=attribute.__doc__)
