"""CPython's C API through ctypes, with prototypes that no other user of ctypes can disturb."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from typing import Any

from vthreads._config import FREE_THREADED, gil_enabled

WORD = ctypes.sizeof(ctypes.c_void_p)
HEADER = object.__basicsize__  # where an object's own fields start
_POINTER, _OBJECT = ctypes.c_void_p, ctypes.py_object
_EVAL_BREAKER, _PENDING_WORK, _PLEASE_STOP = 3, 0xFF, 1 << 5  # a word of `PyThreadState`; its bits


def function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def address_of(c_function: Any) -> int:
    return ctypes.cast(c_function, _POINTER).value or 0


def memory(address: int, size: int) -> memoryview:
    """A writable view of raw memory. Indexing it runs no bytecode and keeps the GIL."""
    view: memoryview = _from_memory(address, size, 0x200)  # PyBUF_WRITE
    return view


def words(address: int, count: int) -> memoryview:
    return memory(address, count * WORD).cast("P")


def object_at(address: int) -> Any:
    return ctypes.cast(address, _OBJECT).value


_from_memory = function(
    "PyMemoryView_FromMemory", _OBJECT, _POINTER, ctypes.c_ssize_t, ctypes.c_int
)
incref = function("Py_IncRef", None, _OBJECT)
decref = function("Py_DecRef", None, _POINTER)
new_reference = function("Py_NewRef", _OBJECT, _POINTER)
enter_tracing = function("PyThreadState_EnterTracing", None, _POINTER)
leave_tracing = function("PyThreadState_LeaveTracing", None, _POINTER)
current_thread_state = function("PyThreadState_Get", _POINTER)


@contextlib.contextmanager
def world_stopped() -> Iterator[None]:
    """Without the GIL, hold every other thread still. The block must not wait for anything."""
    if gil_enabled():
        yield
        return
    # What the interpreter does between instructions must wait too: a collection, a finalizer, or
    # a left-over request to stop, which would stop the one thread that can restart the world.
    state = words(current_thread_state(), _EVAL_BREAKER + 1)
    (_,) = map(_stop_world, (_interpreter,))  # the interpreter would look just after a plain call
    pending = state[_EVAL_BREAKER] & _PENDING_WORK
    state[_EVAL_BREAKER] ^= pending
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
        state[_EVAL_BREAKER] |= pending & ~_PLEASE_STOP
        _start_world(_interpreter)


def share(*objects: object) -> None:
    """Without the GIL, spare cores from fighting over these objects' reference counts."""
    if FREE_THREADED:
        for shared in objects:
            _defer_count(shared)


if FREE_THREADED:
    _interpreter = function("PyInterpreterState_Get", _POINTER)()
    _stop_world = function("_PyEval_StopTheWorld", None, _POINTER)
    _start_world = function("_PyEval_StartTheWorld", None, _POINTER)
    _defer_count = function("PyUnstable_Object_EnableDeferredRefcount", ctypes.c_int, _OBJECT)
