"""What a function's bytecode says: where it calls, how deep its stack is there, and its digest.

Offsets are in bytes, as in `dis` and `frame.f_lasti`.
"""

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from vthreads._cpython.exception_tables import Handler, handlers

# A `with` block calls `__exit__` for an exception with an instruction of its own, and until 3.14 it
# calls `__enter__` with another.
ENTER_BLOCK, EXIT_BLOCK = "BEFORE_WITH", "WITH_EXCEPT_START"
_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX", ENTER_BLOCK, EXIT_BLOCK}
_NO_FALL_THROUGH = {
    *("RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}
_EXIT_SLOTS = 2 if sys.version_info >= (3, 14) else 1  # a function and `self`, or a bound method
_JUMPS = frozenset(dis.hasjrel)
_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_CACHED_FUNCTIONS = 1024


class CallSite(NamedTuple):
    """An instruction that calls, and leaves the result on top of `depth` other values."""

    name: str
    argument: int | None
    start: int
    end: int
    depth: int
    positions: dis.Positions
    handler: Handler | None
    block_slots: frozenset[int]  # where the `with` blocks around it keep their `__exit__`

    @property
    def offset_slot(self) -> int | None:
        """Where on the stack an offset lies. No other call is made while one is there."""
        return self.depth - 3 if self.name == EXIT_BLOCK else None

    @property
    def callee_slots(self) -> range:
        """Where on the stack the callable lies, in the first of these slots that is not empty."""
        if self.name == EXIT_BLOCK:
            return range(self.depth - 3 - _EXIT_SLOTS, self.depth - 3)
        return range(self.depth, self.depth + 2)


def variables(code: CodeType) -> tuple[str, ...]:
    """The names of a frame's first slots. Its stack follows them."""
    cells = (name for name in code.co_cellvars if name not in code.co_varnames)
    return (*code.co_varnames, *cells, *code.co_freevars)


def call_site(code: CodeType, offset: int) -> CallSite | None:
    """The call that covers `offset`, or None if another kind of instruction is there."""
    return _call_sites(code).get(offset)


@functools.lru_cache(_CACHED_FUNCTIONS)
def _call_sites(code: CodeType) -> dict[int, CallSite]:
    """Follow every path through the code, counting the stack, as the compiler did."""
    instructions = {each.offset: each for each in dis.get_instructions(code)}
    ends = dict(zip(instructions, [*list(instructions)[1:], len(code.co_code)], strict=True))
    table = handlers(code)
    paths = [(0, 0), *((row.target, row.depth + 1 + row.lasti) for row in table)]
    sites: dict[int, CallSite] = {}
    while paths:
        start, depth = paths.pop()
        instruction = instructions.pop(start, None)
        if instruction is None:
            continue
        opcode, argument, end = instruction.opcode, instruction.arg, ends[start]
        if opcode in _JUMPS:
            paths.append(
                (instruction.argval, depth + dis.stack_effect(opcode, argument, jump=True))
            )
        depth += dis.stack_effect(opcode, argument, jump=False)
        if instruction.opname not in _NO_FALL_THROUGH:
            paths.append((end, depth))
        if instruction.opname in _CALLS:
            around = list(_handlers_around(start, table))
            site = CallSite(
                instruction.opname,
                argument,
                start,
                end,
                depth - 1,
                instruction.positions or dis.Positions(),
                around[0] if around else None,
                frozenset(slot for row in around for slot in _block_slots(code, row)),
            )
            # Until 3.13, a frame that has called Python code points at the instruction's cache.
            sites.update(dict.fromkeys(range(start, end, 2), site))
    return sites


def _handlers_around(offset: int, table: Sequence[Handler]) -> Iterator[Handler]:
    """The innermost first. A handler's own code is covered by the next one out."""
    rest = list(table)
    while row := next((row for row in rest if row.start <= offset < row.end), None):
        yield row
        rest.remove(row)
        offset = row.target


def _block_slots(code: CodeType, row: Handler) -> range:
    is_block = row.lasti and code.co_code[row.target + 2] == dis.opmap[EXIT_BLOCK]
    return range(row.depth - _EXIT_SLOTS, row.depth) if is_block else range(0)


@functools.lru_cache(_CACHED_FUNCTIONS)
def rebinds_first_argument(code: CodeType) -> bool:
    name = code.co_varnames[0]
    return any(
        each.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF"))
        and name in _stored_names(each)
        for each in dis.get_instructions(code)
    )


def _stored_names(instruction: dis.Instruction) -> tuple[str, ...]:
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return names[: instruction.opname.count("_FAST") - instruction.opname.count("LOAD") or 1]


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of every function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(_CACHED_FUNCTIONS)
def fingerprint(code: CodeType) -> str:
    """A digest of all that the code does. Its file and line numbers are no part of it."""
    parts: tuple[object, ...]
    if code.co_flags & inspect.CO_OPTIMIZED:
        parts = (
            code.co_code,
            code.co_exceptiontable,
            [_spelling(constant) for constant in code.co_consts],
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
            code.co_flags & _SIGNATURE_FLAGS,
        )
    else:  # From 3.13 the body of a class stores its own line number, so only its methods count.
        parts = tuple(fingerprint(each) for each in code.co_consts if isinstance(each, CodeType))
    names = code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
    return hashlib.sha256(ascii((parts, names)).encode()).hexdigest()[:32]


def _spelling(constant: object) -> object:
    """A form of the constant whose `repr` is the same in every process."""
    if isinstance(constant, CodeType):
        return {"code": fingerprint(constant)}
    if isinstance(constant, frozenset):
        return sorted(ascii(_spelling(member)) for member in constant)
    if isinstance(constant, tuple):
        return tuple(map(_spelling, constant))
    return {"int": hex(constant)} if type(constant) is int else constant
