"""The memory of the current thread's own frames, each of which is waiting in a call.

A frame's slots are its variables and then its stack. The slots under a call's operands stay as they
are until the call returns, so they are safe to read. The operands are not: a call from Python to
Python takes them over, and leaves stale pointers behind.
"""

import ctypes
import sys
from collections.abc import Container, Mapping
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple, cast

from vthreads._config import FREE_THREADED
from vthreads._cpython import capi
from vthreads._cpython.capi import HEADER, WORD

EMPTY = object()  # stands for an unbound variable, or for a gap in the stack


class RawInt(int):
    """From 3.14, a number that the interpreter keeps in a slot itself, with no object."""


class _Layout(NamedTuple):
    """Which word of a `_PyInterpreterFrame` holds each field."""

    code: int
    function: int
    previous: int
    instruction: int
    flags: int  # shared by several small fields
    slots: int


_LAYOUT = (
    _Layout(code=0, function=2, previous=1, instruction=7, flags=9, slots=10)
    if sys.version_info >= (3, 14)
    else _Layout(code=0, function=2, previous=1, instruction=7, flags=8, slots=9)
    if sys.version_info >= (3, 12)
    else _Layout(code=4, function=0, previous=6, instruction=7, flags=8, slots=9)
)
_STACK_POINTER = 8  # a word of the frame, from 3.14
_IS_ENTRY = 4  # a byte of `flags` on 3.11
_OWNER = 2 if sys.version_info >= (3, 14) and not FREE_THREADED else 6  # a byte of it from 3.12
_OWNED_BY_THREAD = 0
_TAG_BITS, _UNCOUNTED, _RAW_INT = 2, 1, 3  # the low bits of a slot, from 3.14
_MONITORING = CodeType.__weakrefoffset__ + WORD * (4 if sys.version_info >= (3, 13) else 3)
_MONITORING_SIZE = 256  # bytes, which is more than `_PyCoMonitoringData` has on any version

_allocate_zeroed = capi.function("PyMem_Calloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)


def _word(address: int) -> int:
    return capi.words(address, 1)[0]


if sys.version_info >= (3, 14):
    _reference_count = capi.function("Py_REFCNT", ctypes.c_ssize_t, ctypes.c_void_p)
else:
    _reference_count = _word


def _data(frame: FrameType) -> int:
    """The address of the frame's `_PyInterpreterFrame`."""
    return _word(id(frame) + HEADER + WORD)


def _field(data: int, field: int) -> int:
    return _word(data + field * WORD)


def _flag(data: int, byte: int) -> int:
    return capi.memory(data + _LAYOUT.flags * WORD, WORD)[byte]


def _value(word: int) -> object:
    if word & _RAW_INT == _RAW_INT:
        return RawInt(ctypes.c_ssize_t(word).value >> _TAG_BITS)
    address = word & ~_UNCOUNTED
    return capi.object_at(address) if address else EMPTY


def function_of(frame: FrameType) -> FunctionType:
    return cast(FunctionType, _value(_field(_data(frame), _LAYOUT.function)))


def read(frame: FrameType, count: int) -> list[object]:
    """The frame's first `count` slots."""
    return [_value(word) for word in capi.words(_data(frame) + _LAYOUT.slots * WORD, count)]


def write_raw_ints(numbers: Mapping[int, int]) -> None:
    """Put numbers into the caller's slots, which hold None. No instruction can push one."""
    slots = capi.words(_data(sys._getframe(1)) + _LAYOUT.slots * WORD, max(numbers) + 1)
    for slot, number in numbers.items():
        slots[slot] = ctypes.c_size_t(number << _TAG_BITS | _RAW_INT).value


def is_inlined(callee: FrameType, caller: FrameType) -> bool:
    """Whether the interpreter went from one frame to the other without a C call."""
    if sys.version_info < (3, 12):
        return not _flag(_data(callee), _IS_ENTRY)
    return _field(_data(callee), _LAYOUT.previous) == _data(caller)


def is_inlined_constructor(callee: FrameType, caller: FrameType) -> bool:
    """From 3.13 it also enters `__init__` so, past a hidden frame that returns the instance."""
    if sys.version_info < (3, 13):
        return False
    between = _field(_data(callee), _LAYOUT.previous)
    return _flag(between, _OWNER) == _OWNED_BY_THREAD and (
        _field(between, _LAYOUT.previous) == _data(caller)
    )


def operand_address(frame: FrameType, slots: range) -> int:
    """What the first of these slots that is not empty points at, or 0. It may have been freed."""
    data = _data(frame)
    for slot in slots:
        place = data + (_LAYOUT.slots + slot) * WORD
        if sys.version_info >= (3, 14) and place >= _field(data, _STACK_POINTER):
            break
        if address := _word(place) & ~_UNCOUNTED:
            return 0 if address % WORD else address
    return 0


def operand(address: int, kinds: Container[int]) -> object:
    """The operand at `address`, if it is alive and the id of its type is in `kinds`; else EMPTY.

    It may be dead if the frame's callee is a finalizer, which runs as the operands are dropped.
    """
    if not address or not _reference_count(address):
        return EMPTY
    return capi.object_at(address) if _word(address + HEADER - WORD) in kinds else EMPTY


def drop_handlers(frame: FrameType) -> None:
    """Let the exception that this frame's callee is about to raise pass through it unhandled.

    The frame is given a copy of its code with an empty exception table. Moving its instruction
    pointer instead would not do: during a call through C the interpreter keeps that in a register.
    """
    code = frame.f_code
    bare = code.replace(co_exceptiontable=b"")
    if sys.version_info >= (3, 12):
        # A profiled call that fails looks up its code's monitoring data, and expects to find some.
        capi.words(id(bare) + _MONITORING, 1)[0] = _allocate_zeroed(1, _MONITORING_SIZE)
    data = _data(frame)
    fields = capi.words(data, _LAYOUT.slots)
    instruction = id(bare) + CodeType.__basicsize__ + frame.f_lasti
    reference = fields[_LAYOUT.code]
    capi.incref(bare)
    if FREE_THREADED:  # The copy has no bytecode for each OS thread, so use its first.
        ctypes.c_int32.from_address(data + _LAYOUT.flags * WORD).value = 0
    fields[_LAYOUT.code], fields[_LAYOUT.instruction] = id(bare), instruction
    if not reference & _UNCOUNTED:
        capi.decref(reference)
