"""Every family of patched calls, timed beside gevent and OS threads: `python -m benchmarks.calls`.

A family is a generator in `families.py`. It sets up, yields the names that its rows' statements
use, and tears down. Each peer runs it in a process of its own, inside a `threading.Thread`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

Names = Iterator[dict[str, object]]
SetUp = Callable[..., Names]
NO_WAIT = 0.7  # A call that need not wait may cost 1.4 times as much as it does unpatched.


class Row(NamedTuple):
    """`target` is the better peer's processor time over ours. With none, the row is of a call that
    need not wait, and is compared with OS threads alone.

    With `threads`, so many run the statement at once, and `n` is each one's number.
    """

    name: str
    statement: str
    target: float | None = None
    threads: int = 1


class Family(NamedTuple):
    set_up: Callable[..., contextlib.AbstractContextManager[dict[str, object]]]
    rows: tuple[Row, ...]
    packages: tuple[str, ...]
    server: str | None  # `set_up` is given this server's address.


registry: dict[str, Family] = {}


def family(
    *rows: Row, packages: tuple[str, ...] = (), server: str | None = None
) -> Callable[[SetUp], SetUp]:
    def declare(set_up: SetUp) -> SetUp:
        registry[set_up.__name__] = Family(
            contextlib.contextmanager(set_up), rows, packages, server
        )
        return set_up

    return declare
