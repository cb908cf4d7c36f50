"""The queue in front of one of Django's pools. It is first come, first served, with one exception.

A parent may hold a connection outside a transaction, for its session state or an open cursor, while
it waits for children that need one. If the pool stands still because of that, it grows by one
connection, which only such children may use. A child that does the same adds one for its own
children. So the deepest thread can always go on, and the excess is at most the depth of nesting.
"""

import contextlib
import logging
import os
import select
import socket
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

from django.db.backends.postgresql.base import DatabaseWrapper
from psycopg import Connection, Error
from psycopg_pool import ConnectionPool, PoolTimeout, TooManyRequests

from vthreads._core import Shield, current_task
from vthreads._diagnostics.waits import wait_of
from vthreads._os import unpatched
from vthreads._os.unpatched import monotonic
from vthreads.django._statements import Catalog

# Giving up soon keeps the pool's back-off from outlasting an outage. The next borrower tries again.
DEFAULT_POOL = {"min_size": 0, "max_size": 20, "reconnect_timeout": 1}
_STALL = 0.25  # The pool stands still if no connection comes back for so many seconds.
_LONGEST_CLOSE = 5.0  # The server gets so long to end a session, and so release its locks.
_GENERATIONS = 32  # A timer that starts the next timer would otherwise have an endless lineage.
_LENDER, _DISCARDED = "_vthreads_lender", "_vthreads_discarded"
# These fields of `Connection.info` are the same for all connections of a pool.
_COMMON_INFO = ("dbname", "host", "port", "server_version", "user", "vendor")

# The idents of a thread's ancestors that may use the database, followed by its own if it may.
lineage: ContextVar[tuple[int, ...]] = ContextVar("vthreads.django.lineage", default=())


def join_lineage(**signal_arguments: object) -> None:
    """Make the current thread known as the parent of the work that it starts from now on."""
    ident, ancestors = threading.get_ident(), lineage.get()
    if ident not in ancestors:
        lineage.set((*ancestors[-_GENERATIONS:], ident))


class Loan:
    """One thread's place in the queue, and then its use of one connection."""

    connection: Connection[Any]

    def __init__(self) -> None:
        join_lineage()
        self.task, self.ident, self.lineage = current_task(), threading.get_ident(), lineage.get()
        self.in_transaction = False  # Its own thread writes this, and any may read it.


