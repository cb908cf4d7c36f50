"""sqlite3: statements known to be quick run in place, and all else is compensated.

A statement is compensated until it has been seen to be quick. In place, two things keep it from
holding the carrier after all. The busy timeout is 0, and a statement that finds the database
locked is tried again on a compensating carrier. A progress handler lets other threads run if the
statement takes long. A statement that is seen to call the user's code is compensated for good.

A connection's calls run on various OS threads, so C's `check_same_thread` is off and the check is
made here. Threads take turns on a connection, since C would wait for its mutex on the carrier, or
let in a second thread of the same carrier.
"""

import contextlib
import functools
import gc
import re
import sys
import weakref
from types import SimpleNamespace

from vthreads._core import (
    atomic,
    blocking_unbounded,
    current_host,
    current_task,
    yield_if_overrun,
)
from vthreads._cpython.objects import id_of
from vthreads._gates import gating
from vthreads._io.calls import Call
from vthreads._io.files.pace import SLOW, Pace
from vthreads._os.unpatched import monotonic
from vthreads._sync.lock import RLock

_BUSY = 5  # This is `SQLITE_BUSY`, the low byte of an error code.
_STEPS_PER_LOOK = 100_000  # SQLite's virtual machine takes a few milliseconds for these.
MOST_REMEMBERED = 4096
_FOR_GOOD = sys.maxsize  # A pace that owes so many calls never runs one in place again.
_LITERAL = r"'[^']*'|\b\d+\b"
_READS = {"select", "values"}
_REPEATABLE = {"insert", "update", "delete", "replace", "with", "begin", "commit", "end"}
_REPEATABLE |= {"rollback", "savepoint", "release", *_READS}
_StatementCache = type(functools.cache(id))

in_c = SimpleNamespace()  # It holds the module's classes, and their unpatched methods.


class _Statement:
    """What is known of the statements that differ only in their literals."""

    __slots__ = ("all_rows", "attaches", "is_clean_up", "one_row", "run")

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
        self.is_clean_up = words[0] in ("rollback", "release")  # No interrupt may prevent it.


_callback_names: set[str] = set()
statements: dict[str, _Statement] = {}  # The key is the text, with or without its literals.
UNKNOWN = _Statement("")


def learn(sql: str) -> _Statement:
    if len(statements) >= MOST_REMEMBERED:
        statements.clear()
    if len(sql) > MOST_REMEMBERED:
        return UNKNOWN
    shape = re.sub(_LITERAL, "?", sql)
    statement = statements[sql] = statements[shape] = statements.get(shape) or _Statement(shape)
    return statement


def note_callback(name: str) -> None:
    if name.lower() not in _callback_names:
        _callback_names.add(name.lower())
        statements.clear()


def _pragma(connection: object, text: str) -> list[tuple[int]]:
    cursor = in_c.Cursor.__new__(in_c.Cursor)
    in_c.init_cursor(cursor, connection)
    return list(in_c.fetchall(in_c.execute(cursor, f"PRAGMA {text}")))


class ConnectionState:
    """Our state for one connection. `turn` guards it."""

    __slots__ = (
        "anchor",
        "called_back",
        "cursors",
        "has_callbacks",
        "in_place",
        "is_calling_in_place",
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
        self.timeout: int | None = None  # This is the user's busy timeout, while C's is 0.
        self.anchor: object = None
        self.has_callbacks = self.is_calling_in_place = False
        self.called_back = False  # The call in progress has run a function of the user's.

    def check_thread(self) -> None:
        ident = current_task().ident
        if self.owner not in (None, ident):
            raise in_c.ProgrammingError(
                "SQLite objects created in a thread can only be used in that same thread. The"
                f" object was created in thread id {self.owner} and this is thread id {ident}."
            )

    # Only a PRAGMA reaches the busy timeout. It fails after `interrupt()` for as long as a cursor
    # is open, or under a low limit on the length of SQL, and that must not fail the user's call.

    def set_up_in_place(self, connection: object) -> bool:
        with contextlib.suppress(in_c.Error):
            if self.timeout is None:
                [(self.timeout,)] = _pragma(connection, "busy_timeout")
            _pragma(connection, "busy_timeout = 0")
            in_c.set_progress_handler(connection, yield_if_overrun, _STEPS_PER_LOOK)
            self.in_place = True
        return self.in_place

    def restore_settings(self, connection: object) -> None:
        with contextlib.suppress(in_c.Error):
            if self.in_place:
                self.in_place = False
                in_c.set_progress_handler(connection, None, 0)
            if self.timeout is not None:
                _pragma(connection, f"busy_timeout = {self.timeout}")
                self.timeout = None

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
        # A callback's own queries must stay on the OS thread that holds SQLite's mutex.
        on_carrier = on_carrier and not self.is_calling_in_place
        quick = on_carrier and pace is not None and not pace.owed and not self.compensates
        if quick and pace is not None and (self.in_place or self.set_up_in_place(connection)):
            self.called_back = False
            began = monotonic()
            try:
                self.is_calling_in_place = True
                return fn(*args)
            except in_c.OperationalError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != _BUSY or not self.timeout:
                    raise
            finally:
                self.is_calling_in_place = False
                if monotonic() - began > SLOW:
                    pace.ended_late(began)
                if self.called_back:
                    pace.owed = _FOR_GOOD
        if self.timeout is not None:
            self.restore_settings(connection)
        if self.has_callbacks and not self.is_calling_in_place:
            # A callback may come back to the connection from inside a gated library, as a shadow.
            fn = gating.on_shadow(fn)
        if not on_carrier:
            return fn(*args)
        if pace is None:
            return blocking_unbounded(fn, *args)
        self.called_back = False
        result = blocking_unbounded(pace.timed, fn, *args)
        if self.called_back:
            pace.owed = _FOR_GOOD
        pace.pay()  # This comes last, so that no thread runs it in place before it has been timed.
        return result


states: dict[int, ConnectionState] = {}  # The key is the connection's id.


def register(connection: object, state: ConnectionState) -> ConnectionState:
    # A connection takes no weak reference, but its cache of statements does, and dies with it.
    key = id_of(connection)

    @atomic
    def forget(anchor: object) -> None:
        if getattr(states.get(key), "anchor", None) is anchor:
            del states[key]

    for part in gc.get_referents(connection):
        if type(part) is _StatementCache and part.__wrapped__ is connection:
            state.anchor = weakref.ref(part, forget)
            return states.setdefault(key, state)
    return state  # The connection is not open, so its calls only raise.


def state_of(connection: object) -> ConnectionState:
    """A connection from before patching may have unknown callbacks, so it always compensates."""
    return states.get(id_of(connection)) or register(connection, ConnectionState(None, True))
