"""What Django and the program see in place of psycopg's connection and cursor.

Each proxy handles the few attributes that need no particular connection. Any other attribute makes
the session keep its connection, and is then psycopg's own.
"""

import sys
from collections.abc import Callable
from typing import Any, Self

from psycopg import Connection, ConnectionInfo, InterfaceError
from psycopg.pq import TransactionStatus

from vthreads.django._session import Session

# These attributes of a cursor only read a result that has already arrived.
_OF_RESULT = {
    *("_query", "arraysize", "name", "pgresult", "rowcount", "rownumber", "statusmessage"),
    *("nextset", "scroll"),
}


class ConnectionProxy:
    __slots__ = ("__weakref__", "_vthreads_session")

    _vthreads_session: Session

    def __init__(self, session: Session) -> None:
        object.__setattr__(self, "_vthreads_session", session)

    def __getattr__(self, name: str) -> Any:
        session = self._vthreads_session
        if name in session.settings:
            return session.settings[name]
        if name == "adapters":
            return session.adapters
        if name == "closed":
            return session.is_closed or getattr(session.held, "closed", False)
        if name == "info":
            return _InfoProxy(session)
        # Monitoring agents probe for psycopg2's attributes at each query.
        if name.startswith(("get_", "__")) and not (session.held or hasattr(Connection, name)):
            raise AttributeError(f"'Connection' object has no attribute {name!r}")
        return getattr(session.keep(), name)

    def __setattr__(self, name: str, value: object) -> None:
        session = self._vthreads_session
        if name in session.settings:
            session.configure(name, value)
        else:
            setattr(session.keep(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._vthreads_session.keep(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Connection

    def __enter__(self) -> object:
        return self._vthreads_session.keep().__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        self._vthreads_session.keep().__exit__(*exc_info)

    def cursor(self, *args: Any, **kwargs: Any) -> object:
        session = self._vthreads_session
        if args or kwargs or session.is_closed:
            return session.keep().cursor(*args, **kwargs)
        return CursorProxy(session, self)

    def execute(self, *args: Any, **kwargs: Any) -> object:
        self._vthreads_session.keep()
        return CursorProxy(self._vthreads_session, self).execute(*args, **kwargs)

    def commit(self) -> None:
        self._end_transaction("commit")

    def rollback(self) -> None:
        self._end_transaction("rollback")

    def _end_transaction(self, method: str) -> None:
        session = self._vthreads_session
        if session.held is not None or session.is_closed:
            with session as connection:
                getattr(connection, method)()


class _InfoProxy:
    def __init__(self, session: Session) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        session = self._session
        if name in session.lender.common_info:
            return session.lender.common_info[name]
        return getattr((session.keep() if name == "pgconn" else session.reserve()).info, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return ConnectionInfo


class CursorProxy:
    """It holds the session's connection while it has rows to read, or is open at the server.

    The rows have all arrived, but psycopg consults the connection as it converts them.
    """

    _session: Session
    _cursor: Any  # This is psycopg's. It is made when it is first needed.
    _is_server_side: bool
    _is_holding: bool
    _description: object  # This is read before the connection goes to another thread.
    closed: bool

    def __init__(self, session: Session, connection: object, server_side: Any = None) -> None:
        vars(self).update(
            _session=session,
            _cursor=server_side,
            _is_server_side=server_side is not None,
            _is_holding=False,
            _description=None,
            closed=False,
            connection=connection,
        )
        if server_side is not None:
            self._hold()

    def __getattr__(self, name: str) -> Any:
        if name in _OF_RESULT or self.closed or not hasattr(self.__class__, name):
            return getattr(self._any_cursor(), name)
        return getattr(self._cursor_on(self._session.keep()), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            vars(self)[name] = value
        elif name in _OF_RESULT:
            setattr(self._any_cursor(), name, value)
        else:
            setattr(self._cursor_on(self._session.keep()), name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._session.cursor_class if self._cursor is None else type(self._cursor)

    @property
    def description(self) -> object:
        is_current = self._cursor is not None and self._cursor.connection is self._session.held
        return self._cursor.description if is_current or self._is_holding else self._description

    def execute(self, query: object, *args: object, **kwargs: object) -> Self:
        self._run("execute", query, args, kwargs)
        return self

    def executemany(self, query: object, *args: object, **kwargs: object) -> None:
        self._run("executemany", query, args, kwargs)

    def fetchone(self) -> object:
        return self._read("fetchone")

    def fetchmany(self, size: int = 0) -> object:
        return self._read("fetchmany", size)

    def fetchall(self) -> object:
        return self._read("fetchall")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        if self._is_server_side:  # Its own iterator fetches many rows at a time.
            return next(vars(self).setdefault("_rows", iter(self._cursor)))
        if (row := self.fetchone()) is None:
            raise StopIteration
        return row

    def close(self) -> None:
        self.closed, self._description = True, None
        is_declared = self._is_server_side and self._is_holding
        try:
            if self._cursor is not None:
                self._cursor.close()
                # In a failed transaction psycopg leaves the cursor open at the server.
                is_declared = is_declared and self._cursor.withhold and self._has_failed()
        finally:
            self._let_go(leaves_state=is_declared)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._let_go(leaves_state=self._is_server_side)

    def _has_failed(self) -> bool:
        return bool(self._cursor.connection.pgconn.transaction_status == TransactionStatus.INERROR)

    def _any_cursor(self) -> Any:
        if self._cursor is None:
            with self._session as connection:
                self._cursor = connection.cursor()
            if self.closed:
                self._cursor.close()
        return self._cursor

    def _cursor_on(self, connection: Connection[Any]) -> Any:
        cursor = self._any_cursor()
        if cursor.connection is not connection and not self._is_server_side:
            # Moving the cursor keeps its result and its settings.
            cursor._conn, cursor._pgconn, cursor._last_query = connection, connection.pgconn, None
        return cursor

    def _run(self, method: str, query: object, args: Any, kwargs: dict[str, object]) -> None:
        if self.closed:
            raise InterfaceError("the cursor is closed")
        if kwargs.keys() - {"params", "params_seq"}:
            self._session.keep()
        connection = self._hold()
        try:
            query = self._session.prepare(connection, query)
            getattr(self._cursor_on(connection), method)(query, *args, **kwargs)
        finally:
            self._let_go_if_read()

    def _read(self, method: str, *args: object) -> object:
        rows = getattr(self._any_cursor(), method)(*args)
        if self._is_holding:
            self._let_go_if_read()
        return rows

    def _hold(self) -> Any:
        connection = self._session.__enter__()
        if self._is_holding:
            self._session.__exit__()
        self._is_holding = True
        return connection

    def _let_go_if_read(self) -> None:
        if (cursor := self._cursor) is not None:
            has_rows = cursor.rownumber is not None and cursor.rownumber < cursor.rowcount
            if has_rows or self._is_server_side:
                return
            self._description = cursor.description
        self._let_go()

    def _let_go(self, leaves_state: bool = False) -> None:
        if self._is_holding:
            self._is_holding = False
            if leaves_state and not self._session.is_closed:
                self._session.keep()
            self._session.__exit__()
