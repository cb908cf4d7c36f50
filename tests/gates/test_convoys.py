"""Calls that share a lock do not queue for it, and what prevents that holds nobody up for good."""

import contextlib
import functools
import operator
import os
import threading
import time

import pytest

import vthreads
from tests.gates.test_hand_off import until_handed_off
from tests.support import PATIENCE, results, until
from vthreads._core import shadows, stays
from vthreads._gates import gating


@pytest.fixture
def call_away(probe, alone):
    """The GIL is kept only while some call has been handed off."""
    source, sink = os.pipe()
    thread = alone(probe.wait, source)
    until_handed_off()
    yield
    os.write(sink, b"x")
    thread.result(PATIENCE)
    os.close(source)
    os.close(sink)


def keeps_in(call, *args):
    """All calls that go through here are made by one instruction, and so share their credit."""
    before = gating.status().gil_keeps
    call(*args)
    return gating.status().gil_keeps - before


def until_kept(call, *args):
    until(lambda: any(keeps_in(call, *args) for _ in range(50)))


def test_the_gil_is_released_as_usual_while_no_call_is_away(run):
    @run
    def _():
        import vthreads
        from vthreads._gates import gating

        vthreads.patch_all()
        import probe

        vthreads.run(lambda: [probe.release([]) for _ in range(200)])
        assert gating.status().gil_keeps == 0


def test_a_kept_release_that_lasts_lets_every_thread_run(probe, alone, pipe, call_away):
    def receive(is_there):
        if is_there:
            pipe.send()
        else:
            vthreads.spawn(pipe.send)
        probe.wait(pipe.fd)

    def surprise():
        until_kept(receive, True)
        return keeps_in(receive, False)

    alone(until, surprise).result(PATIENCE)


def test_a_kept_release_may_call_back_and_is_then_not_kept_for_a_while(probe, alone, call_away):
    calls = []

    def surprise():
        until_kept(probe.release, [])
        calls.clear()
        return sum(keeps_in(probe.release, [lambda: calls.append(1)]) for _ in range(20))

    def work():
        while not (keeps := surprise()):
            pass
        return keeps

    assert alone(work).result(PATIENCE) <= 5
    assert len(calls) == 20


def test_a_c_loop_of_kept_releases_gives_the_gil_to_whoever_asks(probe, alone, call_away):
    """The loop runs no bytecode, so nothing but a release can answer the main thread's request."""
    release, counts = functools.partial(probe.release, []), gating.compiled_if_loaded().counts
    hold_the_gil = functools.partial(sum, range(2_000_000))
    steps = [*[release] * 200, counts, release, counts, hold_the_gil, release, counts]

    def keeps_until_it_is_asked():
        seen = list(map(operator.call, steps))
        first, second, third = (each[-1] for each in seen if isinstance(each, tuple))
        return (second - first, third - second) == (1, 0)

    thread = alone(until, keeps_until_it_is_asked)
    while thread.is_alive():
        time.sleep(0.001)
    thread.result()


def test_a_call_that_computes_in_brief_releases_is_not_made_serial(probe, alone, call_away):
    def work():
        until_kept(probe.release_often, 1)
        return keeps_in(probe.release_often, 1000)

    assert alone(work).result(PATIENCE) <= 4


@pytest.fixture
def stays_made(monkeypatch):
    """It lists the stays that have begun, each as a list that is filled when it ends."""
    made, stay = [], shadows.ShadowHost._stay

    def record(*args):
        made.append(ended := [])
        ended.append(stay(*args))

    monkeypatch.setattr(stays, "_paid_at", 0.0)
    monkeypatch.setattr(shadows.ShadowHost, "_stay", record)
    return made


def take(lock):
    with lock:
        pass


@pytest.fixture
def contend(probe, alone, pipe, stays_made):
    """Each call adds a callback that waits for a lock, which a long call holds."""
    lock = threading.Lock()

    def hold():
        with lock:
            probe.wait(pipe.fd)

    def wait_for_it(guard):
        with guard():
            probe.call(functools.partial(take, lock))

    def add(guard=contextlib.nullcontext):
        threads.append(alone(wait_for_it, guard))
        until(
            lambda: all(each._vthreads_task in stays.away for each in threads) and all(stays_made)
        )

    threads = [alone(hold)]
    until(lambda: threads[0]._vthreads_task in stays.away)
    yield add
    results([*threads, alone(pipe.send)])


@pytest.mark.parametrize("guard", [contextlib.nullcontext, vthreads.no_preemption])
def test_a_callback_stays_for_another_calls_lock_but_not_for_long(
    contend, alone, stays_made, guard
):
    until(lambda: contend(guard) or stays_made)  # The watcher may hand one off before it can stay.
    alone(int).result(PATIENCE)


def test_a_callback_does_not_stay_for_a_parked_threads_lock(probe, alone, stays_made):
    lock = threading.Lock()

    def hold():
        with lock:
            contender = vthreads.spawn(probe.call, functools.partial(take, lock))
            until(lambda: lock._waiters)
        contender.result()

    alone(hold).result(PATIENCE)
    assert not stays_made


def test_stays_in_vain_take_a_bounded_share_of_the_time(contend, stays_made, monkeypatch):
    monkeypatch.setattr(stays, "_COST_IN_VAIN", 1000)
    monkeypatch.setattr(stays, "_MOST_DEBT", 2500)
    until(lambda: contend() or len(stays_made) == 3)
    for _ in range(5):
        contend()
    assert len(stays_made) == 3
