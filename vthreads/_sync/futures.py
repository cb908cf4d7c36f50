"""A future whose waits park a virtual thread even when the stdlib is not patched."""

import concurrent.futures
import threading
from typing import TypeVar

from vthreads._sync.condition import Condition
from vthreads._sync.lock import Lock

T = TypeVar("T")


class _Event(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self._cond = Condition(Lock())


class _Watchers(list["concurrent.futures._base._Waiter"]):
    """Where `wait` and `as_completed` register, each with an event and a lock of its own.

    They hold all their futures' locks meanwhile and have yet to use either, so both can be swapped.
    """

    __slots__ = ()

    def append(self, watcher: "concurrent.futures._base._Waiter") -> None:
        if not isinstance(watcher.event, _Event):
            vars(watcher).update(event=_Event(), lock=Lock())
        super().append(watcher)


class ParkingFuture(concurrent.futures.Future[T]):
    def __init__(self) -> None:
        super().__init__()
        self._condition = Condition()
        self._waiters = _Watchers()
