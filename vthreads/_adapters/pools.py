"""Connection pools that an interrupt would leave with too few connections, or too many.

Some pools clean up after their own timeouts, and not after any other exception. So where a wait
for a connection is interrupted, the interrupt is postponed and the pool is told of a timeout. Once
the pool has put itself right, the interrupt is raised in place of the pool's error.

The adapters name private methods. One that a version lacks is skipped, and arguments are passed on
untouched. Until an interrupt comes they do nothing but call the original.
"""

import contextlib
import functools
import sys
from types import FunctionType, ModuleType
from typing import Any

from vthreads._adapters.simple import shielded
from vthreads._core import Shield, postpone
from vthreads._cpython.patching import wrap
from vthreads._errors import Interrupted
from vthreads._io.calls import Call, Policy
from vthreads._sync.waits import raise_if_interrupted

_ABANDONED = "_vthreads_abandoned"  # This attribute marks a request that has left httpcore's queue.


def _wrap_method(module: ModuleType, path: str, policy: Policy) -> None:
    """The method keeps its signature, which instrumentation may bind arguments to."""
    class_name, name = path.split(".")
    owner = getattr(module, class_name, None)
    if isinstance(getattr(owner, name, None), FunctionType):
        wrap(owner, name, lambda original: functools.wraps(original)(policy(original)))


def _raising_interrupt_for(timeout_error: type[Exception]) -> Policy:
    def policy(original: Call) -> Call:
        def call(*args: object, **kwargs: object) -> object:
            try:
                return original(*args, **kwargs)
            except timeout_error:
                raise_if_interrupted()
                raise

        return call

    return policy


def adapt_urllib3(module: ModuleType) -> None:
    """`urlopen` gives a slot back after any error but `EmptyPoolError`, even if it got none."""
    empty = getattr(module, "EmptyPoolError", None)
    if empty is None:
        return

    def takes_slot(original: Call) -> Call:
        def call(pool: object, /, *args: object, **kwargs: object) -> object:
            try:
                return original(pool, *args, **kwargs)
            except Interrupted as interrupt:
                if sys._getframe(1).f_code.co_name != "urlopen":
                    raise
                postpone(interrupt)
            raise empty(pool, "The wait for a connection was interrupted.")

        return call

    _wrap_method(module, "HTTPConnectionPool._get_conn", takes_slot)
    _wrap_method(module, "HTTPConnectionPool._put_conn", shielded)
    _wrap_method(module, "HTTPConnectionPool.urlopen", _raising_interrupt_for(empty))


def adapt_psycopg_pool(module: ModuleType) -> None:
    """The pool hands a connection to any client in its queue that has not timed out."""
    timed_out = getattr(module, "PoolTimeout", None)
    if timed_out is None:
        return

    def waits_in_queue(original: Call) -> Call:
        def call(client: object, /, *args: object, **kwargs: object) -> object:
            try:
                return original(client, *args, **kwargs)
            except Interrupted as interrupt:
                postpone(interrupt)
            with Shield():  # This gives the connection, if one has come meanwhile.
                return original(client, timeout=0)

        return call

    def checks(original: Call) -> Call:
        def call(*args: object, **kwargs: object) -> object:
            try:
                return original(*args, **kwargs)
            except Interrupted as interrupt:
                postpone(interrupt)
            raise timed_out("the check of a connection was interrupted")

        return call

    def resets(original: Call) -> Call:
        def call(pool: object, connection: Any, /, *args: object, **kwargs: object) -> object:
            try:
                return original(pool, connection, *args, **kwargs)
            except Interrupted as interrupt:
                connection.pgconn.finish()  # The pool replaces a connection that is closed.
                postpone(interrupt)
                return None

        return call

    _wrap_method(module, "WaitingClient.wait", waits_in_queue)
    _wrap_method(module, "ConnectionPool._check_connection", checks)
    _wrap_method(module, "ConnectionPool._reset_connection", resets)
    _wrap_method(module, "ConnectionPool._add_to_pool", shielded)
    _wrap_method(module, "ConnectionPool.getconn", _raising_interrupt_for(timed_out))


def adapt_sqlalchemy(module: ModuleType) -> None:
    """Before 2.1, an interrupted rollback on return keeps its slot until the next collection."""

    def checks_in(original: Call) -> Call:
        def call(proxy: Any, /, *args: object, **kwargs: object) -> object:
            try:
                return original(proxy, *args, **kwargs)
            except Interrupted:
                record: Any = getattr(proxy, "_connection_record", None)
                is_invalidated = getattr(record, "dbapi_connection", True) is None
                if is_invalidated and getattr(record, "fairy_ref", None) is not None:
                    proxy.dbapi_connection = proxy._connection_record = None
                    with Shield():
                        record.checkin()
                raise

        return call

    _wrap_method(module, "_ConnectionFairy._checkin", checks_in)


def adapt_sqlalchemys_queue(module: ModuleType) -> None:
    """An interrupted connect frees its slot, but wakes none of the threads that wait for one.

    They would wait out the pool's timeout. So the slot goes into their queue, as a record that is
    not connected yet.
    """

    def gets(original: Call) -> Call:
        def call(pool: Any, /, *args: object, **kwargs: object) -> object:
            try:
                return original(pool, *args, **kwargs)
            except Interrupted:
                with Shield(), contextlib.suppress(AttributeError, TypeError):
                    record = module._ConnectionRecord(pool, connect=False)
                    if pool._max_overflow >= 0 and pool._pool.empty() and pool._inc_overflow():
                        pool._do_return_conn(record)
                raise

        return call

    _wrap_method(module, "QueuePool._do_get", gets)


def adapt_httpcore(module: ModuleType) -> None:
    """A new connection keeps its slot for good if the request that was to open it has left.

    The pool cleans up after any exception, but it may assign a connection just before that.
    """

    def waits_in_queue(original: Call) -> Call:
        def call(request: object, /, *args: object, **kwargs: object) -> object:
            try:
                return original(request, *args, **kwargs)
            except Interrupted:
                setattr(request, _ABANDONED, True)
                _drop_if_unopened(request)
                raise

        return call

    def assigns(original: Call) -> Call:
        def call(request: object, /, *args: object, **kwargs: object) -> object:
            with Shield():  # The request is another thread's, which must be woken.
                result = original(request, *args, **kwargs)
            if hasattr(request, _ABANDONED):
                _drop_if_unopened(request)
            return result

        return call

    if hasattr(getattr(module, "PoolRequest", None), "__weakref__"):  # It has no `__slots__`.
        _wrap_method(module, "PoolRequest.wait_for_connection", waits_in_queue)
        _wrap_method(module, "PoolRequest.assign_to_connection", assigns)
    _wrap_method(module, "PoolByteStream.close", shielded)


def _drop_if_unopened(request: object) -> None:
    """Mark the request's connection as failed, unless it is open or others may share it."""
    connection: Any = getattr(request, "connection", None)
    while connection is not None and not hasattr(connection, "_connect_failed"):
        connection = getattr(connection, "_connection", None)  # A proxy's wraps a plain one.
    if getattr(connection, "_connection", True) is None and not connection.is_available():
        connection._connect_failed = True


ADAPTERS = {
    "httpcore._sync.connection_pool": adapt_httpcore,
    "psycopg_pool.pool": adapt_psycopg_pool,
    "sqlalchemy.pool.base": adapt_sqlalchemy,
    "sqlalchemy.pool.impl": adapt_sqlalchemys_queue,
    "urllib3.connectionpool": adapt_urllib3,
}
