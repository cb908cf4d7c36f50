"""Taking objects off the garbage collector's lists, and putting them back. It needs the GIL."""

import ctypes
from collections.abc import Iterable
from gc import is_tracked
from itertools import filterfalse

from vthreads._cpython import capi, interpreter

__all__ = ["is_tracked", "referents", "track", "untrack"]

_track = capi.function("PyObject_GC_Track", None, ctypes.py_object)
_untrack = capi.function("PyObject_GC_UnTrack", None, ctypes.py_object)
_get_slot = capi.function("PyType_GetSlot", ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
_TRAVERSE = 71  # This is `Py_tp_traverse`.
_Visit = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
_Traverse = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _Visit, ctypes.c_void_p)


def untrack(*containers: object) -> None:
    """What an untracked object refers to counts as reachable."""
    list(map(_untrack, _boxed(containers)))


def track(*containers: object) -> None:
    """Tracking an object twice is fatal, so the test and the change are one call into C."""
    list(map(_track, _boxed(filterfalse(is_tracked, containers))))


def referents(container: object) -> list[object]:
    """As `gc.get_referents`, which passes over a greenlet that has started."""
    found: list[object] = []
    visit = _Visit(lambda each, _: found.append(each) or 0)  # type: ignore[func-returns-value]
    with interpreter.world_stopped():
        _Traverse(_get_slot(type(container), _TRAVERSE))(container, visit, None)
    return found


def _boxed(objects: Iterable[object]) -> Iterable[object]:
    """ctypes would otherwise ask each object for its `__class__`, which may run users' code."""
    return map(ctypes.py_object, objects)
