"""`queue.Queue.put` and `get`, which work unpatched but are not atomic, and cost twice as much.

The short paths take the same mutex, call the same hooks and wake the same conditions. A subclass
gets the stdlib's methods, so that its own hooks can be traced and preempted like any other code.
"""

import queue
import threading
from typing import Any

from vthreads._core import Waiter, atomic, atomic_step, current_host, current_task
from vthreads._cpython.patching import replace
from vthreads._sync.condition import wake_first, withdraw
from vthreads._sync.lock import Lock

_CAN_SHUT_DOWN = hasattr(queue, "ShutDown")
_STANDARD = (queue.Queue, queue.LifoQueue, queue.PriorityQueue)
_Condition: Any = threading.Condition
_stdlib_put, _stdlib_get = queue.Queue.put, queue.Queue.get


@atomic
def _put(self: Any, item: object, block: bool, timeout: float | None) -> None:
    not_empty = self.not_empty
    is_plain = type(not_empty) is _Condition and type(mutex := not_empty._lock) is Lock
    if is_plain and mutex._take(current_task()):
        try:
            if not (_CAN_SHUT_DOWN and self.is_shutdown) and (
                self.maxsize <= 0 or (timeout is None and self._qsize() < self.maxsize)
            ):
                self._put(item)
                self.unfinished_tasks += 1
                if not_empty._waiters:
                    wake_first(not_empty._waiters)
                return
        finally:
            mutex.release()
    _stdlib_put(self, item, block, timeout)


@atomic
def _get(self: Any, block: bool, timeout: float | None) -> object:
    not_empty = self.not_empty
    if timeout is None and type(not_empty) is _Condition and type(mutex := not_empty._lock) is Lock:
        host = current_host()
        held = mutex._take(host.task)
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
                mutex.release()
            try:
                waiter.wait()
            except BaseException:
                withdraw(not_empty, waiter)
                raise
            if not mutex._take(host.task):
                mutex._acquire_regardless()
    return _stdlib_get(self, block, timeout)


@atomic_step
def put(self: Any, item: object, block: bool = True, timeout: float | None = None) -> None:
    (_put if type(self) in _STANDARD else _stdlib_put)(self, item, block, timeout)


@atomic_step
def get(self: Any, block: bool = True, timeout: float | None = None) -> object:
    return (_get if type(self) in _STANDARD else _stdlib_get)(self, block, timeout)


def install() -> None:
    replace(queue.Queue, "put", put)
    replace(queue.Queue, "get", get)
