"""Private fields and arguments of the stdlib's C objects."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from vthreads._cpython import capi

_NO_ARGUMENTS = 4
_new_method = capi.function(
    "PyDescr_NewMethod", ctypes.py_object, ctypes.py_object, ctypes.c_void_p
)
# This is `id` without its audit event, on which a hook that makes a patched call would recurse.
id_of: Callable[[object], int] = _new_method(
    object, capi.method_definition("PyLong_FromVoidPtr", _NO_ARGUMENTS)
)


def set_owner(rlock: object, ident: int) -> None:
    """Give a C `RLock` to another OS thread, since only its owner may release it."""
    capi.words(id_of(rlock) + capi.HEADER, 2)[1] = ident


def registered_in(poller: object) -> dict[int, int]:
    """A copy of a `select.poll` object's events by descriptor, which are its first field."""
    return dict(capi.object_at(capi.words(id_of(poller) + capi.HEADER, 1)[0]))


class SemaphoreFields(ctypes.Structure):
    """A `_multiprocessing.SemLock`. C takes `owner` for the ident of an OS thread."""

    _fields_ = (
        ("handle", ctypes.c_void_p),
        ("owner", ctypes.c_ulong),
        ("count", ctypes.c_int),
        ("maxvalue", ctypes.c_int),
        ("kind", ctypes.c_int),
    )


def fields_of(semaphore: Any) -> SemaphoreFields:
    fields = SemaphoreFields.from_address(id_of(semaphore) + capi.HEADER)
    if (fields.maxvalue, fields.kind) != (semaphore.maxvalue, semaphore.kind):
        raise RuntimeError("vthreads does not know this Python's SemLock layout")
    return fields


def child_may_inherit(fd: int, arguments: Sequence[Any]) -> bool:
    """Whether `_posixsubprocess.fork_exec(*arguments)` may leave `fd` open in the child."""
    if len(arguments) < 12:
        return True
    close_others, kept, standard_streams = arguments[2], arguments[3], arguments[6:12]
    return not close_others or fd in kept or fd in standard_streams
