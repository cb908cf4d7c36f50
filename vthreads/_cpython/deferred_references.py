"""What a stack refers to without counting, on free-threaded 3.14.

There a frame does not count its references to module-level functions, classes and modules. The
collector makes up for that by scanning each OS thread's stack, but it cannot see a parked
greenlet's, and so would free what only that still uses.

Those objects are held from a collection's announcement to its end. Other threads run on between the
announcement and the scan, so one that parks in that time adds its own.
"""

import sys
from collections.abc import Iterable
from itertools import filterfalse
from types import FrameType

from vthreads._config import FREE_THREADED
from vthreads._cpython import capi

HIDDEN_WHEN_PARKED = FREE_THREADED and sys.version_info < (3, 15)
_DATA = capi.HEADER // capi.WORD + 1  # PyFrameObject.f_frame
_CODE, _FUNCTION, _STACK_POINTER, _LOCALS = 0, 2, 8, 10  # words of _PyInterpreterFrame
_TAG, _UNCOUNTED = 3, 1  # the low bits of a reference
_GC_BITS, _DEFERRED = 11, 1 << 6  # a byte of PyObject; its bit for those that frames never count

holds: list[dict[int, object]] = []  # one, for as long as a collection lasts


def hold_own() -> None:
    for held in holds.copy():
        held.update(uncounted([sys._getframe(1)]))


def uncounted(stacks: Iterable[FrameType | None]) -> dict[int, object]:
    """By address. For another thread's stack, call it with the world stopped."""
    memory = capi.words(capi.WORD, (1 << 56) // capi.WORD)  # Word n - 1 is at address n * WORD.
    octets = memory.cast("B")
    held: dict[int, object] = {}
    for frame in stacks:
        while frame is not None:
            words: list[int] = []
            untagged = filterfalse(_TAG.__and__, map(_UNCOUNTED.__xor__, words))
            addresses = filter(None, untagged)
            objects = map(capi.object_at, filterfalse(held.__contains__, addresses))
            at = id(frame) // capi.WORD - 1 + _DATA
            # If the GIL is on, it can pass to the frame's thread at any call or loop. There is
            # neither between reading the frame and counting a reference to what it holds.
            data = memory[at] // capi.WORD - 1
            end = (memory[data + _STACK_POINTER] // capi.WORD or 1) - 1
            words += memory[data + _CODE], memory[data + _FUNCTION], *memory[data + _LOCALS : end]
            for found in [*objects]:
                # Any other is borrowed from a counted reference. Holding it would delay its end.
                if octets[id(found) - capi.WORD + _GC_BITS] & _DEFERRED:
                    held[id(found)] = found
            frame = frame.f_back
    return held
