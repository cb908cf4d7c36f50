"""The garbage collector's own state: whether it is at work, its callbacks, and its generations.

CPython cannot be told to abandon a collection that it has announced. With the GIL, though, the
generations can be emptied until the collection is over, so that it finds nothing. Call all of this
inside an atomic section.
"""

import ctypes
import gc
import sys
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vthreads._config import FREE_THREADED
from vthreads._cpython import capi, gc_heads, interpreter

Callback = Callable[[str, dict[str, int]], object]


class _Layout(NamedTuple):
    """Byte offsets from the field `callbacks` of `_gc_runtime_state`."""

    generations: int
    collecting: int
    pace: int  # The counters here decide when the oldest generation is next collected.


_IS_INCREMENTAL = (3, 14) <= sys.version_info < (3, 14, 5)
if sys.version_info >= (3, 15):
    _LAYOUT = _Layout(-128, -24, 16)
elif sys.version_info >= (3, 14):
    _LAYOUT = _Layout(-184, -16, 16 if _IS_INCREMENTAL else 32)
else:
    _LAYOUT = _Layout(-192, -16, 8)
_GENERATION = 24  # This is the size of a list head with its threshold and count.
_SEARCHED = 2048  # The collector's state lies within so many words of the interpreter's start.
_FAR_AHEAD = 3 << 62  # As a signed number, this tells an incremental collector that it has no work.
_SURVIVORS = 32  # Without the GIL, `long_lived_total` is so many bytes after `callbacks`.
_VARARGS = 1
_LARGEST_COUNT = (1 << 31) - 1

users_callbacks = gc.callbacks


def _find_callbacks() -> int:
    words = capi.words(interpreter.ADDRESS, _SEARCHED).tolist()
    if id(users_callbacks) in words:
        address = interpreter.ADDRESS + words.index(id(users_callbacks)) * capi.WORD
        threshold = capi.memory(address + _LAYOUT.generations, _GENERATION).cast("i")[4]
        garbage = capi.words(address - capi.WORD, 1)[0]
        if (threshold, garbage) == (gc.get_threshold()[0], id(gc.garbage)):
            return address
    raise ImportError("this Python's garbage collector is not laid out as vthreads expects.")


_CALLBACKS = _find_callbacks()
_HEADS = [_CALLBACKS + _LAYOUT.generations + _GENERATION * number for number in range(3)]
_callbacks = capi.words(_CALLBACKS, 1)
_ints = capi.memory(_HEADS[0], 3 * _GENERATION).cast("i")
_thresholds, _counts = _ints[4::6], _ints[5::6]
_pace = capi.words(_CALLBACKS + _LAYOUT.pace, 1 if _IS_INCREMENTAL else 2)

# This is true from a collection's announcement to its end. Testing it costs no call.
in_progress = ctypes.c_int.from_address(_CALLBACKS + _LAYOUT.collecting)

_spare_memory = array("Q", [0]) * 6
_SPARES = [gc_heads.make_empty(_spare_memory.buffer_info()[0] + 16 * n) for n in range(3)]
_before: list[tuple[bytes, bytes]] = []  # It has the counts and the pace, while lists are aside.


def use_callbacks(callbacks: Sequence[object]) -> None:
    """Have the interpreter call this list, whatever `gc.callbacks` holds."""
    capi.incref(callbacks)
    _callbacks[0] = id(callbacks)


def _on_each_call(action: Callable[[int], None]) -> Callback:
    """A callback that applies `action` to the current thread state, and runs no Python code."""
    states = iter(capi.current_thread_state, None)
    return capi.as_built_in("PyIter_Next", _VARARGS, map(action, states))


_SUSPEND_HOOKS, _RESUME_HOOKS = map(_on_each_call, [capi.enter_tracing, capi.leave_tracing])


def unseen(callback: Callback) -> list[Callback]:
    """Callbacks that call this one with hooks off. What a hook raised in it would be lost."""
    return [_SUSPEND_HOOKS, callback, _RESUME_HOOKS]


def survivors() -> int:
    """Without the GIL: how many objects the last collection left."""
    return capi.words(_CALLBACKS + _SURVIVORS, 1)[0]


def keep_out() -> bool:
    """Let no collection begin until `let_in`. Return False if one is in progress.

    Without the GIL the test and the change would not be one step, so there it only tests.
    """
    if in_progress:
        return False
    if not FREE_THREADED:
        in_progress.value = 1
    return True


def let_in() -> None:
    if not FREE_THREADED:
        in_progress.value = 0


def set_aside(generation: int) -> None:
    """Make the collection that is being announced find nothing. Make no call after this one."""
    _before.append((_counts.tobytes(), _pace.tobytes()))
    if _IS_INCREMENTAL:
        _pace[0] = _FAR_AHEAD
    elif generation > 0:
        gc_heads.splice(_HEADS[1], _SPARES[1])
        if generation > 1:
            gc_heads.splice(_HEADS[2], _SPARES[2])
    gc_heads.splice(_HEADS[0], _SPARES[0])  # This goes last, since other threads add to it.


def is_aside() -> bool:
    return bool(_before)


def put_back() -> None:
    """Undo `set_aside`, and what that collection did to the schedule of later ones."""
    for spare, head in zip(_SPARES, _HEADS):  # noqa: B905 (`strict` would triple its cost.)
        gc_heads.splice(spare, head)
    counts, pace = _before.pop()
    _counts[:] = memoryview(counts).cast("i")
    _pace.cast("B")[:] = pace


def set_due(is_due: bool) -> None:
    """Whether the next allocation starts a collection, or the count begins again."""
    _counts[0] = min(2 * _thresholds[0] + 50, _LARGEST_COUNT) if is_due else 0
