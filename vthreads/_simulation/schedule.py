"""One run's threads, which of them can run, and the record of the choices among them."""

from collections import OrderedDict
from collections.abc import Hashable
from types import CodeType

from vthreads._core import Task, Wait, name_of
from vthreads._simulation.limits import Computation
from vthreads._simulation.strategies import Departures, Position, Strategy

QUANTUM = 1000  # After so many choices the leading thread gives way, since it may be spinning.


class SimulatedThread:
    __slots__ = (
        "choices",
        "computation",
        "doomed",
        "lines",
        "name",
        "number",
        "readings",
        "task",
        "waiter",
        "work",
    )

    def __init__(self, task: Task, number: int) -> None:
        self.task = task
        self.number = number  # Threads count from 0, in the order of their starting.
        self.name = name_of(task.thread)
        self.work: CodeType | str = task.kind_of_work()
        self.lines = self.choices = 0  # These give its `Position`.
        self.waiter: Wait | None = None  # It unmounted for this wait.
        # These two are since it last waited.
        self.readings = 0
        self.computation: Computation | None = None
        self.doomed = False  # Its present or next wait raises `Unwind`.


class Schedule:
    def __init__(self, strategy: Strategy | None) -> None:
        self._strategy = strategy
        # These are by number, with the longest wait first. The running thread is not among them.
        self.runnable: OrderedDict[int, SimulatedThread] = OrderedDict()
        self.departures: Departures = {}
        self.choices = 0  # It counts those that had more than one thread to choose from.

    def give_way(self, thread: SimulatedThread) -> None:
        """The running thread is about to unmount, and can go on once others have had a turn."""
        self.runnable[thread.number] = thread
        if self._strategy is not None:
            self._strategy.demote(thread.number)

    def stop_exploring(self) -> None:
        """Keep to the fair order from now on."""
        self._strategy = None

    def take_next(self, last: SimulatedThread) -> SimulatedThread:
        """Remove and return the thread that is to follow `last`, which has unmounted."""
        runnable = self.runnable
        _, usual = runnable.popitem(last=False)
        if self._strategy is None or not runnable:
            return usual
        at, chosen = self._choose(self._strategy, last, usual.number, None)
        if self.choices % QUANTUM == 0:
            self._strategy.demote(chosen)
        if chosen == usual.number:
            return usual
        self.departures[at] = chosen
        runnable[usual.number] = usual
        runnable.move_to_end(usual.number, last=False)
        return runnable.pop(chosen)

    def rival_of(self, running: SimulatedThread, site: Hashable) -> tuple[Position, int] | None:
        """At a switch point with other threads runnable: which of them should take over, if any."""
        if self._strategy is None:
            return None
        at, chosen = self._choose(self._strategy, running, running.number, site)
        if chosen == running.number and self.choices % QUANTUM == 0:
            self._strategy.demote(chosen)
            chosen = next(iter(self.runnable))
        return None if chosen == running.number else (at, chosen)

    def preempt(self, running: SimulatedThread, at: Position, rival: int) -> SimulatedThread:
        """Act on what `rival_of` has returned. Remove and return the thread that takes over."""
        if self.choices % QUANTUM or rival != next(iter(self.runnable)):
            self.departures[at] = rival
        self.runnable[running.number] = running
        return self.runnable.pop(rival)

    def _choose(
        self, strategy: Strategy, thread: SimulatedThread, usual: int, site: Hashable
    ) -> tuple[Position, int]:
        at = Position(thread.number, thread.lines, thread.choices)
        thread.choices += 1
        self.choices += 1
        return at, strategy.choose(usual, self.runnable.keys(), at, site and (site, at.choices))
