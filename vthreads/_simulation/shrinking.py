"""Making a failing schedule simpler: as few departures from the fair order as still show the bug.

Departures are dropped for as long as the failure stays. That can end far from the best, so other
schedules that fail in the same way are shrunk too.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator

from vthreads._simulation import seeds
from vthreads._simulation.clock import real_monotonic
from vthreads._simulation.run import Run
from vthreads._simulation.strategies import Departures

_MOST_RUNS, _LONGEST = 400, 10.0  # Shrinking stops after so many runs, or seconds.
_EVERY_START = 4  # A stretch this short is tried at each offset.


def _kind_of(failure: BaseException | None) -> object:
    """What two failures have in common if they show the same bug."""
    frames = traceback.walk_tb(None if failure is None else failure.__traceback__)
    return type(failure), [(frame.f_code, line) for frame, line in frames][-1:]


def _smaller(departures: Departures) -> Iterator[Departures]:
    """The schedule without each stretch of its departures, from the longest stretches down."""
    items = list(departures.items())
    length = len(items)
    while length:
        step = 1 if length <= _EVERY_START else length
        for start in reversed(range(0, len(items) - length + 1, step)):
            yield dict(items[:start] + items[start + length :])
        length = length // 2 if length > 2 * _EVERY_START else length - 1


class Shrinker:
    def __init__(self, run: Callable[[int], Run], failure: BaseException) -> None:
        """`run(seed)` runs the program."""
        self._run, self._kind = run, _kind_of(failure)
        self._runs = 0
        self._deadline = real_monotonic() + _LONGEST

    def failing_run(self, seed: int) -> Run | None:
        """The run of `seed`, if it fails in the same way."""
        self._runs += 1
        run = self._run(seed)
        return run if _kind_of(run.failure) == self._kind else None

    def _is_spent(self) -> bool:
        return self._runs >= _MOST_RUNS or real_monotonic() > self._deadline

    def _drop_departures(self, best: Departures) -> Departures:
        tries = _smaller(best)
        while not self._is_spent() and (departures := next(tries, None)) is not None:
            if run := self.failing_run(seeds.listing(departures)):
                best = run.schedule.departures
                tries = _smaller(best)
        return best

    def shrink(self, departures: Departures, other_seeds: Iterable[int]) -> Departures:
        best = self._drop_departures(departures)
        for seed in other_seeds:
            if len(best) <= 1 or self._is_spent():
                break
            if run := self.failing_run(seed):
                best = min(best, self._drop_departures(run.schedule.departures), key=len)
        return best
