"""A wait queue: waiters in the order of their arrival. Any thread may use it without a lock."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from vthreads._core.waiter import Waiter
from vthreads._os.sections import atomic_step

T = TypeVar("T")


class WaitQueue(deque[Waiter]):
    __slots__ = ()

    @atomic_step
    def wake_one(self) -> None:
        with contextlib.suppress(IndexError):
            while not self.popleft().wake():
                pass

    @atomic_step
    def wake_all(self) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(len(self)):
                self.popleft().wake()

    @atomic_step
    def discard(self, waiter: Waiter) -> None:
        # Without the GIL a search can be disturbed; the spent waiter is then skipped when reached.
        with contextlib.suppress(ValueError, IndexError, RuntimeError):
            self.remove(waiter)


class SideTable(dict[int, T], Generic[T]):
    """Extra state for C objects that have no room for it, by `id`, for as long as they live."""

    @atomic_step
    def __init__(self) -> None:
        self._references: dict[int, object] = {}

    @atomic_step
    def ensure(self, owner: object, make: Callable[[], T]) -> T:
        key = id(owner)
        if key not in self:
            self._references[key] = weakref.ref(owner, lambda _: self._forget(key))
            return self.setdefault(key, make())
        return self[key]

    @atomic_step
    def _forget(self, key: int) -> None:
        self.pop(key, None)
        self._references.pop(key, None)
