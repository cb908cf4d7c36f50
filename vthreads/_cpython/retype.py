"""Giving one instance of a C type other methods, and taking them back, where `__class__` cannot."""

import ctypes
import functools
from typing import Any

from vthreads._cpython import capi

_FLAGS, _ITERNEXT = 19, 26  # words of PyTypeObject
_HEAP_TYPE, _HAS_VECTORCALL, _METHOD_DESCRIPTOR = 1 << 9, 1 << 11, 1 << 17


def _fields(kind: type) -> memoryview:
    fields = capi.words(id(kind) + capi.HEADER, _ITERNEXT + 1)
    if fields[_FLAGS] != kind.__flags__:
        raise RuntimeError("vthreads does not know this Python's type layout")
    return fields


def iteration_of(kind: type) -> int:
    """The address of the C function that `for` and `next` call."""
    return _fields(kind)[_ITERNEXT]


def set_iteration(kind: type, address: int) -> None:
    """Change what `for` and `next` call, and leave `__next__` as it is."""
    _fields(kind)[_ITERNEXT] = address


def direct_method(direct: Any, bound: Any) -> Any:
    """A method that is `direct` in `x.method()`, and `bound` when it is kept to be called later."""

    def bind(self: object, instance: object, owner: type | None = None) -> Any:
        return bound.__get__(instance, owner)

    kind = type("method", (functools.partial,), {"__get__": bind})
    _fields(kind)[_FLAGS] |= _HAS_VECTORCALL | _METHOD_DESCRIPTOR
    return kind(direct)


def set_type(instance: object, kind: type) -> None:
    """`kind` has the layout of the present type. Callers take turns on one instance."""
    old = type(instance)
    if kind.__flags__ & _HEAP_TYPE:
        capi.incref(kind)
    ctypes.c_void_p.from_address(id(instance) + capi.HEADER - capi.WORD).value = id(kind)
    if old.__flags__ & _HEAP_TYPE:
        capi.decref(id(old))
