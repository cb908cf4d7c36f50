"""Brief threads and only children stay on their parent's carrier, and others are spread."""

import threading
from collections import Counter

import pytest

import vthreads
from tests.support import PATIENCE, os_thread, quiet, results, until, until_parked
from vthreads import _config
from vthreads._core import ParkingLot, current_host
from vthreads._core.scheduler import locality, placement
from vthreads._core.scheduler.carrier import PoolState
from vthreads._core.scheduler.pool import Pool


@pytest.fixture
def after_brief_threads(monkeypatch):
    """It calls a function on one of two carriers, once that has begun to keep its children."""
    monkeypatch.setattr(locality, "BRIEF", 1.0)
    monkeypatch.setattr(placement, "_LONG_SPAWNING", PATIENCE)
    monkeypatch.setattr(
        placement, "_LONG_TURN", PATIENCE
    )  # A carrier that lacks a core is not robbed.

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


@pytest.fixture
def on_two_carriers(monkeypatch):
    monkeypatch.setattr(placement, "_LONG_TURN", PATIENCE)
    with vthreads.Scheduler(2, time_slice=0) as scheduler:
        yield lambda fn: quiet().scheduler(scheduler).start(fn).result(PATIENCE)


def workers_by_carrier(count):
    """Each worker is started once the last one waits, as an executor under light load does it."""
    done, places, workers = threading.Event(), Counter(), []
    for _ in range(count):
        workers.append(vthreads.spawn(lambda: (places.update([os_thread()]), done.wait())))
        until_parked(workers[-1])
    done.set()
    results(workers)
    return sorted(places.values())


@pytest.mark.parametrize("count", [2, 4, 10])
def test_siblings_that_live_together_are_dealt_evenly(on_two_carriers, count):
    assert on_two_carriers(lambda: workers_by_carrier(count)) == [count // 2] * 2


def test_workers_are_spread_after_a_burst_of_brief_threads(after_brief_threads):
    assert after_brief_threads(lambda: workers_by_carrier(10))[0] >= 3


def test_an_only_child_stays_with_its_parent(on_two_carriers):
    assert on_two_carriers(lambda: {vthreads.run(os_thread) for _ in range(20)} == {os_thread()})


def test_a_job_goes_to_an_idle_worker_whose_carrier_is_free():
    idle, woken, stop = ParkingLot(), [], []

    def work():
        idle.wait("a job", bool, None)
        woken.append(os_thread())

    def compute():
        woken.append(os_thread())
        while not stop:
            pass

    with vthreads.Scheduler(1) as busy, vthreads.Scheduler(1) as free:
        workers = []
        for scheduler in busy, busy, free, busy:
            workers.append(quiet().scheduler(scheduler).start(work))
            until_parked(workers[-1])
        try:
            busy._pool.settings = busy._pool.settings._replace(time_slice=0)
            quiet().scheduler(busy).start(compute)
            until(lambda: woken)
            idle.wake_least_busy()
            workers[2].join(PATIENCE)
            assert len(set(woken)) == len(woken) == 2
        finally:
            stop.append(True)
            idle.wake_all()
        results(workers)


def test_an_idle_carrier_of_an_exiting_pool_halts_and_does_not_end():
    """An OS thread that ends runs finalizers, which the exit may freeze with their locks held."""
    pool = Pool(None, _config.pool_settings())
    pool.regular = (carrier := object(),)
    pool.refuse_tasks(PoolState.EXITING)
    assert pool.idle_timeout(carrier) is None and pool.idle_timeout(object()) is None
