"""Futures whose waits park a virtual thread even when the stdlib is not patched."""

import concurrent.futures
import threading
from typing import Any, TypeVar

from vthreads._core import atomic, atomic_step
from vthreads._sync.condition import Condition
from vthreads._sync.lock import Lock

T = TypeVar("T")


class _Event(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self._cond = Condition(Lock())


class _Watchers(list[Any]):
    """Where `wait` and `as_completed` register, each with an event and a lock of its own.

    They hold all their futures' locks meanwhile and have yet to use either, so both can be swapped.
    """

    __slots__ = ()

    def append(self, watcher: Any) -> None:
        if not isinstance(watcher.event, _Event):
            watcher.event, watcher.lock = _Event(), Lock()
        super().append(watcher)


class Future(concurrent.futures.Future[T]):
    """Holds its call until that is taken, once, to be run or cancelled."""

    def __init__(self, call: tuple[Any, ...]) -> None:
        super().__init__()
        self._condition = Condition()
        self._waiters = _Watchers()
        self._call = [call]

    @atomic
    def _take_call(self) -> tuple[Any, ...] | None:
        """Return None if there is nothing to run."""
        try:
            call = self._call.pop()
        except IndexError:
            return None
        return call if self.set_running_or_notify_cancel() else None

    @atomic_step
    def cancel(self) -> bool:
        try:
            return super().cancel()
        finally:
            if self.cancelled():
                self._take_call()  # `wait` and `as_completed` hear now, not when its turn comes.

    def _wait(self) -> None:
        with self._condition:
            self._condition.wait_for(self.done)
