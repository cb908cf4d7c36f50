"""Short cuts through `queue.Queue.put` and `get`, which work unpatched but at twice the cost.

They take the same mutex, call the same hooks and wake the same conditions, with the uncontended
steps of the lock and the condition written out. Any other case goes to the stdlib's method.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any

from vthreads._core.host import hosts
from vthreads._core.waiter import Waiter
from vthreads._os.native import get_ident
from vthreads._os.patching import wrap
from vthreads._os.sections import atomic_step
from vthreads._sync.lock import Lock

_CAN_SHUT_DOWN = hasattr(queue, "ShutDown")
_Condition: Any = threading.Condition


@atomic_step
def _put(general: Callable[..., None]) -> Callable[..., None]:
    @atomic_step
    def put(self: Any, item: Any, block: bool = True, timeout: float | None = None) -> None:
        not_empty = self.not_empty
        if type(not_empty) is _Condition and type(mutex := not_empty._lock) is Lock:
            state, ident = mutex._state, hosts[get_ident()].task.ident
            if 0 not in state and state.setdefault(0, ident) is ident:
                try:
                    if not (_CAN_SHUT_DOWN and self.is_shutdown) and (
                        self.maxsize <= 0 or (timeout is None and self._qsize() < self.maxsize)
                    ):
                        self._put(item)
                        self.unfinished_tasks += 1
                        consumers = not_empty._waiters
                        while consumers:
                            if consumers.popleft().wake():
                                break
                        return
                finally:
                    del state[0]
                    if mutex._waiters:
                        mutex._wake_next()
        general(self, item, block, timeout)

    return put


@atomic_step
def _get(general: Callable[..., Any]) -> Callable[..., Any]:
    @atomic_step
    def get(self: Any, block: bool = True, timeout: float | None = None) -> Any:
        not_empty: Any = self.not_empty
        if (
            timeout is None
            and type(not_empty) is _Condition
            and type(mutex := not_empty._lock) is Lock
        ):
            host = hosts[get_ident()]
            state, ident = mutex._state, host.task.ident
            held = 0 not in state and state.setdefault(0, ident) is ident
            while held:
                try:
                    if self._qsize():
                        item = self._get()
                        if self.not_full._waiters:
                            self.not_full.notify()
                        return item
                    if not block or (_CAN_SHUT_DOWN and self.is_shutdown):
                        break
                    waiter = Waiter(host, not_empty)
                    not_empty._waiters.append(waiter)
                finally:
                    del state[0]
                    if mutex._waiters:
                        mutex._wake_next()
                try:
                    waiter.wait()
                except BaseException:
                    _withdraw(not_empty, waiter)
                    raise
                if 0 in state or state.setdefault(0, ident) is not ident:
                    mutex._acquire_shielded()
        return general(self, block, timeout)

    return get


@atomic_step
def _withdraw(condition: Any, waiter: Waiter) -> None:
    condition._lock._acquire_shielded()
    try:
        if waiter in condition._waiters:
            condition._waiters.remove(waiter)
    finally:
        condition._lock.release()


@atomic_step
def install() -> None:
    wrap(queue.Queue, "put", _put)
    wrap(queue.Queue, "get", _get)
