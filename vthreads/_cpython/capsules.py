"""The pointers that modules offer to C extensions in capsules."""

import ctypes
from collections.abc import Iterable, Iterator

from vthreads._cpython import capi

_name_of = capi.function("PyCapsule_GetName", ctypes.c_void_p, ctypes.py_object)
_pointer_in = capi.function(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)
_CAPSULE = capi.object_at(capi.address_of(ctypes.pythonapi["PyCapsule_Type"]))


def pointers_among(objects: Iterable[object]) -> Iterator[int]:
    return (_pointer_in(each, _name_of(each)) for each in objects if type(each) is _CAPSULE)
