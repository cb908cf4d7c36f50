"""`threading.Condition.wait` on a waiter. The rest of the stdlib's class works as it is.

`notify` calls `release` on each waiter, and moves on to the next if that raises. A waiter that has
timed out or been interrupted does raise, so a notification is never spent on a thread that leaves.
"""

import threading
from time import monotonic
from typing import Any

from vthreads._core.alarms import Shield
from vthreads._core.host import hosts
from vthreads._core.waiter import Waiter
from vthreads._os.native import get_ident
from vthreads._os.sections import atomic_step
from vthreads._sync.lock import Lock, RLock, deadline_of


@atomic_step
def wait(self: Any, timeout: float | None = None) -> bool:
    if not self._is_owned():
        raise RuntimeError("cannot wait on un-acquired lock")
    deadline = None
    if timeout is not None:
        deadline = deadline_of(True, timeout) if timeout > 0 else monotonic()
    waiter = Waiter(hosts[get_ident()], self)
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

    @atomic_step
    def __init__(self, lock: Lock | RLock | None = None) -> None:
        super().__init__(lock or RLock())  # type: ignore[arg-type]

    wait = wait
