"""Learning what CPython, or an extension, does to every thread state.

A parked thread has no thread state, so such a walk misses it. One OS thread's state therefore
serves as a proxy for them all. It holds objects that the walk drops, and whose finalizers say so.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import partial

from vthreads._config import FREE_THREADED
from vthreads._cpython import capi
from vthreads._cpython.sections import atomic, atomic_step
from vthreads._cpython.thread_state import PROFILE_FUNCTION, TRACE_FUNCTION, own_dictionary

_OBJECT_OF = 2  # A hook's object lies so many words after its function.
_SETTERS = {
    word: capi.function(name, None, ctypes.c_void_p, ctypes.c_void_p)
    for word, name in [(PROFILE_FUNCTION, "PyEval_SetProfile"), (TRACE_FUNCTION, "PyEval_SetTrace")]
}
_OWNER, _OWNERS_COUNT, _SHARED_COUNT, _MERGED = 0, 3, 2, 3  # See `_disown`.

SetHook = Callable[[], None]


class _Watch:
    def __init__(self, on_drop: Callable[[], None]) -> None:
        self._on_drop = on_drop

    @atomic_step
    def __del__(self) -> None:
        self._on_drop()


def _disown(watch: _Watch) -> _Watch:
    """Without the GIL, an object that another thread drops is freed later, by the one that made it.

    One that has no owner, and only a shared reference count, is freed at once.
    """
    if FREE_THREADED:
        words = capi.words(id(watch), 3)
        ints = words.cast("B").cast("I")
        words[_SHARED_COUNT] = ints[_OWNERS_COUNT] << 2 | _MERGED
        words[_OWNER] = ints[_OWNERS_COUNT] = 0
    return watch


def watch_for_clearing(on_clear: Callable[[], None]) -> None:
    """Call `on_clear` when CPython clears the calling thread's state, at exit or after a fork."""
    own_dictionary()["vthreads.proxy"] = _disown(_Watch(on_clear))


def watch_for_hooks(is_cleared: Callable[[], bool], on_change: Callable[[SetHook], None]) -> None:
    """Call `on_change` whenever a trace or profile hook is set, or removed, on all threads.

    It is given a function that does the same to whichever thread calls it. The calling thread must
    stay inside a section for good, as its hooks' objects are not what their functions expect.
    """
    if sys.version_info < (3, 12):  # There is no such call.
        return
    words = capi.words(capi.current_thread_state(), TRACE_FUNCTION + _OBJECT_OF + 1)

    def plant(word: int) -> None:
        watch = _disown(_Watch(partial(on_drop, word)))
        capi.incref(watch)
        words[word + _OBJECT_OF] = id(watch)

    @atomic
    def on_drop(word: int) -> None:
        if not is_cleared():
            function, address = words[word], words[word + _OBJECT_OF]
            kept = capi.object_at(address) if address else None
            plant(word)
            capi.decref(address)
            on_change(partial(_set_hook, word, function, address, kept))

    for word in _SETTERS:
        plant(word)


def _set_hook(word: int, function: int, address: int, kept: object) -> None:
    _SETTERS[word](function, address)
