"""Which lines of a function are in a `finally` block, according to its exception table.

The compiler emits such a block once for each way out of its `try`. Only the copy that runs for an
exception can be recognised, but all the copies have the same lines.
"""

import dis
import functools
import itertools
from types import CodeType

from vthreads._cpython.exception_tables import handlers

# A handler that begins with one of these ends a `with` block, or is a bare `except`.
_FIRST_OF_OTHER_HANDLERS = {"WITH_EXCEPT_START", "POP_TOP"}
_MATCHING = {"CHECK_EXC_MATCH", "CHECK_EG_MATCH"}


@functools.lru_cache(maxsize=256)
def lines_of(code: CodeType) -> list[range]:
    """The lines of each `finally` block in `code`."""
    handler_at = {at: row.target for row in handlers(code) for at in range(row.start, row.end, 2)}
    instructions = list(dis.get_instructions(code)) if handler_at else []
    # A handler's body is covered by a handler of its own, which restores the outer exception.
    restorers: dict[int, int] = {}
    lines: dict[int, list[int]] = {}  # The key is the restoring handler of a `finally` block.
    for first, second in itertools.pairwise(instructions):
        if first.opname == "PUSH_EXC_INFO":
            restorers[first.offset] = handler_at[first.offset]
            if second.opname not in _FIRST_OF_OTHER_HANDLERS:
                lines[handler_at[first.offset]] = []
    for instruction in instructions:
        handler = handler_at.get(instruction.offset)
        if instruction.opname in _MATCHING and handler is not None:
            lines.pop(handler, None)
        line = instruction.positions.lineno if instruction.positions else None
        while handler is not None and line and instruction.offset not in restorers:
            if handler in lines:
                lines[handler].append(line)
            handler = handler_at.get(restorers.get(handler, handler))
    return [range(min(each), max(each) + 1) for each in lines.values() if each]
