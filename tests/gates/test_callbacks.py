"""A callback runs on another thread state, and must not be able to tell."""

import asyncio
import contextlib
import contextvars
import gc
import sys
import threading
import time
import traceback
import warnings

import greenlet
import pytest

import vthreads
from tests.gates.test_hand_off import until_handed_off
from tests.support import PATIENCE, quiet, results
from vthreads._os import unpatched


@pytest.fixture(params=["call", "call_without_gil", "after a wait"])
def call(request, probe):
    if request.param == "after a wait":
        return lambda callback: probe.call(lambda: (time.sleep(0.001), callback())[1])
    return getattr(probe, request.param)


def test_it_has_its_callers_identity_locals_context_and_locks(call, alone):
    local, variable = threading.local(), contextvars.ContextVar("variable")

    def work():
        me, lock = threading.current_thread(), threading.RLock()

        def callback():
            assert (threading.current_thread(), local.me, variable.get()) == (me, me, me)
            assert (threading.get_ident(), threading.get_native_id()) == idents
            assert lock.acquire(blocking=False)
            local.me = "changed"
            variable.set("changed")

        local.me, idents = me, (threading.get_ident(), threading.get_native_id())
        variable.set(me)
        with lock:
            call(callback)
        assert local.me == variable.get() == "changed"

    results([alone(work) for _ in range(3)])


def test_it_sees_the_exception_being_handled_and_passes_its_own_on(call, alone):
    def work():
        try:
            raise KeyError("outer")
        except KeyError as outer:
            assert call(sys.exception) is outer
            with pytest.raises(ZeroDivisionError) as caught:
                call(lambda: 1 / 0)
            assert caught.value.__context__ is outer
        assert call(sys.exception) is None

    alone(work).result(PATIENCE)


def test_it_sees_its_callers_frames(call, probe, alone):
    def work():
        names = [frame.name for frame in call(traceback.extract_stack)]
        with warnings.catch_warnings(record=True, action="always") as caught:
            probe.call(lambda: warnings.warn("here", stacklevel=2))
        return "work" in names, caught[0].lineno - work.__code__.co_firstlineno

    assert alone(work).result(PATIENCE) == (True, 3)


def test_it_shares_its_callers_recursion_depth(probe, alone):
    def room(depth=0):
        try:
            return room(depth + 1)
        except RecursionError:
            return depth

    def descend(depth):
        return descend(depth - 1) if depth else room() - probe.call(room)

    assert 0 <= alone(descend, 300).result(PATIENCE) <= 3


def test_it_has_eight_megabytes_of_stack(probe, alone):
    assert alone(probe.use_stack).result(PATIENCE)


@pytest.mark.parametrize("setter", [sys.settrace, sys.setprofile])
def test_hooks_follow_the_thread_in_and_out(call, alone, setter):
    def marker():
        pass

    def work():
        def hook(frame, event, argument):
            if (frame.f_code, event) == (marker.__code__, "call"):
                seen.append(threading.get_ident())

        seen = []
        setter(hook)
        call(marker)
        call(lambda: setter(None))
        marker()
        call(lambda: setter(hook))
        marker()
        setter(None)
        return seen == [threading.get_ident()] * 2

    assert results([alone(work), alone(marker), alone(work)]) == [True, None, True]


def test_a_trace_function_survives_preemption_between_calls(probe, alone):
    def marker():
        pass

    def work():
        def hook(frame, event, argument):
            seen[0] += frame.f_code is marker.__code__

        seen, calls, deadline = [0], 0, time.monotonic() + 0.1
        sys.settrace(hook)
        while time.monotonic() < deadline:
            probe.call(marker)
            calls += 1
        sys.settrace(None)
        return seen[0] - calls

    assert results([alone(work), alone(work)]) == [0, 0]


def test_it_sees_its_own_event_loop_and_no_other(call, alone):
    async def main():
        here = asyncio.get_running_loop(), asyncio.current_task()
        for _ in range(5):
            assert call(lambda: (asyncio.get_running_loop(), asyncio.current_task())) == here
            assert asyncio.get_running_loop() is here[0]

    def without_a_loop():
        for _ in range(5):
            assert asyncio._get_running_loop() is call(asyncio._get_running_loop) is None

    results([alone(asyncio.run, main()), alone(without_a_loop), alone(asyncio.run, main())])


def test_it_resumes_a_generator_that_began_outside(call, alone):
    def work():
        numbers = (time.sleep(0.001) or n for n in range(4))
        return [next(numbers), call(numbers.__next__), next(numbers), call(numbers.__next__)]

    assert alone(work).result(PATIENCE) == [0, 1, 2, 3]


def test_it_runs_greenlets_of_its_own_that_wait(call, alone):
    def callback():
        def child():
            time.sleep(0.001)
            return greenlet.getcurrent().parent.switch("first") * 2

        other = greenlet.greenlet(child)
        return other.switch(), other.switch(21)

    assert alone(call, callback).result(PATIENCE) == ("first", 42)


