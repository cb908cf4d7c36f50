"""Taking objects off the garbage collector's lists, and putting them back. It needs the GIL."""

import ctypes
from collections.abc import Iterable
from gc import is_tracked
from itertools import filterfalse

from vthreads._cpython import capi

__all__ = ["is_tracked", "track", "untrack"]

_track = capi.function("PyObject_GC_Track", None, ctypes.py_object)
_untrack = capi.function("PyObject_GC_UnTrack", None, ctypes.py_object)


def untrack(*containers: object) -> None:
    """What an untracked object refers to counts as reachable."""
    list(map(_untrack, _boxed(containers)))


def track(*containers: object) -> None:
    """Tracking an object twice is fatal, so the test and the change are one call into C."""
    list(map(_track, _boxed(filterfalse(is_tracked, containers))))


def _boxed(objects: Iterable[object]) -> Iterable[object]:
    """ctypes would otherwise ask each object for its `__class__`, which may run users' code."""
    return map(ctypes.py_object, objects)
