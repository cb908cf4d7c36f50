"""CPython's C API through ctypes, with prototypes that no other user of ctypes can disturb."""

import ctypes
from collections.abc import Callable
from typing import Any

from vthreads._config import FREE_THREADED

WORD = ctypes.sizeof(ctypes.c_void_p)
HEADER = object.__basicsize__  # An object's own fields start here.
_POINTER, _OBJECT = ctypes.c_void_p, ctypes.py_object


def function(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def address_of(c_function: object) -> int:
    return ctypes.cast(c_function, _POINTER).value or 0  # type: ignore[arg-type]


def memory(address: int, size: int) -> memoryview:
    """A writable view of raw memory. Indexing it runs no bytecode and keeps the GIL."""
    return _ALL_BYTES[address - 1 : address - 1 + size]


def words(address: int, count: int) -> memoryview:
    return memory(address, count * WORD).cast("P")


_from_memory = function(
    "PyMemoryView_FromMemory", _OBJECT, _POINTER, ctypes.c_ssize_t, ctypes.c_int
)
_ALL_BYTES: memoryview = _from_memory(1, 1 << 60, 0x200)  # The flag is PyBUF_WRITE.
ALL_WORDS = words(WORD, 1 << 53)  # Word n - 1 is at address n * WORD.
incref = function("Py_IncRef", None, _OBJECT)
decref = function("Py_DecRef", None, _POINTER)
object_at = function("Py_NewRef", _OBJECT, _POINTER)
enter_tracing = function("PyThreadState_EnterTracing", None, _POINTER)
leave_tracing = function("PyThreadState_LeaveTracing", None, _POINTER)
current_thread_state: Callable[[], int] = function("PyThreadState_Get", _POINTER)


def method_definition(name: str, flags: int) -> object:
    """A `PyMethodDef` for a function of the C API, with these `METH_` flags. It is never freed."""
    text = ctypes.create_string_buffer(name.encode())
    definition = (_POINTER * 4)(ctypes.addressof(text), address_of(ctypes.pythonapi[name]), flags)
    incref((text, definition))
    return definition


def as_built_in(name: str, flags: int, first_argument: object) -> Callable[..., Any]:
    make = function("PyCMethod_New", _OBJECT, _POINTER, _OBJECT, _POINTER, _POINTER)
    made: Callable[..., Any] = make(method_definition(name, flags), first_argument, None, None)
    return made


if FREE_THREADED:
    # The views of a buffer are counted without a lock, and all are released when the count is 0.
    # Every OS thread slices this one, so its count is put far beyond what lost updates could reach.
    incref(_ALL_BYTES)
    _managed_buffer = words(id(_ALL_BYTES) + HEADER, 2)[1]
    words(_managed_buffer + HEADER, 2)[1] += 1 << 60
