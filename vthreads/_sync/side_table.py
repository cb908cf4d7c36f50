"""Extra state for C objects that have no room for it."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from vthreads._core import atomic
from vthreads._cpython.objects import id_of

T = TypeVar("T")


class SideTable(dict[int, T], Generic[T]):
    """Its keys are the objects' ids, and each entry lasts as long as its object."""

    def __init__(self) -> None:
        self._references: dict[int, object] = {}

    @atomic
    def ensure(self, owner: object, make: Callable[[], T]) -> T:
        key = id_of(owner)
        if key not in self:
            self._references[key] = weakref.ref(owner, partial(self._forget, key))
            return self.setdefault(key, make())
        return self[key]

    @atomic
    def _forget(self, key: int, reference: object) -> None:
        self.pop(key, None)
        self._references.pop(key, None)
