"""psycopg 3: an interrupt cancels the statement, and leaves the connection usable or closed."""

import sys
from collections.abc import Callable, Generator, Sequence
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from vthreads._adapters import statements
from vthreads._errors import Interrupted
from vthreads._sync.waits import raise_if_interrupted

P = ParamSpec("P")
T = TypeVar("T")
_ACTIVE = 1  # A connection has this transaction status while a statement runs.
_COPYING = (3, 4, 8)  # A result has one of these statuses while COPY goes on.


class _Result(Protocol):
    status: int


class _RawConnection(Protocol):
    transaction_status: int
    pipeline_status: int

    def finish(self) -> None: ...


class _Connection(Protocol):
    pgconn: _RawConnection

    def cancel(self) -> None: ...


Steps = Generator[object, object, object]


def cancels(
    original: Callable[Concatenate[_Connection, Steps, P], T],
) -> Callable[Concatenate[_Connection, Steps, P], T]:
    """For `Connection.wait`, through which every exchange with the server goes."""

    def wait(connection: _Connection, steps: Steps, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return original(connection, steps, *args, **kwargs)
        except Interrupted:
            if connection.pgconn.transaction_status == _ACTIVE:
                _cancel(connection, steps, original)
            raise

    return wait


def _cancel(connection: _Connection, steps: Steps, wait: Callable[..., object]) -> None:
    """`steps` is not resumed, since after a BEGIN it would go on to send its statement."""
    raw = connection.pgconn
    results: list[_Result] = []

    def read_answer() -> None:
        answer = wait(connection, sys.modules["psycopg.generators"].execute(raw))
        results.extend(answer if isinstance(answer, Sequence) else ())

    send_request = getattr(connection, "cancel_safe", connection.cancel)
    usable = False
    try:
        if statements.cancel(send_request, read_answer) and not raw.pipeline_status:
            # The block of a COPY ends it as it is left, unless it has not been entered.
            in_copy = any(result.status in _COPYING for result in results)
            in_copy_block = in_copy and getattr(steps, "__name__", "") != "_start_copy_gen"
            usable = raw.transaction_status != _ACTIVE or in_copy_block
    finally:
        if not usable:
            raw.finish()


def checks_first(original: Callable[P, T]) -> Callable[P, T]:
    """For the calls that send a user's statement, which might be done before a cancel arrived."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        raise_if_interrupted()
        return original(*args, **kwargs)

    return call
