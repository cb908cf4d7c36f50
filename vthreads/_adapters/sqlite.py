"""The wrappers for sqlite3's methods. `sqlite_state.py` decides where each call runs."""

import functools
import gc
import sys
from collections.abc import Iterable, Iterator
from types import GetSetDescriptorType, ModuleType
from typing import Any

from vthreads._adapters.sqlite_state import (
    MOST_REMEMBERED,
    UNKNOWN,
    ConnectionState,
    in_c,
    learn,
    register,
    state_of,
    statements,
    states,
)
from vthreads._config import FREE_THREADED
from vthreads._core import Shield, current_task
from vthreads._cpython.objects import id_of
from vthreads._io.calls import Call
from vthreads._io.files.pace import Pace


def start(module: ModuleType) -> None:
    vars(in_c).update(
        Connection=module.Connection,
        Cursor=module.Cursor,
        Error=module.Error,
        OperationalError=module.OperationalError,
        ProgrammingError=module.ProgrammingError,
        connection_of=module.Cursor.connection.__get__,
        cursor=_lists_cursor(module.Connection.cursor, 0),
        init_cursor=starts_cursor(module.Cursor.__init__),
        commit=module.Connection.commit,
        execute=module.Cursor.execute,
        fetchall=module.Cursor.fetchall,
        set_progress_handler=module.Connection.set_progress_handler,
    )


def _with_keywords(method: Call, kwargs: dict[str, object]) -> Call:
    """Unlike `functools.partial`, this lets a profile hook see the call of the C method."""
    return (lambda *args: method(*args, **kwargs)) if kwargs else method


def opens(original: Call) -> Call:
    def init(connection: object, /, *args: object, **kwargs: object) -> None:
        checked = args[4] if len(args) > 4 else kwargs.get("check_same_thread", True)
        if isinstance(checked, int) or sys.version_info >= (3, 12):  # Otherwise C refuses it.
            if len(args) > 4:
                args = (*args[:4], False, *args[5:])
            else:
                kwargs["check_same_thread"] = False
        states.pop(id_of(connection), None)
        original(connection, *args, **kwargs)
        # Connections that share a cache share its mutexes too.
        shared = "cache=shared" in str(args[0] if args else kwargs["database"])
        register(connection, ConnectionState(current_task().ident if checked else None, shared))

    return init


def executes(original: Call) -> Call:
    def execute(cursor: object, /, *args: object) -> object:
        connection = in_c.connection_of(cursor)
        state = states.get(id_of(connection)) or state_of(connection)
        statement = UNKNOWN
        if args and type(sql := args[0]) is str:
            statement = statements.get(sql) or learn(sql)
            if statement.attaches:  # The other database may use a shared cache.
                state.compensates = True
        cursors = state.cursors
        if len(cursors) >= MOST_REMEMBERED:
            cursors.clear()
        cursors[id_of(cursor)] = statement
        try:
            if statement.is_clean_up:
                with Shield():
                    return state.call(connection, statement.run, original, (cursor, *args))
            return state.call(connection, statement.run, original, (cursor, *args))
        except in_c.Error as error:
            # Our frames in the traceback would keep the cursor alive, and with it the statement.
            # Then closing the connection would not release the database's locks.
            del cursor
            error.__traceback__ = None
            raise

    return execute


def on_new_cursor(original: Call) -> Call:
    """For a connection's shortcuts, which in C go round the cursor's methods."""
    name = original.__name__
    return lambda connection, /, *args: getattr(in_c.cursor(connection), name)(*args)


def fetches_one(original: Call) -> Call:
    def fetch(cursor: object, /) -> object:
        connection = in_c.connection_of(cursor)
        state = states.get(id_of(connection)) or state_of(connection)
        pace = state.cursors.get(id_of(cursor), UNKNOWN).one_row
        return state.call(connection, pace, original, (cursor,))

    return fetch


def fetches_many(original: Call) -> Call:
    def fetch(cursor: object, /, *args: object, **kwargs: object) -> object:
        connection = in_c.connection_of(cursor)
        state = states.get(id_of(connection)) or state_of(connection)
        pace = state.cursors.get(id_of(cursor), UNKNOWN).all_rows
        fn = _with_keywords(original, kwargs)
        return state.call(connection, pace, fn, (cursor, *args))

    return fetch


