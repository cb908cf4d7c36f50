"""`simulate` and `explore`: one run, or a search for a run that fails, which is then shrunk."""

import inspect
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from vthreads._concurrent import selection
from vthreads._diagnostics.text import counted, printable
from vthreads._patch import _chosen as patch_choices
from vthreads._patch import is_patched
from vthreads._simulation import hooks, outside, points, report, seeds
from vthreads._simulation.errors import Counterexample, Deadlock, LimitError
from vthreads._simulation.run import Run, current_run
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


def _run(fn: Callable[[], object], seed: int | None, grace: float | None = None) -> Run:
    grace = outside.GRACE if grace is None else grace
    if seed is None:
        run = Run(fn, None, lambda: None, grace)
    else:
        run = Run(fn, seeds.strategy_of(seed), points.begin_thread, grace)
    selection._shuffle.__self__.seed(0)  # type: ignore[attr-defined]
    run.execute()
    if run.failure is not None and run.culprit is not None and run.culprit.number:
        run.failure.add_note(f"It was not caught in {report.label(run.culprit)}.")
    return run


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
    with hooks.exploring():
        choices = 0
        for number in range(runs):
            # The first run is the fair one, and measures the program for the others.
            found = seeds.for_run(seed, number, choices) if number else seeds.listing({})
            run = _run(fn, found)
            if run.failure is not None:
                if issubclass(type(run.failure), (KeyboardInterrupt, *no_failures)):
                    raise run.failure
                break
            choices = max(choices, run.schedule.choices)
        else:
            return
        later = range(number + 1, number + 1 + _OTHER_SEEDS)
        other_seeds = (seeds.for_run(seed, each, choices) for each in later)
        found, run, repeats = _simplest(fn, found, run, other_seeds)
    assert run.failure is not None
    switches = len(run.schedule.departures)
    lines = [
        f"Run {number + 1} of {runs} failed with {report.summary(run.failure)}",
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
