"""Interrupts in calls through ctypes, where there are no gates.

Such a call keeps its carrier however long it takes. Moving it to another OS thread would change
its C thread-locals, so it stays. But a function whose last call was slow passes a checkpoint first,
as though it left the carrier. A loop of such calls therefore ends at its deadline.
"""

import _ctypes

from vthreads._core import checkpoint, current_host, is_clean_up
from vthreads._cpython import patching
from vthreads._io.files.pace import SLOW
from vthreads._os.unpatched import monotonic

_call_in_c = _ctypes.CFuncPtr.__call__
_MOST_REMEMBERED = 1024
# This holds the name of each function whose last call was slow, or its prototype if it has no name.
_slow: set[object] = set()


def _key_of(function: object) -> object:
    return getattr(function, "__name__", None) or type(function)


def _call(function: _ctypes.CFuncPtr, /, *args: object, **kwargs: object) -> object:
    was_slow = bool(_slow) and (key := _key_of(function)) in _slow
    if was_slow and not (isinstance(key, str) and is_clean_up(key)):
        host = current_host()
        if host.task.virtual:
            checkpoint(host.task)
    began = monotonic()
    result = _call_in_c(function, *args, **kwargs)
    if monotonic() - began > SLOW:
        if len(_slow) >= _MOST_REMEMBERED:
            _slow.clear()
        _slow.add(_key_of(function))
    elif was_slow:
        _slow.discard(key)
    return result


def add_checkpoints(kind: type) -> None:
    """`kind` is a class of foreign functions. One with a `__call__` of its own is left alone."""
    if kind.__call__ is _call_in_c:
        patching.rebind(kind, "__call__", _call)