def _connection_behind(owner: object) -> object:
    """The connection of a connection, a cursor or a blob."""
    if isinstance(owner, in_c.Connection):
        return owner
    if isinstance(owner, in_c.Cursor):
        return in_c.connection_of(owner)
    return next(
        (part for part in gc.get_referents(owner) if isinstance(part, in_c.Connection)), None
    )


def compensates(original: Call) -> Call:
    def call(owner: object, /, *args: object, **kwargs: object) -> object:
        connection = _connection_behind(owner)
        fn = _with_keywords(original, kwargs)
        return state_of(connection).call(connection, None, fn, (owner, *args))

    return call


def ends_transaction(original: Call) -> Call:
    pace = Pace(1)

    def call(connection: object, /) -> object:
        return state_of(connection).call(connection, pace, original, (connection,))

    return call


def exits(original: Call) -> Call:
    """C rolls back if its commit fails, so it cannot be tried twice. The commit alone can."""
    commit, general = ends_transaction(in_c.commit), _may_commit(original)

    def call(connection: Any, /, *exc_info: object) -> object:
        if len(exc_info) != 3 or exc_info[0] is not None or not connection.in_transaction:
            return general(connection, *exc_info)
        try:
            with Shield():
                commit(connection)
        except in_c.Error as error:
            general(connection, type(error), error, None)
            raise
        return False

    return call


def _may_commit(original: Call) -> Call:
    compensated, quickly = compensates(original), takes_turn(original)

    def call(connection: Any, /, *args: object) -> object:
        return (compensated if connection.in_transaction else quickly)(connection, *args)

    return call


def executes_many(original: Call) -> Call:
    compensated = compensates(original)

    def between_turns(
        connection: object, state: ConnectionState, rows: Iterator[object]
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
                state.restore_settings(connection)
            yield row

    def call(cursor: object, /, *args: object) -> object:
        connection = in_c.connection_of(cursor)
        state = state_of(connection)
        state.cursors.pop(id_of(cursor), None)
        rows = args[1] if len(args) == 2 else None
        if isinstance(rows, Iterable) and type(rows) is not list and state.owner is None:
            args = args[0], between_turns(connection, state, iter(rows))
        try:
            return compensated(cursor, *args)
        except in_c.Error as error:  # See `executes`.
            del cursor
            error.__traceback__ = None
            raise

    return call


def backs_up(original: Call) -> Call:
    compensated = compensates(original)

    def call(source: object, /, *args: object, **kwargs: object) -> object:
        target = args[0] if args else kwargs.get("target")
        if not isinstance(target, in_c.Connection):
            return original(source, *args, **kwargs)
        fn = functools.partial(compensated, source, *args, **kwargs)
        return state_of(target).call(target, None, fn, ())

    return call


def takes_turn(original: Call) -> Call:
    """For a call that neither waits nor runs a statement."""

    def call(owner: object, /, *args: object, **kwargs: object) -> object:
        state = state_of(_connection_behind(owner))
        state.check_thread()
        with state.turn:
            return original(owner, *args, **kwargs)

    return call


def _lists_cursor(original: Call, connection_at: int) -> Call:
    """C lists a connection's cursors, and now and then replaces the list. It trusts to the GIL."""

    def call(*args: object, **kwargs: object) -> object:
        if len(args) <= connection_at or not isinstance(args[connection_at], in_c.Connection):
            return original(*args, **kwargs)  # This raises the stdlib's own error.
        with state_of(args[connection_at]).listing:
            return original(*args, **kwargs)

    return call if FREE_THREADED else original


def starts_cursor(original: Call) -> Call:
    return _lists_cursor(original, 1)


def makes_cursor(original: Call) -> Call:
    make = _lists_cursor(original, 0)

    def call(connection: object, /, *args: object, **kwargs: object) -> object:
        state_of(connection).check_thread()
        return make(connection, *args, **kwargs)

    return call


def observes(original: Call) -> Call:
    """For hooks that would see our own statements, or a statement tried twice."""

    def call(connection: object, /, *args: object, **kwargs: object) -> object:
        state = state_of(connection)
        state.restore_settings(connection)
        state.compensates = True
        return original(connection, *args, **kwargs)

    return takes_turn(call)


def commits_when_set(attribute: GetSetDescriptorType) -> property:
    return property(attribute.__get__, _may_commit(attribute.__set__), doc=attribute.__doc__)
