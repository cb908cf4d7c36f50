"""Signal handlers wait for the end of an atomic section, as they wait for the end of a C call.

Each handler is wrapped in a guard. A guard that finds its thread inside a section keeps the handler
that was installed at that moment, and a pending call runs it at the first point outside. The signal
is never sent again, because by then the program may have put the default action back.

The handler runs just after the section has returned, and not as its last step. So `with lock:` has
entered its block by then, and `item = queue.get()` has stored its item.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from opcode import opmap
from types import FrameType

from vthreads._config import FREE_THREADED
from vthreads._cpython import capi
from vthreads._cpython.exception_tables import target_at
from vthreads._cpython.patching import original, replace
from vthreads._cpython.sections import atomic, atomic_step, get_ident, is_atomic_at, register_thread

Handler = Callable[[int, FrameType | None], object]

_set_in_c, _get_in_c = original(_signal.signal), original(_signal.getsignal)
_add_pending_call = capi.function(
    "Py_AddPendingCall", ctypes.c_int, ctypes.c_void_p, ctypes.py_object
)
_IS_TRUE = capi.address_of(ctypes.pythonapi["PyObject_IsTrue"])
_sigaction = ctypes.CDLL(None)["sigaction"]
_getframe = original(sys._getframe)
_HAS_STRAY_JUMPS = sys.version_info[:2] in ((3, 13), (3, 14))
_MOST_JUMPS_PASSED = 320  # CPython repeats a pending call 32 times at each point.
_main_idents = {threading.main_thread().ident}


def is_main_thread() -> bool:
    """Whether this OS thread is the one that runs signal handlers."""
    return get_ident() in _main_idents


@atomic
def _is_at_stray_jump(frame: FrameType) -> bool:
    """Whether `frame` is about to jump back into a `try` block from outside any."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    if code[offset] != opmap["JUMP_BACKWARD"]:
        return False
    high_byte = code[offset - 1] if code[offset - 2] == opmap["EXTENDED_ARG"] else 0
    target = offset + 4 - 2 * (256 * high_byte + code[offset + 1])
    return target_at(frame.f_code, offset) is None and target_at(frame.f_code, target) is not None


class _Deferred:
    """Calls that the main thread owes, oldest first. Each is given the frame that it interrupts."""

    def __init__(self) -> None:
        self.calls: deque[Callable[[FrameType | None], object]] = deque()
        self.is_scheduled = False
        self._jumps_passed = 0

    @atomic_step
    def add(self, call: Callable[[FrameType | None], object]) -> None:
        self.calls.append(call)
        self._schedule()

    # This is a subscript, because CPython looks for pending calls after each call. From 3.13, if it
    # looks while one is in progress, it forgets that another has been added.
    __getitem__ = staticmethod(partial(_add_pending_call, _IS_TRUE))

    @atomic_step
    def _schedule(self) -> None:
        if self.calls and not self.is_scheduled:
            self.is_scheduled = True
            self.is_scheduled = self[self] == 0
        elif self.calls and FREE_THREADED:
            # Just after a pending call has raised, any thread may clear the main thread's reminder
            # of the next one. Adding a call that does nothing sets the reminder again.
            self[False]

    @atomic_step
    def run(self, frame: FrameType | None) -> None:
        try:
            while self.calls and not is_atomic_at(frame) and not self._passes_over(frame):
                self._jumps_passed = 0
                self.calls.popleft()(frame)
        finally:
            self._schedule()

    @atomic_step
    def _passes_over(self, frame: FrameType | None) -> bool:
        """Python 3.13 and 3.14 leave some loops' backward jumps out of the `try` block around them.

        The first point after a section is often that jump, so a better one is awaited for a while.
        """
        if not _HAS_STRAY_JUMPS or frame is None:
            return False
        self._jumps_passed += 1
        return self._jumps_passed < _MOST_JUMPS_PASSED and _is_at_stray_jump(frame)

    @atomic_step
    def __bool__(self) -> bool:
        """The pending call. CPython raises its exception in the code that it has interrupted."""
        self.is_scheduled = False
        self.run(_getframe().f_back)
        return False


_deferred = _Deferred()
capi.incref(_deferred)  # A pending call holds no reference.


@atomic_step
def _raise(error: BaseException, frame: FrameType | None) -> None:
    raise error


@atomic_step
def raise_after_section(error: BaseException) -> None:
    """On the main thread: have `error` raised as soon as the present section has ended."""
    _deferred.add(partial(_raise, error))


def ask_main_thread(call: Callable[[FrameType | None], object]) -> None:
    """From any thread: have the main one make a call when it next runs code outside a section."""
    if call not in _deferred.calls.copy():
        _deferred.add(call)


def run_deferred() -> None:
    """Before the main thread blocks. CPython runs no pending call while another is in progress."""
    if _deferred.calls:
        _deferred.run(_getframe(1))


class _Guard:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    @atomic_step
    def __call__(self, number: int, frame: FrameType | None, /) -> None:
        _deferred.calls.append(partial(self.handler, number))
        _deferred.run(frame)


def _unguarded(handler: object) -> object:
    return handler.handler if type(handler) is _Guard else handler


def _set_handler(number: int, handler: object, /) -> object:
    return _unguarded(_set_in_c(number, _Guard(handler) if callable(handler) else handler))


def _guard_existing_handlers(frame: FrameType | None = None) -> None:
    for number in _signal.valid_signals():
        handler = _get_in_c(number)
        if callable(handler) and type(handler) is not _Guard:
            # Setting a handler would undo `siginterrupt`, and any handler that C has put in front.
            action = ctypes.create_string_buffer(512)
            _sigaction(number, None, action)
            _set_in_c(number, _Guard(handler))
            _sigaction(number, action, None)
    register_thread()


def install() -> None:
    global _main_idents
    _main_idents = {threading.main_thread().ident}  # The process may have forked since the import.
    replace(_signal, "signal", _set_handler)
    replace(_signal, "getsignal", lambda number: _unguarded(_get_in_c(number)))
    if is_main_thread():
        _guard_existing_handlers()
    else:  # Only the main thread can set a handler.
        ask_main_thread(_guard_existing_handlers)


def after_fork() -> None:
    """The thread that forked is now the main one. It does not get its parent's signals."""
    global _main_idents
    _main_idents = {get_ident()}
    _deferred.calls.clear()


def add_main_thread() -> None:
    """After a thread has forked as its shadow, it goes on as that and as its caller by turns."""
    _main_idents.add(get_ident())
