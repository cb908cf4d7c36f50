"""`threading.Condition.wait` on a waiter. The rest of the stdlib's class works as it is.

`notify` calls `release` on each waiter, and moves on to the next if that raises. A waiter that has
timed out or been interrupted does raise, so a notification is never spent on a thread that leaves.
"""

import threading
from typing import Any

from vthreads._core import Shield, Waiter, atomic, current_host
from vthreads._os.unpatched import monotonic
from vthreads._sync.lock import Lock, RLock, deadline_of


@atomic
def wait(self: Any, timeout: float | None = None) -> bool:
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
        if not woken and waiter in self._waiters:
            self._waiters.remove(waiter)
    return woken


class Condition(threading.Condition):
    """A condition that parks whether or not the stdlib is patched."""

    def __init__(self, lock: Lock | RLock | None = None) -> None:
        super().__init__(lock or RLock())  # type: ignore[arg-type]

    wait = wait