@pytest.mark.parametrize("library", ["probe", "passing"])
def test_it_switches_out_of_the_programs_greenlet(request, library, alone):
    call = request.getfixturevalue(library).call

    def work():
        outer = greenlet.getcurrent()
        inner = greenlet.greenlet(lambda: call(lambda: outer.switch("out")))
        first = inner.switch()
        assert inner.parent is call(greenlet.getcurrent) is outer
        time.sleep(0.001)
        return first, inner.switch("back")

    assert results([alone(work), alone(work)]) == [("out", "back")] * 2


def test_it_switches_into_a_greenlet_that_began_outside(call, alone):
    variable = contextvars.ContextVar("variable")

    def work():
        def count():
            assert outer.gr_context[variable] == "outer"
            greenlet.getcurrent().parent = outer
            for number in range(3):
                with contextlib.suppress(KeyError):
                    outer.switch(number)

        variable.set("outer")
        outer, counter = greenlet.getcurrent(), greenlet.greenlet(count)
        return counter.switch(), call(counter.switch), counter.throw(KeyError)

    assert alone(work).result(PATIENCE) == (0, 1, 2)


def test_a_suspended_greenlet_is_ended_as_soon_as_it_is_dropped(probe, alone):
    def work():
        def suspend():
            try:
                outer.switch()
            finally:
                events.append("ended")

        events, outer = [], greenlet.getcurrent()
        greenlet.greenlet(suspend).switch()
        return events[:]

    assert alone(work).result(PATIENCE) == ["ended"]


def test_a_greenlet_that_is_older_than_the_gates_is_left_through_a_borrowing_call(run):
    @run
    def _():
        import greenlet

        import vthreads

        vthreads.patch_all()

        def work():
            def inner():
                import passing

                passing.call(lambda: outer.switch("out"))

            outer = greenlet.getcurrent()
            return greenlet.greenlet(inner).switch()

        assert vthreads.run(work) == "out"


def turns_of_a_sibling(start, call, block):
    """How often one runs while a callback that has waited computes inside `block`."""
    turns, stop = [], []

    def tick():
        while not stop:
            turns.append(None)
            time.sleep(0.001)

    def callback():
        time.sleep(0.002)
        with block:
            before, end = len(turns), time.monotonic() + 0.05
            while time.monotonic() < end:
                pass
            return len(turns) - before

    sibling = start(tick)
    try:
        return start(call, callback).result(PATIENCE)
    finally:
        stop.append(True)
        sibling.result(PATIENCE)


def test_no_preemption_holds_in_it(call, alone):
    assert turns_of_a_sibling(alone, call, vthreads.no_preemption()) == 0
    assert turns_of_a_sibling(alone, call, contextlib.nullcontext()) > 0


@pytest.fixture
def unsliced():
    with vthreads.Scheduler(1, time_slice=0) as scheduler:
        scheduler._pool._add_spare = lambda: None
        yield quiet().scheduler(scheduler).start


def test_no_time_slice_holds_in_it(call, unsliced):
    assert turns_of_a_sibling(unsliced, call, contextlib.nullcontext()) == 0


def test_with_no_time_slice_it_waits_its_turn_after_a_slow_call(probe, unsliced, pipe):
    events = []

    def compute():
        until_handed_off()
        pipe.send()
        end = time.monotonic() + 0.05
        while time.monotonic() < end:
            pass
        events.append("sibling")

    results(
        [
            unsliced(probe.wait_and_call, pipe.fd, lambda: events.append("callback")),
            unsliced(compute),
        ]
    )
    assert events == ["sibling", "callback"]


@pytest.mark.parametrize("kind", ["gated", "compensated"])
def test_with_no_time_slice_its_slow_calls_let_siblings_run(probe, unsliced, pipe, kind):
    def callback():
        time.sleep(0.001)
        waiting.set()
        return probe.wait(pipe.fd) if kind == "gated" else vthreads.blocking(read, pipe.fd, 1)

    waiting, read = threading.Event(), unpatched.os.read
    results([unsliced(probe.call, callback), unsliced(lambda: (waiting.wait(), pipe.send()))])


def test_a_finalizer_that_it_sets_off_may_wait_and_swallows_no_interrupt(probe, alone):
    finalized = []

    class Cycle:
        def __del__(self):
            time.sleep(0.001)
            finalized.append(threading.get_ident())

    def litter():
        cycle = Cycle()
        cycle.cycle = cycle
        del cycle
        kept = []
        while not finalized:
            kept.append([])

    def work():
        gc.collect()
        me = threading.current_thread()
        me.interrupt()
        probe.call(litter)
        assert finalized == [me.ident]
        time.sleep(PATIENCE)

    with pytest.raises(vthreads.Interrupted):
        alone(work).result(PATIENCE)
