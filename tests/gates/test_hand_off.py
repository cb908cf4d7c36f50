"""A call that lasts frees its carrier, and one that does not lets no other thread in."""

import ctypes
import functools
import itertools
import operator
import os
import sys
import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE, results, until
from vthreads._core import current_task, shadows, stalls
from vthreads._gates import gating
from vthreads._os import unpatched


def until_handed_off(count=1):
    until(lambda: len(shadows.calls_in_progress()) >= count)


def test_a_call_that_was_always_quick_can_wait_for_a_sibling(probe, alone, pipe):
    drained = threading.Event()

    def receive():
        pipe.send(200)
        for index in range(201):
            if index == 200:
                drained.set()
            probe.wait(pipe.fd)

    results([alone(receive), alone(lambda: (drained.wait(), pipe.send()))])


def test_many_calls_wait_side_by_side(probe, start, pipe):
    threads = [start(probe.wait, pipe.fd, n) for n in range(60)]
    until_handed_off(60)
    start(pipe.send, 60).result(PATIENCE)
    assert results(threads) == [[n] for n in range(60)]


def test_a_burst_of_calls_goes_on_while_its_carrier_is_blocked(probe, alone, pipe):
    """They wait for the carrier to catch up, but it may itself be waiting for one of them."""
    meeting = threading.Barrier(31)

    def call(number):
        meeting.wait()
        return probe.wait(pipe.fd, number)

    def block_the_carrier():
        meeting.wait()
        until_handed_off(30)
        with vthreads.no_preemption():
            pipe.send(30)
            while unpatched.select.select([pipe.fd], [], [], 0)[0]:
                unpatched.sleep(0.001)

    threads = [*(alone(call, number) for number in range(30)), alone(block_the_carrier)]
    assert results(threads) == [*([number] for number in range(30)), None]


@pytest.mark.parametrize("count", [3, 100])
def test_arguments_outlast_the_callers_stack(probe, alone, pipe, count):
    def deep(depth):  # This overwrites the C stack that the parked caller had.
        return list(map(deep, [depth - 1])) if depth else None

    # `map` passes an array that is on the C stack.
    columns = [[pipe.fd], *([n] for n in range(count))]
    threads = [alone(list, map(probe.wait, *columns)), alone(lambda: probe.wait(pipe.fd, 1, k=2))]
    until_handed_off(2)
    alone(deep, 50).result(PATIENCE)
    pipe.send(2)
    assert results(threads) == [[list(range(count))], [1, 2]]


def test_the_result_of_a_send_outlasts_the_callers_stack(probe, alone, pipe):
    send = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
        ("PyIter_Send", ctypes.pythonapi)
    )

    def work():
        result = ctypes.py_object()
        assert send(probe.Every(), pipe.fd, ctypes.addressof(result)) == 0
        assert result.value == probe.thread()

    thread = alone(work)
    until_handed_off()
    pipe.send()
    thread.result(PATIENCE)


def test_a_buffer_is_exported_into_the_callers_stack_without_a_hand_off(probe, alone):
    class Slow(probe.Every):
        def before_export(self):
            time.sleep(0.003)

    def work(export):
        before = gating.status().hand_offs
        return bytes(export(Slow())), gating.status().hand_offs - before

    assert alone(work, bytes).result(PATIENCE) == (b"abc", 0)
    assert alone(work, memoryview).result(PATIENCE) == (b"abc", 1)


def test_the_rounding_mode_stays_with_the_thread(probe, alone, pipe):
    one, tiny = 1.0, 1e-30

    def work():
        return probe.round_up(pipe.fd), one + tiny > one

    for _ in range(2):  # The watcher takes the first call by surprise, but not the second.
        thread = alone(lambda: (work(), ctypes.CDLL("libm.so.6").fesetround(0))[0])
        until_handed_off()
        pipe.send()
        assert thread.result(PATIENCE) == (True, True)


def test_a_call_that_keeps_the_gil_is_never_handed_off(probe, alone):
    def work():
        before = gating.status().hand_offs
        probe.spin(0.05)
        return gating.status().hand_offs - before

    assert alone(work).result(PATIENCE) == 0


def test_no_thread_runs_between_calls_that_are_made_from_one_c_loop(probe, alone):
    counter, stop = itertools.count(), threading.Event()

    def compete():
        while not stop.is_set():
            next(counter)

    def work():
        steps = [counter.__next__, *[probe.thread] * 200_000, counter.__next__]
        seen = list(map(operator.call, steps))
        return seen[-1] - seen[0]

    rival = vthreads.Thread.of_platform().start(compete)
    try:
        assert alone(work).result(PATIENCE) == 1
    finally:
        stop.set()
        rival.join()


def test_a_loop_of_short_calls_shares_the_gil_and_the_carrier(probe, alone):
    stop = []

    def loop():
        while not stop:
            probe.call(int)

    thread = alone(loop)
    alone(lambda: (time.sleep(0.01), stop.append(True))).result(PATIENCE)
    thread.result(PATIENCE)


def test_a_callback_that_overruns_its_slice_frees_the_carrier(probe, alone):
    began, stop = threading.Event(), []

    def compute():
        began.set()
        while not stop:
            pass

    results([alone(lambda: (began.wait(), stop.append(True))), alone(probe.call, compute)])


