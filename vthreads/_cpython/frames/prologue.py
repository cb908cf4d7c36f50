"""Code that begins in the middle: a function's own bytecode, behind a prologue.

The prologue fills in the variables and the stack, calls the next function in, and jumps to just
after the call at which the frame was saved. Jumps are relative, so the bytecode behind it is used
as it is; only the exception table moves. The prologue has the position and the handler of the saved
call, so tracebacks and `except` clauses cannot tell the two calls apart.
"""

import dis
import inspect
import itertools
import opcode
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType

from vthreads._cpython import exception_tables
from vthreads._cpython.exception_tables import Handler
from vthreads._cpython.frames import bytecode
from vthreads._cpython.frames.bytecode import CallSite
from vthreads._cpython.frames.frame_slots import EMPTY

_CACHES = opcode._inline_cache_entries  # type: ignore[attr-defined]
_LONG_FORM, _NO_POSITION = 0x80 | 14 << 3, 0x80 | 15 << 3  # kinds of entry in a line table
_LONGEST_ENTRY = 8  # code units
_CALL_SLOTS = 2


class _Assembler:
    def __init__(self, constants: Sequence[object]) -> None:
        self.code = bytearray()
        self.constants = list(constants)

    def emit(self, name: str, argument: int = 0) -> None:
        for shift in (24, 16, 8):
            if argument >> shift:
                self.code += bytes((dis.EXTENDED_ARG, argument >> shift & 0xFF))
        number = dis.opmap[name]
        caches = _CACHES.get(name, 0) if sys.version_info >= (3, 13) else _CACHES[number]
        self.code += bytes((number, argument & 0xFF)) + bytes(2 * caches)

    def push(self, values: Sequence[object]) -> None:
        for empty, group in itertools.groupby(values, lambda value: value is EMPTY):
            run = list(group)
            if empty:
                for _ in run:
                    self.emit("PUSH_NULL")
            else:
                # This iterator empties the list, so the code keeps nothing alive once it has begun.
                self.emit("LOAD_CONST", len(self.constants))
                self.constants.append(map(list.pop, itertools.repeat(run, len(run))))
                self.emit("UNPACK_SEQUENCE", len(run))

    def call(self, function: Callable[[], object]) -> None:
        self.push((function, EMPTY) if sys.version_info >= (3, 13) else (EMPTY, function))
        if sys.version_info < (3, 12):
            self.emit("PRECALL")
        self.emit("CALL")


def assemble(
    code: CodeType,
    site: CallSite,
    slots: Sequence[object],
    prepare: Callable[[], object] | None,
    inner: Callable[[], object],
) -> CodeType:
    """Code that takes up `code` at `site`, with `slots` as its variables and stack. It runs once.

    It calls `prepare`, then `inner`. The result of `inner` stands for that of the call at `site`,
    unless `slots` has one more value, which then does.
    """
    count = len(bytecode.variables(code))
    out = _Assembler(code.co_consts)
    bound = [number for number in range(count) if slots[number] is not EMPTY]
    out.push([slots[number] for number in bound])
    for number in reversed(bound):
        out.emit("STORE_FAST", number)
    for number in range(_parameter_count(code)):
        if slots[number] is EMPTY:
            out.emit("DELETE_FAST", number)
    # Hooks and debuggers first see a frame at this instruction, and need its cells in place.
    hidden = len(out.code)
    out.emit("RESUME")
    out.push(slots[count:])
    if prepare is not None:
        out.call(prepare)
        out.emit("POP_TOP")
    call_start = len(out.code)
    out.call(inner)
    call_end = len(out.code)
    if len(slots) > count + site.depth:
        out.emit("POP_TOP")
    out.emit("JUMP_FORWARD", site.end // 2 + 1)
    out.emit("NOP")  # It never runs. Its entry in the line table leads back to the first line.

    shift = len(out.code)
    table = [
        row._replace(start=row.start + shift, end=row.end + shift)
        for row in exception_tables.handlers(code)
    ]
    if site.handler is not None:
        table.insert(0, site.handler._replace(start=call_start, end=call_end))
    return code.replace(
        co_code=bytes(out.code) + code.co_code,
        co_consts=tuple(out.constants),
        co_stacksize=code.co_stacksize + count + _CALL_SLOTS,
        co_exceptiontable=b"".join(_table_row(row, shift) for row in table),
        co_linetable=_line_table(code, site, hidden // 2, shift // 2) + code.co_linetable,
    )


def _parameter_count(code: CodeType) -> int:
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_argcount + code.co_kwonlyargcount + starred.bit_count()


def _six_bit_groups(number: int) -> list[int]:
    """Both tables store a number in groups of six bits. The lowest group comes first here."""
    return [number >> shift & 0x3F for shift in range(0, number.bit_length() or 1, 6)]


def _chained(groups: list[int]) -> bytes:
    return bytes((*(group | 0x40 for group in groups[:-1]), groups[-1]))


def _table_row(row: Handler, shift: int) -> bytes:
    units = row.start // 2, (row.end - row.start) // 2, (row.target + shift) // 2
    fields = (*units, row.depth << 1 | row.lasti)
    encoded = b"".join(_chained(_six_bit_groups(field)[::-1]) for field in fields)
    return bytes((encoded[0] | 0x80,)) + encoded[1:]


def _line_table(code: CodeType, site: CallSite, hidden: int, length: int) -> bytes:
    """Entries for a prologue of `length` code units, of which the first `hidden` have no line."""
    line = site.positions.lineno or code.co_firstlineno
    columns = site.positions.col_offset, site.positions.end_col_offset
    span = (site.positions.end_lineno or line) - line, *(0 if c is None else c + 1 for c in columns)

    def entry(units: int, step: int) -> bytes:
        fields = (abs(step) << 1 | (step < 0), *span)
        numbers = b"".join(_chained(_six_bit_groups(field)) for field in fields)
        return bytes((_LONG_FORM | units - 1,)) + numbers

    return b"".join(
        (
            bytes(_NO_POSITION | units - 1 for units in _pieces(hidden)),
            entry(1, line - code.co_firstlineno),
            *(entry(units, 0) for units in _pieces(length - hidden - 2)),
            entry(1, code.co_firstlineno - line),
        )
    )


def _pieces(units: int) -> Iterator[int]:
    return (min(left, _LONGEST_ENTRY) for left in range(units, 0, -_LONGEST_ENTRY))
