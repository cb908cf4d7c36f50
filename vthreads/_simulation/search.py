"""`simulate` and `explore`: one run, or a search for a run that fails, which is then shrunk."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar, cast

from vthreads._diagnostics.text import counted, printable
from vthreads._patch import _chosen as patch_choices
from vthreads._patch import is_patched
from vthreads._simulation import hooks, outside, points, report, seeds
from vthreads._simulation.errors import Counterexample, Deadlock, LimitError
from vthreads._simulation.run import Run, current_run
from vthreads._simulation.series import first_failure
from vthreads._simulation.shrinking import Shrinker

__tracebackhide__ = True  # pytest leaves this module's frames out of a failure.

T = TypeVar("T")

_OTHER_SEEDS = 60  # So many more schedules are tried for a simpler failure.


def _check(name: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"{name}() needs a function to call, not {fn!r}")
    if inspect.iscoroutinefunction(fn):
        raise TypeError(f"{name}() needs a plain function; give it lambda: asyncio.run(fn()).")
    if not is_patched() or not patch_choices["threads"]:
        raise RuntimeError(f"{name}() needs vthreads.patch_all(), with its threads; call it first.")
    if current_run() is not None:
        raise RuntimeError(f"{name}() cannot be called inside a simulation")


def _check_whole(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; give a whole number.")


def _prepare(fn: Callable[[], object], seed: int | None, grace: float | None = None) -> Run:
    grace = outside.GRACE if grace is None else grace
    if seed is None:
        return Run(fn, None, lambda: None, grace)
    return Run(fn, seeds.strategy_of(seed), points.begin_thread, grace)


def _run(fn: Callable[[], object], seed: int | None, grace: float | None = None) -> Run:
    run = _prepare(fn, seed, grace)
    first_failure(iter([run]))
    return run


class _Runs:
    """The runs of one search. The first is the fair one, and each measures the program."""

    def __init__(self, fn: Callable[[], object], seed: int) -> None:
        self._fn, self._seed = fn, seed
        self._choices = self.number = 0
        self.latest_seed = seeds.listing({})

    def up_to(self, count: int) -> Iterator[Run]:
        for self.number in range(count):
            if self.number:
                self.latest_seed = seeds.for_run(self._seed, self.number, self._choices)
            run = _prepare(self._fn, self.latest_seed)
            yield run
            self._choices = max(self._choices, run.schedule.choices)

    def later_seeds(self) -> Iterator[int]:
        for number in range(self.number + 1, self.number + 1 + _OTHER_SEEDS):
            yield seeds.for_run(self._seed, number, self._choices)


def simulate(fn: Callable[[], T], /, seed: int | None = None) -> T:
    """Call `fn`, and run the threads that it starts, in virtual time. Return or raise what it does.

    With no seed, threads take turns in a fixed, fair order. A seed names another schedule.
    """
    _check("simulate", fn)
    if seed is not None:
        _check_whole("seed", seed)
    with hooks.simulating if seed is None else hooks.exploring():
        run = _run(fn, seed)
    if run.failure is None:
        return cast(T, run.value)
    if run.steps:
        run.failure.add_note(f"The schedule of seed={seed}:\n{report.interleaving(run.steps)}")
    raise run.failure


def explore(fn: Callable[[], object], /, runs: int = 1000, seed: int = 0) -> None:
    """Simulate `fn` under `runs` schedules. Raise `Counterexample` if one of them fails."""
    name = printable(str(getattr(fn, "__name__", "fn"))).replace("<lambda>", "fn")
    search(fn, runs, seed, lambda found: f"vthreads.testing.simulate({name}, seed={found})")


def search(
    fn: Callable[[], object],
    runs: int,
    seed: int,
    replay_line: Callable[[int], str],
    no_failures: tuple[type[BaseException], ...] = (),
) -> None:
    """As `explore`. An exception among `no_failures` ends the search, and is raised as it is."""
    _check("explore", fn)
    _check_whole("runs", runs)
    _check_whole("seed", seed)
    if runs < 1:
        raise ValueError(f"runs is {runs}; it must be at least 1.")

    def program() -> None:
        fn()  # What it returns is freed here, since that may run finalizers.

    series = _Runs(program, seed)
    with hooks.exploring():
        run = first_failure(series.up_to(runs))
        if run is None or run.failure is None:
            return
        if issubclass(type(run.failure), (KeyboardInterrupt, *no_failures)):
            raise run.failure
        found, run, repeats = _simplest(program, series.latest_seed, run, series.later_seeds())
    assert run.failure is not None
    switches = len(run.schedule.departures)
    lines = [
        f"Run {series.number + 1} of {runs} failed with {report.summary(run.failure)}",
        f"It takes {counted(switches, 'departure')} from the fair order:",
        report.interleaving(run.steps),
    ]
    if not repeats:
        lines.append(
            "The failure did not come again under the same schedule. The function may keep state"
            " between runs, or depend on something that is not simulated."
        )
    elif run.outside.was_awaited:
        lines.append("The run waited for the outside world, so a replay may differ.")
    lines.append(f"Replay it with: {replay_line(found)}")
    raise Counterexample("\n".join(lines), found) from run.failure


def _simplest(
    fn: Callable[[], object], seed: int, run: Run, other_seeds: Iterable[int]
) -> tuple[int, Run, bool]:
    """Return the simplest seed found to fail as `run` has, its run, and whether that repeats."""
    assert run.failure is not None
    if isinstance(run.failure, LimitError):  # Each run of this kind is slow.
        return seed, run, True
    # The first deadlock has shown that the outside does nothing about it.
    grace = 0.0 if isinstance(run.failure, Deadlock) else None
    shrinker = Shrinker(lambda seed: _run(fn, seed, grace), run.failure)
    best = shrinker.shrink(run.schedule.departures, other_seeds)
    for candidate in [seeds.listing(best), seed] if len(best) <= seeds.MOST_LISTED else [seed]:
        if replay := shrinker.failing_run(candidate):
            return candidate, replay, True
    return seed, run, False


def settle() -> None:
    """Inside a simulation: wait until every other thread waits. No virtual time passes."""
    run = current_run()
    if run is None:
        raise RuntimeError("settle() can only be called inside simulate() or explore()")
    run.settle()
