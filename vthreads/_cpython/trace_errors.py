"""Raising an exception at the very place where a hook was called, on Python 3.11 and 3.12.

On 3.12, an exception from a callback for a jump skips the handlers of the frame that jumped. An
asynchronous one is raised as the jump lands, and they see that.

On 3.11 the hook is a ctypes callback, which no exception can leave. An asynchronous one would do at
a function's entry. At a line it waits for the next call or jump, which after a loop's last turn may
be the entry of an `__exit__` method, so that a lock is never released. Instead the callback reports
failure, for which CPython makes up a `SystemError` and shows it to the trace function. For that one
event the trace function is `PyObject_IsTrue`, whose exception takes the other's place.
"""

import ctypes
import sys
from types import FrameType, TracebackType

from vthreads._cpython import capi
from vthreads._cpython.async_exceptions import Error
from vthreads._cpython.sections import atomic_step
from vthreads._cpython.thread_state import TRACE_FUNCTION, MovableState

AVAILABLE = not hasattr(sys, "gettotalrefcount")  # A debug build aborts at such a failure.
_TRACE_OBJECT = TRACE_FUNCTION + 2
_IS_TRUE = capi.address_of(ctypes.pythonapi["PyObject_IsTrue"])


class _AsyncExceptions:
    """Unlike a call, an assignment is not followed by the check that raises the exception."""

    __setitem__ = staticmethod(
        capi.function("PyThreadState_SetAsyncExc", ctypes.c_int, ctypes.c_ulong, ctypes.py_object)
    )


asynchronously = _AsyncExceptions()  # Assign a class to the ident of an OS thread.


def as_class(error: Error) -> type:
    """CPython takes only a class there, and raises whatever calling that class gives."""
    if isinstance(error, type):
        return error
    return type("Raiser", (BaseException,), {"__new__": lambda cls, *args: error})


class TraceError:
    """It is for 3.11. Its owner keeps it alive, since the thread state holds no reference to it."""

    def __init__(self, state: MovableState) -> None:
        self._state = state
        self._pending: list[tuple[Error, TracebackType]] = []
        self._saved = (0, 0, 0)

    @atomic_step
    def fail(self, frame: FrameType, error: Error) -> int:
        """Return what the trace function must return at once."""
        self._pending.append((error, TracebackType(None, frame, frame.f_lasti, frame.f_lineno)))
        state, words, address = self._state, self._state.words, id(self)
        self._saved = words[TRACE_FUNCTION], words[_TRACE_OBJECT], state.displaced
        words[TRACE_FUNCTION], words[_TRACE_OBJECT] = _IS_TRUE, address
        return -1

    @atomic_step
    def __bool__(self) -> bool:
        state, words = self._state, self._state.words
        words[TRACE_FUNCTION], words[_TRACE_OBJECT], state.displaced = self._saved
        error, traceback = self._pending.pop()
        try:
            raise error
        except BaseException as raised:
            raised.__traceback__ = traceback  # This hides the present frame.
            raise
        finally:
            del error, traceback
