"""A callback runs on another thread state, and must not be able to tell."""

import asyncio
import contextvars
import sys
import threading
import time
import traceback
import warnings

import greenlet
import pytest

from tests.support import PATIENCE, results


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


def test_a_library_that_keeps_nothing_lets_it_switch_out_of_the_programs_greenlet(passing, alone):
    def work():
        outer = greenlet.getcurrent()
        inner = greenlet.greenlet(lambda: passing.call(lambda: outer.switch("out")))
        return inner.switch(), inner.switch("back")

    assert alone(work).result(PATIENCE) == ("out", "back")
