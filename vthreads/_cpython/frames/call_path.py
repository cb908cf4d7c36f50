"""How one frame came to call the next, and so whether the call can be taken up again.

It can if the callee's result goes straight to the caller. C code in between that has work left to
do, as `sorted` has after calling a key, keeps that work on the C stack, where it cannot be saved.
Bound methods, partials and callable objects only pass a call on. A class's remaining work is known:
it returns the new instance.
"""

import functools
import gc
import inspect
import sys
from types import CellType, FrameType, FunctionType, MethodType

from vthreads._cpython.frames import bytecode, frame_slots
from vthreads._cpython.frames.bytecode import CallSite
from vthreads._cpython.frames.frame_slots import EMPTY

_FORWARDERS = FunctionType, MethodType, functools.partial, staticmethod
_LONGEST_CHAIN = 100  # of forwarders


class NotResumableError(Exception):
    """The stack has a frame that cannot be saved. The message is a clause that says which."""


def describe(frame: FrameType) -> str:
    return f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}, line {frame.f_lineno})"


def through_c(caller: FrameType, callee: FrameType) -> NotResumableError:
    return NotResumableError(
        f"{describe(caller)} calls {callee.f_code.co_qualname} through C code, such as a builtin,"
        " an operator or a property, whose state cannot be saved"
    )


def forwards_to(target: object, callee: FrameType) -> bool:
    """Whether calling `target` does no more than call the function of this frame."""
    return _destination(target) is frame_slots.function_of(callee)


def _destination(target: object) -> object:
    """The function, class or C callable that a call of `target` is passed on to."""
    for _ in range(_LONGEST_CHAIN):
        call = _special_method(type(target), "__call__")
        if isinstance(target, MethodType) or type(target) is staticmethod:
            target = target.__func__
        elif isinstance(call, _FORWARDERS):
            target = call
        elif isinstance(target, functools.partial):
            target = target.func
        else:
            break
    return target


def _special_method(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    if code.co_argcount:
        slot = 0
    elif code.co_flags & inspect.CO_VARARGS:  # a decorator's wrapper
        slot = code.co_kwonlyargcount
    else:
        return EMPTY
    value = frame_slots.read(frame, slot + 1)[slot]
    if code.co_varnames[slot] in code.co_cellvars and isinstance(value, CellType):
        value = EMPTY if value == CellType() else value.cell_contents
    if code.co_argcount:
        return value
    return value[0] if isinstance(value, tuple) and value else EMPTY


def _was_given(callee: FrameType, caller: FrameType, slot: int) -> bool:
    """Whether the callee holds the operand in this slot of the caller."""
    held = frame_slots.read(callee, callee.f_code.co_nlocals)
    if callee.f_code.co_flags & inspect.CO_VARARGS:
        starred = held[callee.f_code.co_argcount + callee.f_code.co_kwonlyargcount]
        held += starred if isinstance(starred, tuple) else ()
    return frame_slots.operand_address(caller, range(slot, slot + 1)) in map(id, held)


class CallPaths:
    """Examines the calls of one stack."""

    def check(self, caller: FrameType, site: CallSite, callee: FrameType) -> object:
        """Raise unless the call can be taken up again. Return EMPTY, or the instance it makes."""
        if frame_slots.is_inlined(callee, caller):
            return EMPTY
        first = _first_argument(callee)
        if frame_slots.is_inlined_constructor(callee, caller):
            targets: list[object] = [type(first)]
        else:
            targets = self._possible_targets(caller, site, callee)
        if all(forwards_to(target, callee) for target in targets):
            return EMPTY
        if all(_destination(target) is type(first) for target in targets):
            return self.receiver(caller, callee, "__init__")
        raise through_c(caller, callee)

    def receiver(self, caller: FrameType, callee: FrameType, method: str) -> object:
        """The object whose special method the callee is."""
        first = _first_argument(callee)
        if not forwards_to(_special_method(type(first), method), callee):
            raise through_c(caller, callee)
        if bytecode.rebinds_first_argument(callee.f_code):
            raise NotResumableError(f"{describe(callee)} assigns to its first argument")
        return first

    def _possible_targets(
        self, caller: FrameType, site: CallSite, callee: FrameType
    ) -> list[object]:
        first, count = _first_argument(callee), len(bytecode.variables(caller.f_code))
        slots = range(count + site.callee_slots.start, count + site.callee_slots.stop)
        address = frame_slots.operand_address(caller, slots)
        if address == id(first) and forwards_to(_special_method(type(first), "__exit__"), callee):
            # Until 3.14 a block calls a bound method, which overwrites its own slot with `self`.
            return [frame_slots.function_of(callee)]
        target = frame_slots.operand(
            address, set(map(id, (*_FORWARDERS, type(first), type(type(first)))))
        )
        if sys.version_info >= (3, 13) or site.name != "CALL":
            return [target]
        leads_there = forwards_to(target, callee) or target is type(first)
        if leads_there and (not site.argument or _was_given(callee, caller, slots.stop)):
            return [target]  # this spares most calls the search
        return self._partials.get(address, [target])

    @functools.cached_property
    def _partials(self) -> dict[int, list[object]]:
        """Every partial that has one argument, by the address of that argument.

        Until 3.13 such a partial overwrites its own slot with the argument while it is called, and
        only a search of the heap can find it again.
        """
        found: dict[int, list[object]] = {}
        for each in gc.get_referrers(functools.partial):
            if type(each) is functools.partial and len(each.args) == 1 and not each.keywords:
                found.setdefault(id(each.args[0]), []).append(each)
        return found


def exit_method(manager: object) -> object:
    """What a `with` block keeps on the stack from before it calls `__enter__`."""
    method = _special_method(type(manager), "__exit__")
    bind = getattr(type(method), "__get__", None)
    return method if bind is None else bind(method, manager, type(manager))