class Lender:
    def __init__(self, pool: ConnectionPool[Any], role: str | None, is_default: bool) -> None:
        self.pool = pool
        self.catalog = Catalog()
        self.common_info: dict[str, object] = {}
        self._role, self._is_default, self._pid = role, is_default, os.getpid()
        self._lock = threading.RLock()  # It guards the fields below. A finalizer may re-enter it.
        self._loans: set[Loan] = set()
        self._queue: OrderedDict[Loan, threading.Event] = OrderedDict()
        self._extra = 0  # The pool has been made larger by so many connections.
        self._returns = 0

    @classmethod
    def of(cls, database: DatabaseWrapper) -> Self:
        pool, options = database.pool, database.settings_dict["OPTIONS"]
        if _LENDER not in vars(pool):
            new = cls(pool, options.get("assume_role"), options["pool"] == DEFAULT_POOL)
            if vars(pool).setdefault(_LENDER, new) is new:
                own_stats = pool.get_stats
                pool.get_stats = lambda: {**own_stats(), "requests_waiting": len(new._queue)}
        pool.open()
        lender: Self = vars(pool)[_LENDER]
        return lender

    def accepts(self, database: DatabaseWrapper, params: dict[str, Any]) -> bool:
        """Whether the pool connects as `params` say. A new password is passed on to it."""
        own: Any = self.pool.kwargs
        ignored = {"autocommit": True, "password": None}
        role = database.settings_dict["OPTIONS"].get("assume_role")
        if role != self._role or {**own, **ignored} != {**params, **ignored}:
            return False
        if own.get("password") != params.get("password"):
            self.pool.kwargs = {**params, "autocommit": True}
        return True

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def is_connected(self) -> bool:
        """Whether a thread has a working connection just now."""
        loans = self._loans.copy()
        return any(hasattr(each, "connection") and not each.connection.closed for each in loans)

    def lend(self) -> Loan:
        loan, deadline = Loan(), monotonic() + self.pool.timeout
        try:
            self._wait_for_turn(loan, deadline)
            # An idle connection has input only if the server has hung up.
            while _has_input(connection := self._get(deadline)) and monotonic() < deadline:
                self._discard(connection)
            if not self.common_info:
                self.common_info = {name: getattr(connection.info, name) for name in _COMMON_INFO}
            loan.connection = connection
        except BaseException:
            with Shield():
                self._end(loan)
            raise
        return loan

    def take_back(self, loan: Loan, is_clean: bool) -> None:
        """Call it inside a `Shield`."""
        if self.is_inherited:
            return
        try:
            (self.pool.putconn if is_clean else self._discard)(loan.connection)
        finally:
            self._end(loan)

    def _get(self, deadline: float) -> Connection[Any]:
        """A pool retries in silence, but a program that never asked for one expects the error."""
        while self._is_default and monotonic() + _STALL < deadline:
            with contextlib.suppress(PoolTimeout):
                return self.pool.getconn(_STALL)  # type: ignore[no-any-return]
            if self.pool.get_stats().get("connections_errors") and not self.is_connected():
                Connection.connect(**self.pool.kwargs).close()  # type: ignore[arg-type]
        return self.pool.getconn(max(deadline - monotonic(), _STALL))  # type: ignore[no-any-return]

    def _discard(self, connection: Connection[Any]) -> None:
        try:
            _close_and_wait(connection)
        finally:
            setattr(connection, _DISCARDED, True)
            self.pool.putconn(connection)

    def _wait_for_turn(self, loan: Loan, deadline: float) -> None:
        with self._lock:
            if not self._queue and len(self._loans) < self.pool.max_size - self._extra:
                self._loans.add(loan)
                return
            if 0 < self.pool.max_waiting <= len(self._queue):
                raise TooManyRequests(f"{len(self._queue)} threads already wait for a connection")
            turn = self._queue[loan] = threading.Event()
            self._admit()
        while True:
            returns = self._returns
            if turn.wait(min(_STALL, deadline - monotonic())):
                return
            with self._lock:
                if returns == self._returns and self._depths()(loan) > self._extra:
                    self._set_extra(self._extra + 1)
                    self._admit()
                if loan in self._queue and monotonic() >= deadline:
                    raise PoolTimeout(self._why_exhausted(loan))

    def _end(self, loan: Loan) -> None:
        with self._lock:
            self._returns += loan in self._loans
            self._queue.pop(loan, None)
            self._loans.discard(loan)
            self._admit()
            if len(self._loans) < self.pool.max_size - self._extra:
                self._set_extra(0)

    # The lock is held for the rest.

    def _admit(self) -> None:
        size = self.pool.max_size - self._extra
        while self._queue and len(self._loans) < size:
            self._grant(next(iter(self._queue)))
        if size <= len(self._loans) < self.pool.max_size:
            depth_of = self._depths()
            for loan in list(self._queue):
                if len(self._loans) < size + min(depth_of(loan), self._extra):
                    self._grant(loan)

    def _grant(self, loan: Loan) -> None:
        if (turn := self._queue.pop(loan, None)) is not None:
            self._loans.add(loan)
            turn.set()

    def _set_extra(self, extra: int) -> None:
        if extra != self._extra:
            self.pool.resize(self.pool.min_size, self.pool.max_size + extra - self._extra)
            self._extra = extra

    def _depths(self, in_transaction: bool = False) -> Callable[[Loan], int]:
        """For a waiting loan: how many connections are held by threads that may be waiting for it.

        Those are its ancestors, and any thread that is seen to wait for it or for one of them.
        """
        holders: defaultdict[int | None, set[Loan]] = defaultdict(set)
        for holder in self._loans.copy():
            if holder.in_transaction == in_transaction:
                holders[holder.ident].add(holder)
                if (wait := wait_of(holder.task)) is not None:
                    holders[wait.holder].add(holder)

        def depth_of(loan: Loan) -> int:
            found = {holder for ident in loan.lineage for holder in holders.get(ident, ())}
            return sum(holder.ident != loan.ident for holder in found)

        return depth_of

    def _why_exhausted(self, loan: Loan) -> str:
        transactions = sum(each.in_transaction for each in self._loans)
        reason = (
            f"couldn't get a connection after {self.pool.timeout:.2f} sec: all {len(self._loans)}"
            f" are in use, {transactions} of them for a transaction."
        )
        if self._depths(in_transaction=True)(loan):
            return (
                f"{reason} This thread's parent holds a transaction, and deadlocks if it waits for"
                " this thread. End the transaction before waiting for threads that query."
            )
        return (
            f"{reason} The others run a statement, or are kept for a cursor or session state. Hold"
            ' them for less time, or raise OPTIONS["pool"]["max_size"].'
        )


def _has_input(connection: Connection[Any]) -> bool:
    poller = unpatched.select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    return bool(unpatched.poll(poller, 0))


def _close_and_wait(connection: Connection[Any]) -> None:
    """The server closes its end of the socket only once the session's locks are released."""
    try:
        with (
            contextlib.suppress(Error, OSError),
            socket.socket(fileno=os.dup(connection.fileno())) as end,
        ):
            connection.pgconn.finish()
            end.settimeout(_LONGEST_CLOSE)
            while end.recv(1 << 16):
                pass
    finally:
        connection.pgconn.finish()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The pool warns of each connection that comes back closed."""
    return not any(hasattr(argument, _DISCARDED) for argument in record.args or ())


logging.getLogger("psycopg.pool").addFilter(_is_worth_logging)
