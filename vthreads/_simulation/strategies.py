"""Ways of choosing the next thread. Each is a pure function of its seed and of the run so far.

The usual choice is the fair one: a thread goes on until it waits, and then the one that has been
runnable for longest has its turn. Any schedule is a list of departures from that.
"""

from collections import Counter
from collections.abc import Collection, Hashable
from random import Random
from typing import NamedTuple


class Position(NamedTuple):
    """A moment in one thread's life, which does not depend on how far the others have come."""

    thread: int
    lines: int  # The thread has reached so many lines of users' code.
    choices: int  # So many choices have been made since it reached the last one.


Departures = dict[Position, int]  # The thread to run at each of these, in place of the usual one.


class Strategy:
    """The fair order. Threads are known by their numbers."""

    def choose(self, usual: int, others: Collection[int], at: Position, site: Hashable) -> int:
        """`others` are the rest of the runnable threads. `site` is None unless `usual` is running,
        and then names its place in the code."""
        return usual

    def demote(self, thread: int) -> None:
        """The thread has yielded, or has had a long turn, and may be waiting for another."""


class Replay(Strategy):
    def __init__(self, departures: Departures) -> None:
        self._departures = departures

    def choose(self, usual: int, others: Collection[int], at: Position, site: Hashable) -> int:
        wanted = self._departures.get(at, usual)
        return wanted if wanted in others else usual


class Priorities(Strategy):
    """Probabilistic concurrency testing (PCT), by Burckhardt, Kothari, Musuvathi and Nagarakatte.

    The runnable thread of highest priority runs. Priorities are random, and at `depth - 1` random
    choices the leader drops to the bottom. With n threads and k choices, one run finds a bug that
    needs `depth` orderings with a chance of at least 1 / (n * k ** (depth - 1)).
    """

    def __init__(self, random: Random, depth: int, choices: int) -> None:
        self._random = random.random
        self._drops = {int(random.random() * choices) for _ in range(depth - 1)}
        self._priorities: dict[int, float] = {}
        self._made = self._lowest = 0

    def _priority(self, thread: int) -> float:
        if thread not in self._priorities:
            self._priorities[thread] = self._random()
        return self._priorities[thread]

    def choose(self, usual: int, others: Collection[int], at: Position, site: Hashable) -> int:
        if self._made in self._drops:
            self.demote(max(usual, *others, key=self._priority))
        self._made += 1
        return max(usual, *others, key=self._priority)

    def demote(self, thread: int) -> None:
        self._lowest -= 1
        self._priorities[thread] = self._lowest


class Ambush(Priorities):
    """It picks places in the code at random, and holds back each thread that first reaches one.

    So it finds bugs that need many threads at the same place, such as a ring of locks.
    """

    def __init__(self, random: Random) -> None:
        super().__init__(random, 1, 0)
        self._density = 0.05 + 0.25 * random.random()
        self._caught: dict[Hashable, set[int] | None] = {}  # It is None for a place with no ambush.

    def choose(self, usual: int, others: Collection[int], at: Position, site: Hashable) -> int:
        if site is None:
            if self._random() < self._density * 2:  # It will be slow to act on its wake-up.
                self.demote(at.thread)
        else:
            if site not in self._caught:
                self._caught[site] = set() if self._random() < self._density else None
            caught = self._caught[site]
            if caught is not None and usual not in caught:
                caught.add(usual)
                self.demote(usual)
        return super().choose(usual, others, at, site)


class RandomWalk(Strategy):
    """It switches at random, and less often at a place the more often a thread has been there.

    So it reaches bugs that need many switches, and a long loop does not use up its chances.
    """

    def __init__(self, random: Random) -> None:
        self._random = random.random
        self._eagerness = 0.1 + 0.5 * random.random()
        self._visits: Counter[Hashable] = Counter()

    def choose(self, usual: int, others: Collection[int], at: Position, site: Hashable) -> int:
        if site is None:
            candidates = [usual, *others]
        else:
            self._visits[at.thread, site] += 1
            if self._random() * self._visits[at.thread, site] >= self._eagerness:
                return usual
            candidates = list(others)
        return candidates[int(self._random() * len(candidates))]
