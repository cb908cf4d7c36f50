"""Virtual time, and the search for races beside frontrun and interleave-test."""

import importlib
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from functools import partial
from statistics import median
from time import perf_counter

from benchmarks.apps import races
from benchmarks.harness import Ahead, Below, Figures, Run, benchmark

_PEERS = [
    "vthreads",
    "frontrun:dpor",
    "frontrun:random",
    "interleave_test:pct",
    "interleave_test:random",
]
_MOST_RUNS = 500


def _with_vthreads(
    run: Run, program: type[races.Program], runs: int, seed: int
) -> tuple[int, bool]:
    testing = importlib.import_module("vthreads.testing")
    try:
        testing.explore(program.main, runs, seed)
    except testing.Counterexample as found:
        return int(re.findall(r"\d+", str(found))[0]), True
    return runs, False


def _with_frontrun(
    run: Run, program: type[races.Program], runs: int, seed: int
) -> tuple[int, bool]:
    importlib.import_module("frontrun._cooperative").patch_locks()  # as its pytest flag does
    dpor = {"max_executions": runs, "preemption_bound": 4}

    def setup() -> tuple[races.Program, list[Callable[[], object]], list[Exception]]:
        state = program()
        return state, state.workers(), []

    def work(index: int, state: tuple) -> None:
        try:
            state[1][index]()
        except (
            AssertionError,
            AttributeError,
            LookupError,
            RuntimeError,
            InvalidStateError,
        ) as error:
            state[2].append(error)  # frontrun would raise it, and lose its count of runs.

    result = run.library.explore(
        setup=setup,
        workers=[partial(work, index) for index in range(len(program().workers()))],
        invariant=lambda state: not state[2] and state[0].holds(),
        strategy=run.variant,
        clock="virtual",
        detect_io=False,
        reproduce_on_failure=0,
        **dpor if run.variant == "dpor" else {"max_attempts": runs, "seed": seed},
    )
    return result.num_explored, result.property_holds is False


def _with_interleave_test(
    run: Run, program: type[races.Program], runs: int, seed: int
) -> tuple[int, bool]:
    result = run.library.explore(
        program.main,
        iterations=runs,
        seed=seed,
        strategy=run.variant,
        granularity="line",
        raise_on_failure=False,
    )
    return result.schedules_run, not result.ok


def _explore(run: Run, program: type[races.Program], runs: int, seed: int) -> tuple[int, bool]:
    """How many schedules were run, and whether the last one failed."""
    tool = {
        "vthreads": _with_vthreads,
        "frontrun": _with_frontrun,
        "interleave_test": _with_interleave_test,
    }[run.peer]
    return tool(run, program, runs, seed)


@benchmark("Schedules of corrected programs", _PEERS, Ahead("interleave_test:pct", 1), rounds=3)
def schedules(run: Run) -> Figures:
    _explore(run, races.CORRECTED[0], 2, 0)  # This pays for imports.
    total, began = 0, perf_counter()
    for program in races.CORRECTED[: run.size(6, 1)]:
        count, has_failed = _explore(run, program, run.size(50, 3), 0)
        assert not has_failed, f"a false alarm in {program.__name__}"
        total += count
    return {"schedules/s": total / (perf_counter() - began)}


@benchmark("Finding the bugs of the corpus", _PEERS, Below(0, "bugs missed"), rounds=1)
def first_failure(run: Run) -> Figures:
    """A bug that is not found within the limit counts as missed, and not towards the runs."""
    programs = races.BUGGY[: run.size(None, 1)]
    _explore(run, races.CORRECTED[0], 2, 0)
    began = perf_counter()
    outcomes = [_explore(run, program, _MOST_RUNS, 0) for program in programs]
    seconds = perf_counter() - began
    counts = [count for count, has_failed in outcomes if has_failed] or [_MOST_RUNS]
    return {
        "median runs": median(counts),
        "most runs": max(counts),
        "bugs missed": sum(not has_failed for _, has_failed in outcomes),
        "s in all": seconds,
    }


@benchmark("A simulated day, with a tick each second", ["vthreads"], Below(1))
def day(run: Run) -> Figures:
    testing = importlib.import_module("vthreads.testing")
    length = run.size(86_400, 100)

    def tick() -> float:
        began, never = time.monotonic(), threading.Event()
        for _ in range(length):
            never.wait(1)
        return time.monotonic() - began

    began = perf_counter()
    assert testing.simulate(tick) == length
    return {"s": perf_counter() - began}