def test_no_sibling_runs_during_a_call_inside_no_preemption(probe, alone, pipe):
    events, go = [], threading.Event()

    def work():
        with vthreads.no_preemption():
            go.set()
            probe.wait(pipe.fd)
            events.append("returned")

    threads = [alone(lambda: (go.wait(), events.append("sibling"))), alone(work)]
    until_handed_off()
    time.sleep(0.03)
    pipe.send()
    results(threads)
    assert events == ["returned", "sibling"]


def test_a_callback_may_wait_for_a_sibling_inside_no_preemption(probe, alone):
    both = threading.Barrier(2)

    def work():
        with vthreads.no_preemption():
            probe.call(both.wait)

    results([alone(work), alone(both.wait)])


def test_an_interrupt_waits_for_the_call_and_loses_nothing(probe, alone, pipe):
    seen = []

    def work():
        seen.append(probe.wait(pipe.fd, "result"))
        threading.Event().wait()

    thread = alone(work)
    until_handed_off()
    thread.interrupt()
    pipe.send()
    with pytest.raises(vthreads.Interrupted):
        thread.result(PATIENCE)
    assert seen == [["result"]]


@pytest.fixture(params=["prompt", "descheduled"])
def shadow_that_is(request, monkeypatch):
    """A shadow may lose its core after it has woken its caller, which then has to park again."""
    if request.param == "descheduled":
        wake = shadows.ShadowHost.wake_caller
        monkeypatch.setattr(
            shadows.ShadowHost, "wake_caller", lambda self: (wake(self), unpatched.sleep(0.02))
        )


@pytest.mark.usefixtures("shadow_that_is")
@pytest.mark.parametrize("force", [False, True])
def test_an_interrupt_ends_a_loop_that_waits_only_in_c(probe, alone, force):
    def work():
        while True:
            probe.pause(0.01)

    thread = alone(work)
    until_handed_off()
    thread.interrupt(force=force)
    with pytest.raises(vthreads.Interrupted):
        thread.result(PATIENCE)


def test_a_deadline_that_passes_during_a_call_stops_no_computation(probe, alone, pipe):
    def work():
        with vthreads.timeout(0):
            seen = probe.wait(pipe.fd, "result")
            end = time.monotonic() + 0.05
            while time.monotonic() < end:
                pass
        return seen

    thread = alone(work)
    until_handed_off()
    pipe.send()
    assert thread.result(PATIENCE) == ["result"]


@pytest.fixture
def steps(probe):
    """Ways to make a slow call."""
    pause, usleep = functools.partial(probe.pause, 0.002), ctypes.CDLL(None)["usleep"]
    usleep.__name__ = "close"

    class Library:
        read = close = __exit__ = staticmethod(pause)

    class Block(Library):
        __enter__ = int

    def in_a_block():
        with Block():
            pass

    def assign():
        probe.Every().field = 0.002

    return {
        "read": lambda: Library.read(),
        "assign": assign,
        "close": lambda: Library.close(Library.read),
        "with": in_a_block,
        "ctypes": lambda: usleep(2000),
    }


@pytest.mark.parametrize("name", ["read", "assign", "close", "with", "ctypes"])
def test_a_deadline_is_raised_before_a_slow_call_unless_that_cleans_up(steps, alone, name):
    def work():
        for _ in range(20):  # This shows it to be slow.
            steps[name]()
        with vthreads.move_on_after(0):
            steps[name]()
            return "made"
        return "raised"

    assert alone(work).result(PATIENCE) == ("raised" if name in ("read", "assign") else "made")


def test_a_timeout_and_an_interrupt_end_a_wait_in_a_callback(probe, alone, pipe):
    def work():
        with pytest.raises(TimeoutError), vthreads.timeout(0.01):
            probe.call(lambda: time.sleep(60))
        waiting.set()
        probe.call(lambda: os.read(pipe.fd, 1))

    waiting = threading.Event()
    thread = alone(work)
    assert waiting.wait(PATIENCE)
    until_handed_off()
    thread.interrupt()
    with pytest.raises(vthreads.Interrupted):
        thread.result(PATIENCE)


def test_a_call_near_the_recursion_limit_is_handed_off(probe, alone, pipe):
    def descend():
        try:
            return descend()
        except RecursionError:
            return probe.wait(pipe.fd, "deep")

    thread = alone(descend)
    until_handed_off()
    alone(pipe.send).result(PATIENCE)
    assert thread.result(PATIENCE) == ["deep"]


def test_a_call_in_progress_shows_its_stack_and_is_totalled_by_site(probe, alone, pipe):
    def work():
        tasks.append(current_task())
        probe.wait(pipe.fd)

    tasks = []
    thread = alone(work)
    until_handed_off()
    assert tasks[0] in shadows.calls_in_progress()
    assert sys._current_frames()[thread.ident].f_code is work.__code__
    pipe.send()
    thread.result(PATIENCE)
    total = stalls.handed_off[__file__, work.__code__.co_firstlineno + 2, "work"]
    assert total.count == 1 and 0 < total.longest == total.seconds < PATIENCE


def test_a_callback_that_has_not_been_handed_off_is_listed_as_its_thread(probe, alone):
    def callback():
        return unpatched.get_ident(), sys._current_frames()

    thread = alone(probe.call, callback)
    shadow, frames = thread.result(PATIENCE)
    assert frames[thread.ident].f_code is callback.__code__ and shadow not in frames
