"""The changes to Django's PostgreSQL backend, which then works on sessions."""

import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from django.core.signals import request_started
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.postgresql.base import DatabaseWrapper
from django.db.backends.postgresql.operations import DatabaseOperations
from psycopg import Connection, sql

from vthreads._concurrent.executor import VirtualThreadExecutor
from vthreads._cpython.interpreter import keep_forever
from vthreads._cpython.patching import rebind
from vthreads._threads.propagation import propagate
from vthreads.django import _lender
from vthreads.django._lender import DEFAULT_POOL, Lender
from vthreads.django._proxies import ConnectionProxy, CursorProxy
from vthreads.django._session import Session

Method = Callable[..., Any]
_pools = DatabaseWrapper._connection_pools


def add_default_pool(backend: type[DatabaseWrapper], settings: dict[str, Any]) -> None:
    # A backend of the program's that opens connections its own way may not expect a pool.
    is_plain = backend.get_new_connection.__module__.startswith("django.")
    if is_plain and "pool" not in settings["OPTIONS"]:
        settings["OPTIONS"] = {**settings["OPTIONS"], "pool": {**DEFAULT_POOL}}
        settings["CONN_MAX_AGE"] = 0  # Django's pool requires this.


def install() -> None:
    _override(BaseDatabaseWrapper, "ensure_connection", _ensure_connection)
    _override(DatabaseWrapper, "get_new_connection", _get_new_connection)
    _override(DatabaseWrapper, "create_cursor", _create_cursor)
    _override(DatabaseWrapper, "is_usable", _is_usable)
    _override(DatabaseWrapper, "_close", _close)
    _override(DatabaseWrapper, "_configure_role", _configure_role)
    _override(DatabaseWrapper, "_nodb_cursor", _nodb_cursor)
    _override(DatabaseOperations, "compose_sql", _compose_sql)
    propagate(_lender.lineage)
    request_started.connect(_lender.join_lineage)
    for executor in (ThreadPoolExecutor, VirtualThreadExecutor):
        _override(executor, "submit", _submit)
    os.register_at_fork(after_in_child=_forget_pools)
    atexit.register(_close_pools)


def _override(owner: type, name: str, replacement: Method) -> None:
    """`replacement` gets the original method as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs)

    rebind(owner, name, method)


def _session_of(database: DatabaseWrapper) -> Session | None:
    connection = database.connection
    return connection._vthreads_session if type(connection) is ConnectionProxy else None


def _ensure_connection(original: Method, database: BaseDatabaseWrapper) -> None:
    """Tell Django's own connecting from a call of `connect`, whose caller wants a connection."""
    database._vthreads_is_implicit = True
    try:
        original(database)
    finally:
        database._vthreads_is_implicit = False


def _get_new_connection(original: Method, database: DatabaseWrapper, conn_params: Any) -> object:
    if database.pool is None or database.vendor != "postgresql":
        return original(database, conn_params)
    if Lender.of(database).accepts(database, conn_params):
        session = Session(database, conn_params)
        begin = session.open if vars(database).get("_vthreads_is_implicit") else session.reserve
        pool = SimpleNamespace(open=begin, getconn=lambda: ConnectionProxy(session))
    else:  # The pool is for other settings, as when a program has switched to another database.
        pool = None
    # Django's method also sets the isolation level, so it is used with that pool for the real one.
    stand_in = SimpleNamespace(
        pool=pool, settings_dict=database.settings_dict, Database=database.Database
    )
    connection = original(stand_in, conn_params)
    database.isolation_level = stand_in.isolation_level
    if pool is None:
        connection.autocommit = True
        database._configure_connection(connection)
    return connection


def _close(original: Method, database: DatabaseWrapper) -> None:
    session = _session_of(database)
    if session is not None:
        database.connection = None
        session.close()
    elif getattr(database.connection, "_pool", None) is not None:
        original(database)
    else:  # Django would assume that it is the pool's, if there is one.
        BaseDatabaseWrapper._close(database)


def _is_usable(original: Method, database: DatabaseWrapper) -> object:
    session = _session_of(database)
    return original(database) if session is None or session.held is not None else True


@contextlib.contextmanager
def _unwrapped(database: DatabaseWrapper, session: Session) -> Iterator[None]:
    """A block for code of Django's own that needs psycopg's connection, and leaves no state."""
    proxy = database.connection
    with session as connection:
        if not database.allow_thread_sharing:
            database.connection = connection
        try:
            yield
        finally:
            database.connection = proxy


def _create_cursor(original: Method, database: DatabaseWrapper, name: str | None = None) -> object:
    session = _session_of(database)
    if session is None or not name:
        return original(database, name)
    proxy = database.connection
    with _unwrapped(database, session):
        return CursorProxy(session, proxy, original(database, name))


def _compose_sql(
    original: Method, operations: DatabaseOperations, *args: Any, **kwargs: Any
) -> Any:
    database = operations.connection
    database.ensure_connection()
    session = _session_of(database)
    with contextlib.nullcontext() if session is None else _unwrapped(database, session):
        return original(operations, *args, **kwargs)


def _configure_role(_: Method, database: DatabaseWrapper, connection: Connection[Any]) -> bool:
    """A thread of the pool calls this. Django's version would wait for a connection of the pool."""
    role = database.settings_dict["OPTIONS"].get("assume_role")
    if role:
        connection.execute(sql.SQL("SET ROLE {}").format(role))
    return bool(role)


def _nodb_cursor(original: Method, database: DatabaseWrapper) -> object:
    """This creates, copies and drops test databases, which no pool may be connected to."""
    _close_pools()
    return original(database)


def _submit(original: Method, /, *args: object, **kwargs: object) -> object:
    _lender.join_lineage()
    return original(*args, **kwargs)


def _close_pools() -> None:
    while _pools:
        _pools.popitem()[1].close()


def _forget_pools() -> None:
    """Their connections are the parent's, and their threads are gone."""
    while _pools:
        keep_forever(_pools.popitem()[1])
