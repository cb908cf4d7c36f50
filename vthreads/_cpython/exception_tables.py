"""A function's exception table: which handler covers each of its instructions."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple


class Handler(NamedTuple):
    """One row of the table. Offsets are in bytes."""

    start: int
    end: int  # This is just past the last instruction that the row covers.
    target: int
    depth: int
    lasti: bool  # Whether the handler is also given the offset at which the exception came.


@functools.lru_cache(256)
def handlers(code: CodeType) -> Sequence[Handler]:
    return [Handler(*row) for row in dis._parse_exception_table(code)]  # type: ignore[attr-defined]


def target_at(code: CodeType, offset: int) -> int | None:
    """Where an exception at this instruction goes, unless it leaves the function."""
    return next((row.target for row in handlers(code) if row.start <= offset < row.end), None)
