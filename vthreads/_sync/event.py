"""`threading.Event.set` and `clear`, on the condition's lock and waiters but not its methods.

If the lock is busy, or is from before patching, the stdlib's methods do the work. `wait` is always
the stdlib's, so that a thread dump shows its frame.
"""

import threading
from typing import Protocol

from vthreads._core import atomic, current_task
from vthreads._sync.condition import Fields, wake_first
from vthreads._sync.lock import Lock

_set, _clear = threading.Event.set, threading.Event.clear
_Condition: type = threading.Condition


class _Event(Protocol):
    _cond: Fields
    _flag: bool


def _change(event: _Event, flag: bool) -> bool:
    """Return False if the stdlib must do it."""
    condition = event._cond
    if type(condition) is not _Condition or type(lock := condition._lock) is not Lock:
        return False
    if not lock._take(current_task()):
        return False
    try:
        event._flag = flag
        while flag and condition._waiters:
            wake_first(condition._waiters)
    finally:
        lock.release()
    return True


@atomic
def set(self: _Event) -> None:
    if not _change(self, True):
        _set(self)  # type: ignore[arg-type]


@atomic
def clear(self: _Event) -> None:
    if not _change(self, False):
        _clear(self)  # type: ignore[arg-type]
