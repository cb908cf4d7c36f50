"""Capturing the current thread's frames, running them again, and leaving them without clean-up.

A resumed frame runs a copy of its code with a prologue in front. It is captured as though it ran
the original, so a thread may be saved and resumed any number of times.
"""

import ctypes
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FrameType, FunctionType
from typing import NamedTuple

from vthreads._cpython import capi
from vthreads._cpython.frames import bytecode, call_path, frame_slots, prologue
from vthreads._cpython.frames.bytecode import CallSite
from vthreads._cpython.frames.call_path import CallPaths, NotResumableError, describe
from vthreads._cpython.frames.frame_slots import EMPTY, RawInt

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ORIGIN = "_vthreads_origin"

# It sets what `sys.exception()` returns. Each frame's stack holds the one that was handled before.
_set_handled_exception = capi.function("PyErr_SetHandledException", None, ctypes.py_object)


class FrameState(NamedTuple):
    """A frame that waits in the call at `offset`."""

    code: CodeType
    globals: dict[str, object]
    offset: int
    slots: list[object]  # the variables, the stack and, if the call makes one, the new instance


class _Origin(NamedTuple):
    """What a resumed frame's function remembers."""

    code: CodeType
    site: CallSite
    slot_count: int
    shift: int  # the length of the prologue

    def offset(self, resumed_offset: int) -> int:
        return self.site.start if resumed_offset < self.shift else resumed_offset - self.shift


def capture(frames: Sequence[FrameType]) -> list[FrameState]:
    """The state of each frame but the last. The frames are in order, the outermost first."""
    paths = CallPaths()
    for frame in frames:
        if frame.f_code.co_flags & _SUSPENDABLE:
            raise NotResumableError(f"{describe(frame)} is a running generator or coroutine")
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            raise NotResumableError(f"{describe(frame)} is the body of a module or a class")
    return [_capture(caller, callee, paths) for caller, callee in itertools.pairwise(frames)]


def require_plain_call(caller: FrameType, callee: FrameType) -> None:
    """Raise unless the callee's result goes straight to the caller."""
    site = bytecode.call_site(caller.f_code, caller.f_lasti)
    if site is None or CallPaths().check(caller, site, callee) is not EMPTY:
        raise call_path.through_c(caller, callee)


def _capture(frame: FrameType, callee: FrameType, paths: CallPaths) -> FrameState:
    origin: _Origin | None = getattr(frame_slots.function_of(frame), _ORIGIN, None)
    code = frame.f_code if origin is None else origin.code
    count = len(bytecode.variables(code))
    site = bytecode.call_site(
        code, frame.f_lasti if origin is None else origin.offset(frame.f_lasti)
    )
    if site is None:
        raise call_path.through_c(frame, callee)
    if origin is not None and frame.f_lasti < origin.shift:
        if not frame_slots.is_inlined(callee, frame) and not _is_resumed(callee):
            raise call_path.through_c(frame, callee)
        slots = frame_slots.read(frame, origin.slot_count)
    elif site.name == bytecode.ENTER_BLOCK:
        manager = paths.receiver(frame, callee, "__enter__")
        slots = [*frame_slots.read(frame, count + site.depth - 1), call_path.exit_method(manager)]
    else:
        instance = paths.check(frame, site, callee)
        slots = frame_slots.read(frame, count + site.depth)
        if instance is not EMPTY:
            slots.append(instance)
    if origin is not None:
        _move_stacked_offset(slots, count, site, origin.offset)
    return FrameState(code, frame.f_globals, site.start, slots)


def _is_resumed(frame: FrameType) -> bool:
    return hasattr(frame_slots.function_of(frame), _ORIGIN)


def _move_stacked_offset(
    slots: list[object], count: int, site: CallSite, move: Callable[[int], int]
) -> None:
    """While `__exit__` handles an exception, the stack says where that came, in code units."""
    if site.offset_slot is not None:
        units = slots[count + site.offset_slot]
        assert isinstance(units, int)
        slots[count + site.offset_slot] = type(units)(move(2 * units) // 2)


def rebuild(
    states: Sequence[FrameState], handled: BaseException | None, value: object
) -> Callable[[], object]:
    """A function, for one call, that runs the frames on. The innermost's call returns `value`."""
    results = [value]

    def arrive() -> object:
        _set_handled_exception(errors.pop())
        return results.pop()

    errors = [handled]
    inner: Callable[[], object] = arrive
    for state in reversed(states):
        inner = _rebuild(state, inner)
    return inner


def _rebuild(state: FrameState, inner: Callable[[], object]) -> FunctionType:
    code, count = state.code, len(bytecode.variables(state.code))
    site = bytecode.call_site(code, state.offset)
    if site is None or len(state.slots) - count - site.depth not in (0, 1):
        raise NotResumableError(f"{code.co_qualname} makes no such call as the one that was saved")

    def assemble(shift: int) -> CodeType:
        slots = list(state.slots)
        _move_stacked_offset(slots, count, site, lambda offset: offset + shift)
        numbers = {slot: value for slot, value in enumerate(slots) if type(value) is RawInt}
        prepare = functools.partial(frame_slots.write_raw_ints, numbers) if numbers else None
        slots = [None if slot in numbers else value for slot, value in enumerate(slots)]
        return prologue.assemble(code, site, slots, prepare, inner)

    resumed = assemble(0)
    shift = len(resumed.co_code) - len(code.co_code)
    if site.offset_slot is not None:  # only now is it known how far that offset moves
        resumed = assemble(shift)
    function = blank_function(resumed, state.globals)
    # The signature is kept, for `super()` and debuggers, so each parameter needs a stand-in.
    function.__defaults__ = (None,) * code.co_argcount
    function.__kwdefaults__ = dict.fromkeys(code.co_varnames[code.co_argcount :])
    setattr(function, _ORIGIN, _Origin(code, site, len(state.slots), shift))
    return function


def blank_function(code: CodeType, namespace: dict[str, object]) -> FunctionType:
    """A function with this code and these globals, whose cells are empty."""
    return FunctionType(code, namespace, closure=tuple(CellType() for _ in code.co_freevars))


def disown(frames: Sequence[FrameType]) -> None:
    """Let the next exception leave these captured frames without running any of their handlers."""
    for frame in reversed(frames):
        if frame.f_code.co_exceptiontable:
            frame_slots.drop_handlers(frame)
    _set_handled_exception(None)  # as the `except` blocks that are skipped would have done
