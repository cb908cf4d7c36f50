"""Wherever a program is saved, it has the outcome and the side effects of a straight run."""

import functools
import itertools

import pytest

import vthreads
from tests.serialization import programs
from tests.serialization.support import hop, pause, resume, written

POINTS = range(5, 60)  # that a program passes; others are too dull, or take too long
SERIES = [*range(2), *(pytest.param(series, marks=pytest.mark.slow) for series in range(2, 18))]
PROGRAMS_IN_A_SERIES = 6


def straight_runs(deploy, series):
    """Programs, each with its outcome and its effects."""
    for number in itertools.count():
        module = deploy(programs.source(f"{series}.{number}"))
        visits = itertools.count()

        def visit(visits=visits):
            if next(visits) >= POINTS.stop:
                raise SystemExit

        module.visit = visit
        try:
            outcome = vthreads.run(module.main)
        except (SystemExit, BaseExceptionGroup):
            continue
        if next(visits) in POINTS:
            effects, module.effects = module.effects, []
            yield module, outcome, effects


def check_moving_at_every_point(module, outcome, effects):
    """One run, in which each thread ends at the next point. No handler may run as it does."""
    module.effects, module.visit = [], pause
    assert hop(module.main) == outcome
    assert module.effects == effects


def check_resuming_from_every_point(module, outcome, effects):
    """One run that is saved as it goes, and then a run from each of its points to the end."""
    module.effects, module.visit = [], functools.partial(pause, keep_running=True)
    assert (vthreads.run(module.main), module.effects) == (outcome, effects)
    module.visit = lambda: None
    done_before = [n + 1 for n, effect in enumerate(effects) if effect[0] == "point"]
    for data, done in zip(written, done_before, strict=True):
        module.effects = []
        assert (resume(data), module.effects) == (outcome, effects[done:])
    written.clear()


@pytest.mark.parametrize("series", SERIES)
def test_saving_at_every_point_changes_nothing(deploy, series):
    for run in itertools.islice(straight_runs(deploy, series), PROGRAMS_IN_A_SERIES):
        check_moving_at_every_point(*run)
        check_resuming_from_every_point(*run)
