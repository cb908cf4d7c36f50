"""What a frame's slots are for, and which of them stand for a module's global.

In `results.append(step())`, the list is already on the stack while `step` runs. If it is a global,
a copy of it would take the item, and nothing would ever see that. So a global that an unfinished
expression has read is looked up again on loading. Variables, loops and blocks keep copies, because
the thread's progress is in those.
"""

from collections.abc import Iterator, Sequence
from types import BuiltinMethodType, MethodType, ModuleType
from typing import NamedTuple

from vthreads._cpython.frames import bytecode
from vthreads._cpython.frames.continuation import FrameState
from vthreads._cpython.frames.frame_slots import EMPTY, RawInt
from vthreads._serialization import functions

_BLOCK = "a `with` block in"
_LOOP = "the iterator of a loop in"
_OPERAND = "a part of an unfinished expression in"
_METHODS = MethodType, BuiltinMethodType
_PLAIN_VALUES = {type(None), bool, int, float, complex, str, bytes, tuple, frozenset, range}


class Global(NamedTuple):
    """Pickled in place of a module's global, or of a method that is bound to one."""

    module: str
    name: str
    method: str | None = None


def roles(state: FrameState) -> list[str]:
    """What each slot is, in words that the name of the function can follow."""
    names = bytecode.variables(state.code)
    # The compiler passes a comprehension its iterator in a variable named ".0".
    found = [_LOOP if name[0] == "." else f"the variable {name!r} of" for name in names]
    return found + list(_stack_roles(state, len(names)))


def managers(state: FrameState) -> list[object]:
    """The context managers of the frame's open `with` blocks.

    A block keeps a bound `__exit__` method, or from 3.14 the function and its object.
    """
    kept = [value for role, value in zip(roles(state), state.slots, strict=True) if role is _BLOCK]
    owners = [each.__self__ if isinstance(each, _METHODS) else each for each in kept]
    return [each for each in owners if hasattr(type(each), "__exit__")]


def _stack_roles(state: FrameState, count: int) -> Iterator[str]:
    site = bytecode.call_site(state.code, state.offset)
    assert site is not None
    stack = state.slots[count:]
    for slot, (value, above) in enumerate(zip(stack, [*stack[1:], None], strict=False)):
        if slot in site.block_slots:
            yield _BLOCK
        elif type(above) is RawInt or hasattr(type(value), "__next__"):
            yield _LOOP  # From 3.15 a loop over a sequence keeps that and a position.
        else:
            yield _OPERAND


def name_globals(states: Sequence[FrameState]) -> None:
    """Put a `Global` in each slot that holds one for an unfinished expression."""
    counts = [len(bytecode.variables(state.code)) for state in states]
    in_variables = {
        id(value)
        for state, count in zip(states, counts, strict=True)
        for value in state.slots[:count]
    }
    for state, count in zip(states, counts, strict=True):
        for slot, role in enumerate(_stack_roles(state, count), count):
            value = state.slots[slot]
            if role is not _OPERAND or value is EMPTY or type(value) in _PLAIN_VALUES:
                continue
            owner, method = _owner(value)
            if id(owner) not in in_variables and (place := _global_name(owner, state)):
                state.slots[slot] = Global(*place, method)


def _owner(value: object) -> tuple[object, str | None]:
    if type(value) in _METHODS:
        owner, name = getattr(value, "__self__", None), getattr(value, "__name__", "")
        if type(owner) not in _PLAIN_VALUES and getattr(owner, name, None) == value:
            return owner, name
    return value, None


def _global_name(value: object, state: FrameState) -> tuple[str, str] | None:
    """Where the function may have read the value: in its own module, or in one that it names."""
    names = state.code.co_names
    modules = (each for each in map(state.globals.get, names) if type(each) is ModuleType)
    for namespace in (state.globals, *map(vars, modules)):
        name = next((name for name in names if namespace.get(name) is value), None)
        if name is not None and (module := functions.importable_module(namespace)):
            return module.__name__, name
    return None
