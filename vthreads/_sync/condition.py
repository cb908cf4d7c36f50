"""`threading.Condition.wait` and `notify` on waiters. The rest of the stdlib's class is kept.

A notification is never spent on a waiter that has timed out or been interrupted.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from vthreads._core import ParkingLot, Shield, Waiter, atomic, current_host
from vthreads._os.unpatched import monotonic
from vthreads._sync.lock import Lock, RLock, deadline_of

discard_waiter: Callable[..., None] = ParkingLot.discard
_notify_any = threading.Condition.notify


class Fields(Protocol):
    """The private side of a `threading.Condition`."""

    _lock: Lock  # It may be any kind of lock, so look at its type first.
    _waiters: deque[Waiter]  # A wait that began before patching has a C lock here instead.

    def _is_owned(self) -> bool: ...

    def _release_save(self) -> object: ...

    def _acquire_restore(self, saved: object) -> None: ...


@atomic
def notify(self: Fields, n: int = 1) -> None:
    if type(self._lock) not in (Lock, RLock) or not self._is_owned():
        return _notify_any(self, n)  # type: ignore[arg-type]
    while self._waiters and n > 0:
        n -= self._waiters.popleft().wake()


@atomic
def wait(self: Fields, timeout: float | None = None) -> bool:
    if not self._is_owned():
        raise RuntimeError("cannot wait on un-acquired lock")
    deadline = None
    if timeout is not None:
        deadline = deadline_of(True, timeout) if timeout > 0 else monotonic()
    waiter = Waiter(current_host(), self)
    self._waiters.append(waiter)
    saved = self._release_save()
    woken = False
    try:
        woken = waiter.wait(deadline) is not None
    finally:
        if type(self._lock) in (Lock, RLock):
            self._acquire_restore(saved)
        else:
            with Shield():
                self._acquire_restore(saved)
        if not woken:
            discard_waiter(self._waiters, waiter)
    return woken


class Condition(threading.Condition):
    """A condition that parks whether or not the stdlib is patched."""

    def __init__(self, lock: Lock | RLock | None = None) -> None:
        super().__init__(lock or RLock())  # type: ignore[arg-type]

    wait = wait
