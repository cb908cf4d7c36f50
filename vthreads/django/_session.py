"""A session: what Django takes for one connection. It holds a real one only while it needs one."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from django.db.backends.postgresql.base import Cursor, DatabaseWrapper, ServerBindingCursor
from psycopg import Connection, Error, OperationalError
from psycopg.adapt import AdaptersMap
from psycopg.pq import TransactionStatus

from vthreads._core import Shield
from vthreads.django._lender import Lender, Loan
from vthreads.django._sequences import Sequences
from vthreads.django._statements import parse

_POOLS_OWN: dict[str, object] = {"autocommit": True, "isolation_level": None}


class Session:
    """`with session as connection:` holds a connection, and blocks may overlap.

    After the last block it goes back to the pool, unless it is in a transaction, reserved or kept.
    """

    def __init__(self, database: DatabaseWrapper, params: dict[str, Any]) -> None:
        self._loan: Loan | None = None
        self._database = database
        self.lender = Lender.of(database)
        self.cursor_class: type = params["cursor_factory"]
        # Each connection that the session borrows is given these two.
        self.adapters = AdaptersMap(params["context"])
        self.settings = dict(_POOLS_OWN)
        self.is_closed = False
        # A cursor class of the program's own could do anything with its connection.
        self._is_kept = self.cursor_class not in (Cursor, ServerBindingCursor)
        self._is_reserved = False
        self._has_changed_schema = False
        self._sequences = Sequences()
        self._blocks = 0
        self._lock = threading.RLock()  # Any thread may finalize one of the session's cursors.

    def open(self) -> None:
        """Fail, as connecting does, if the server cannot be reached."""
        if not self.lender.is_connected():
            with self:
                pass

    @property
    def held(self) -> Connection[Any] | None:
        loan = self._loan
        return None if loan is None else loan.connection

    def reserve(self) -> Connection[Any]:
        """Hold one connection until the session closes."""
        self._is_reserved = True
        if (connection := self.held) is not None:  # No lock is taken, so that `cancel` never waits.
            return connection
        with self as connection:
            return connection

    def keep(self) -> Connection[Any]:
        """As `reserve`, for a use that may leave state. No other session gets the connection."""
        self._is_kept = True
        return self.reserve()

    def configure(self, name: str, value: object) -> None:
        if self._loan is not None:
            with self as connection:
                setattr(connection, name, value)
        self.settings[name] = value

    def prepare(self, connection: Connection[Any], query: Any) -> Any:
        """Inside a block: note what `query` may do to the session. Return the query to run."""
        statement = parse(query, connection)
        self._has_changed_schema |= statement.changes_schema
        if not self._is_kept:
            catalog = self.lender.catalog
            if self._database.allow_thread_sharing or catalog.may_leave_state(statement):
                self._is_kept = True
            self._sequences.in_use |= catalog.sequences_used_by(statement)
        return self._sequences.restore(connection, statement) or query

    def __enter__(self) -> Connection[Any]:
        with self._lock:
            if self.is_closed:
                raise OperationalError("the connection is closed")
            self._blocks += 1
            try:
                return (self._loan or self._borrow()).connection
            except BaseException:
                self._blocks -= 1
                raise

    def __exit__(self, *exc_info: object) -> None:
        with Shield(), self._lock:
            self._blocks -= 1
            if (loan := self._loan) is None:
                return
            status = loan.connection.pgconn.transaction_status
            loan.in_transaction = status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)
            if status != TransactionStatus.IDLE:
                return
            if self._has_changed_schema:
                self._has_changed_schema = False
                self.lender.catalog.expire()
            if not (self._blocks or self._is_kept or self._is_reserved):
                self._give_back(loan)

    def close(self) -> None:
        with Shield(), self._lock:
            if self._is_reserved and self._loan is not None:
                with self:  # Leaving this gives the connection back, if it is clean.
                    self._is_reserved = False
            self.is_closed = True
            loan, self._loan = self._loan, None
            if loan is not None:
                self.lender.take_back(loan, is_clean=False)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._loan is not None and not is_finalizing():
            self.close()

    def _borrow(self) -> Loan:
        if self.lender.pool.closed or self.lender.is_inherited:
            self.lender = Lender.of(self._database)
        loan = self.lender.lend()
        try:
            self.lender.catalog.refresh(loan.connection)
            _apply(self.settings, loan.connection)
        except BaseException:
            with Shield():
                self.lender.take_back(loan, is_clean=False)
            raise
        self._pools_adapters, loan.connection._adapters = loan.connection._adapters, self.adapters
        self._loan = loan
        return loan

    def _give_back(self, loan: Loan) -> None:
        try:
            _apply(_POOLS_OWN, loan.connection)
            self._sequences.save(loan.connection)
        except (Error, TimeoutError):
            self._is_kept = True
            if not loan.connection.closed:
                _apply(self.settings, loan.connection)
        else:
            loan.connection._adapters, self._loan = self._pools_adapters, None
            self.lender.take_back(loan, is_clean=True)


def _apply(settings: dict[str, object], connection: Connection[Any]) -> None:
    for name, value in settings.items():
        if getattr(connection, name) != value:
            setattr(connection, name, value)
