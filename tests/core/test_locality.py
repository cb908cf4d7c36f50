"""Brief threads stay on their parent's carrier, and others are spread."""

import threading
from collections import Counter

import pytest

import vthreads
from tests.support import PATIENCE, os_thread, quiet, results, until
from vthreads._core import current_host
from vthreads._core.scheduler import carrier, pool


@pytest.fixture
def after_brief_threads(monkeypatch):
    """It calls a function on one of two carriers, once that has begun to keep its children."""
    monkeypatch.setattr(carrier, "BRIEF", 1.0)
    monkeypatch.setattr(pool, "_LONG_SPAWNING", PATIENCE)
    monkeypatch.setattr(pool, "_LONG_TURN", PATIENCE)  # A carrier that lacks a core is not robbed.

    def parent(fn):
        until(lambda: results([vthreads.spawn(int)]) and current_host().keeps_children)
        return fn()

    with vthreads.Scheduler(2, time_slice=0) as scheduler:
        yield lambda fn: quiet().scheduler(scheduler).start(parent, fn).result(PATIENCE)


def test_a_burst_of_brief_threads_stays_with_its_parent(after_brief_threads):
    def burst():
        return set(results([vthreads.spawn(os_thread) for _ in range(200)])) == {os_thread()}

    assert after_brief_threads(burst)


def test_a_burst_of_threads_that_park_is_still_spread(after_brief_threads):
    everyone = threading.Barrier(200)

    def meet():
        everyone.wait()
        return os_thread()

    def burst():
        return Counter(results([vthreads.spawn(meet) for _ in range(200)]))

    shares = after_brief_threads(burst).values()
    assert len(shares) >= 2 and max(shares) < 170


def test_a_parent_learns_from_the_carrier_that_ran_its_brief_threads(monkeypatch):
    monkeypatch.setattr(carrier, "BRIEF", 0.0)  # Nothing that it runs itself will seem brief.

    def parent():
        here = current_host()
        (other,) = set(here.pool.regular) - {here}

        def has_learnt():
            other.expect_brief_tasks()
            children = [vthreads.spawn(int), vthreads.spawn(int)]
            keeps_children = here.keeps_children
            return results(children) and keeps_children

        until(has_learnt)

    with vthreads.Scheduler(2, time_slice=0) as scheduler:
        quiet().scheduler(scheduler).start(parent).result(2 * PATIENCE)
