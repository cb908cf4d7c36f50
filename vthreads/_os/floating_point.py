"""A thread's floating-point mode: its rounding, its treatment of subnormals, and its traps.

A new OS thread copies the mode of its starter. A greenlet keeps its own, and is reused. So each
greenlet is in the *usual* mode between threads, which is the one that vthreads was imported in, and
only a thread whose starter had another needs anything done.

greenlet saves and restores the mode on x86-64 alone. Elsewhere a thread sets its own aside as it
unmounts, together with its exception flags, and puts them back when it mounts again.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

T = TypeVar("T")

IS_SHARED_BY_GREENLETS = os.uname().machine != "x86_64"

_Environment = ctypes.c_size_t * 64  # This is larger than any system's `fenv_t`.
_libm = ctypes.PyDLL(None)
_get, _set = _libm["fegetenv"], _libm["fesetenv"]
# These are variables, so that the compiler cannot do the sums in advance.
_ONE, _MOST_OF_A_STEP, _SUBNORMAL = 1.0, 0.75 * sys.float_info.epsilon, sys.float_info.min / 4


def _mode_by_arithmetic() -> int:
    """A number for the mode. Sums cannot show traps, but they cost far less than ctypes."""
    rounds_up = _ONE + _MOST_OF_A_STEP > _ONE
    rounds_down = -_ONE - _MOST_OF_A_STEP < -_ONE
    return rounds_up + 2 * rounds_down + 4 * (_SUBNORMAL + _SUBNORMAL > 0.0)


def _save() -> ctypes.Array[ctypes.c_size_t]:
    _get(environment := _Environment())
    return environment


mode = _mode_by_arithmetic  # The compiled part replaces it with one that also shows traps.
USUAL = mode()
USUAL_ENVIRONMENT = bytes(_save())
restore_usual: Callable[[], object] = partial(_set, USUAL_ENVIRONMENT)


def set_aside() -> Callable[[], object]:
    """Change to the usual mode, and return a function that changes back."""
    put_back = partial(_set, _save())
    restore_usual()
    return put_back


def in_present_mode(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, for another thread to call, which then keeps the caller's present mode."""
    environment = _save()

    def call(*args: object) -> T:
        _set(environment)
        return function(*args)

    return call
