"""Slots: a bound on how many things run at once, with a queue in which waiting costs no thread.

There is no lock. Whoever adds a claim or frees a slot looks afterwards for a pair to match, so of
two that race, one sees the other.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable

from vthreads._core import atomic

Claim = Callable[[], bool]  # It is given a slot, and returns False if it has no use for it.


def check_count(name: str, count: object, least: int, allows_none: bool = True) -> None:
    if count is None and allows_none:
        return
    or_none = ", or None" if allows_none else ""
    message = f"{name} is {count!r}; give a whole number from {least} up{or_none}."
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(message)
    if count < least:
        raise ValueError(message)


class Slots:
    __slots__ = ("_claims", "_freed", "_limit", "_made")

    def __init__(self, limit: int) -> None:
        self._limit: float = limit
        self._made = itertools.count()  # Slots are made on demand, since a limit may be huge.
        self._freed: list[None] = []
        self._claims: deque[Claim] = deque()

    def _take(self) -> bool:
        try:
            self._freed.pop()
        except IndexError:
            return next(self._made) < self._limit
        return True

    def take(self) -> bool:
        """Take a slot, if one is free and nobody is queued for it."""
        return not self._claims and self._take()

    @atomic
    def enqueue(self, claim: Claim) -> None:
        """Have `claim` called in its turn, by whichever thread finds it a slot."""
        self._claims.append(claim)
        self._match()

    @atomic
    def release(self) -> None:
        self._freed.append(None)
        self._match()

    @atomic
    def lift(self) -> None:
        """End the bound, and so call every claim."""
        self._limit = math.inf
        self._match()

    def _match(self) -> None:
        while self._claims and self._take():
            used = False
            try:
                claim = self._claims.popleft()
            except IndexError:
                pass
            else:
                used = claim()
            finally:
                if not used:  # A claim may also raise, and a lost slot could hang the queue.
                    self._freed.append(None)
