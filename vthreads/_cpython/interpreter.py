"""The interpreter as a whole: holding its threads still, and the lifetime of shared objects."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

from vthreads._config import FREE_THREADED, gil_enabled
from vthreads._cpython import capi
from vthreads._cpython.layout import THREAD_STATE

_EVAL_BREAKER = (THREAD_STATE.eval_breaker or 0) // capi.WORD
_PENDING_WORK, _PLEASE_STOP = 0xFF, 1 << 5  # These are bits of the eval breaker.
_is_collecting, _disable, _enable = gc.isenabled, gc.disable, gc.enable

ADDRESS: int = capi.function("PyInterpreterState_Get", ctypes.c_void_p)()
_first_state = capi.function("PyInterpreterState_ThreadHead", ctypes.c_void_p, ctypes.c_void_p)
_next_state = capi.function("PyThreadState_Next", ctypes.c_void_p, ctypes.c_void_p)

if FREE_THREADED:
    _stop_world = capi.function("_PyEval_StopTheWorld", None, ctypes.c_void_p)
    _start_world = capi.function("_PyEval_StartTheWorld", None, ctypes.c_void_p)
    _defer_count = capi.function(
        "PyUnstable_Object_EnableDeferredRefcount", ctypes.c_int, ctypes.py_object
    )


@contextlib.contextmanager
def world_stopped() -> Iterator[None]:
    """Without the GIL, hold every other thread still. The block must not wait for anything."""
    if gil_enabled():
        yield
        return
    # What the interpreter does between instructions must wait too: a collection, a finalizer, or
    # a left-over request to stop, which would stop the one thread that can restart the world.
    # So must hooks, since `sys.monitoring` stops the world whenever it changes a function's events.
    address = capi.current_thread_state()
    state = capi.words(address, _EVAL_BREAKER + 1)
    capi.enter_tracing(address)
    (_,) = map(_stop_world, (ADDRESS,))  # A plain call would check the eval breaker.
    pending = state[_EVAL_BREAKER] & _PENDING_WORK
    state[_EVAL_BREAKER] ^= pending
    collecting = _is_collecting()
    _disable()
    try:
        yield
    finally:
        if collecting:
            _enable()
        state[_EVAL_BREAKER] |= pending & ~_PLEASE_STOP
        _start_world(ADDRESS)
        capi.leave_tracing(address)


def thread_states() -> Iterator[int]:
    """The address of each OS thread's state. Call it with the world stopped."""
    address = _first_state(ADDRESS)
    while address:
        yield address
        address = _next_state(address)


def share(*objects: object) -> None:
    """Without the GIL, stop counting references to these objects, which every core uses."""
    if FREE_THREADED:
        for shared in objects:
            _defer_count(shared)


def keep_forever(kept: object) -> None:
    """Keep an object from being freed, even while the interpreter exits."""
    capi.incref(kept)
