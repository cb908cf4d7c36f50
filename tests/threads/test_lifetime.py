"""A virtual thread begins and ends as an OS thread does."""

import contextvars
import ctypes
import sys
import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE, program, results
from vthreads._core import current_host
from vthreads._cpython.thread_state import own_dictionary
from vthreads._threads import launch


class Finalized:
    def __init__(self, finalize):
        self.finalize = finalize

    def __del__(self):
        self.finalize()


@pytest.fixture(params=["main thread", "virtual thread"])
def call(request, alone):
    if request.param == "main thread":
        return lambda function: function()
    return lambda function: alone(function).result(PATIENCE)


@pytest.mark.skipif("t" in sys.abiflags, reason="without the GIL this is a race on OS threads too")
@pytest.mark.parametrize("kind", [threading.Thread, vthreads.Thread])
def test_a_thread_reads_its_starters_loop_variable_before_the_loop_goes_on(alone, kind):
    def start_in_a_loop():
        seen, threads = [], []
        for number in range(20):
            threads.append(kind(target=lambda: seen.append(number)))  # noqa: B023
            threads[-1].start()
        for thread in threads:
            thread.join()
        return seen

    assert alone(start_in_a_loop).result(PATIENCE) == list(range(20))


def test_start_returns_only_once_the_thread_has_begun(call):
    def start():
        thread = threading.Thread(target=int)
        thread.start()
        return thread._vthreads_task.carrier is not None

    assert all(call(start) for _ in range(50))


def test_start_neither_raises_nor_loses_an_interrupt(alone):
    def start():
        threading.current_thread().interrupt()
        threading.Thread(target=int).start()
        with pytest.raises(vthreads.Interrupted):
            time.sleep(PATIENCE)

    alone(start).result(PATIENCE)


def test_start_does_not_switch_where_preemption_is_off(alone):
    def start():
        ran = []
        with vthreads.no_preemption():
            threading.Thread(target=lambda: ran.append(True)).start()
            return ran[:]

    assert alone(start).result(PATIENCE) == []


@pytest.mark.parametrize("parks", [False, True])
def test_a_thread_has_its_starters_rounding_and_leaves_none_behind(call, alone, parks):
    libm = ctypes.PyDLL(None)
    nearest = libm.fegetround()
    other = next(mode for mode in (0x800, 0x400000) if not libm.fesetround(mode))
    libm.fesetround(nearest)

    def change_mode():
        libm.fesetround(other)
        if parks:
            time.sleep(0.001)

    def start_some():
        after_another = results([alone(step) for step in [change_mode, libm.fegetround] * 20])
        libm.fesetround(other)
        try:
            inherited = [alone(libm.fegetround), vthreads.spawn(libm.fegetround)]
        finally:
            libm.fesetround(nearest)
        return set(after_another[1::2]), results(inherited)

    assert call(start_some) == ({nearest}, [other] * 2)


def test_a_local_is_finalized_as_its_thread_before_join_returns(start):
    local, variable, seen = threading.local(), contextvars.ContextVar("variable"), []

    def finalize():
        time.sleep(0.01)
        seen.append((threading.current_thread(), threading.get_ident(), variable.get(None)))

    def store():
        variable.set("its own")
        local.value = Finalized(finalize)
        time.sleep(0.001)
        threading.current_thread().interrupt()  # No wait of its own is left to raise this.

    thread = start(store)
    thread.join()
    assert seen == [(thread, thread.ident, "its own")]


def test_a_local_is_finalized_with_its_threads_c_thread_locals(start):
    libc, local, seen = ctypes.CDLL(None), threading.local(), []

    def store():
        seen.append(libc.pthread_self())
        local.value = Finalized(lambda: seen.append(libc.pthread_self()))

    start(store).join()
    assert seen == seen[:1] * 2


@pytest.mark.parametrize("place", ["local", "context", "dictionary"])
def test_a_finalizer_that_keeps_storing_neither_holds_its_thread_nor_reaches_the_next(place):
    def script():
        import contextvars
        import sys
        import threading

        import vthreads
        from vthreads._cpython.thread_state import own_dictionary

        local, variable, is_over = threading.local(), contextvars.ContextVar("variable"), False
        store, load = {
            "local": (lambda value: setattr(local, "value", value), lambda: vars(local)),
            "context": (variable.set, lambda: variable.get(None)),
            "dictionary": (
                lambda value: own_dictionary().update(value=value),
                lambda: own_dictionary().get("value"),
            ),
        }[sys.argv[1]]

        class Again:
            def __del__(self):
                if not is_over:
                    store(Again())

        def main():
            threads = [vthreads.spawn(step) for step in [lambda: store(Again()) and 0, load] * 5]
            return [thread.result(20) for thread in threads]

        assert not any(vthreads.run(main))
        is_over = True

    program(script, place, VTHREADS_PARALLELISM=1)


def faulty_capsule():
    """Its destructor leaves a TypeError set."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    return make(("PyCapsule_New", ctypes.pythonapi))(1, None, ctypes.pythonapi.PyLong_AsLong)


@pytest.mark.skipif(hasattr(sys, "gettotalrefcount"), reason="a debug build aborts on such errors")
@pytest.mark.parametrize("place", ["dictionary", "argument", "context"])
def test_an_error_that_a_c_destructor_leaves_harms_no_thread(alone, place):
    variable = contextvars.ContextVar("variable")

    def store(*arguments):
        if place == "dictionary":
            own_dictionary().update(first=faulty_capsule(), second=faulty_capsule())
        elif place == "context":
            variable.set(faulty_capsule())

    def main():
        threads = []
        for _ in range(20):
            threads.append(vthreads.spawn(store, place == "argument" and faulty_capsule()))
            threads.append(vthreads.spawn(lambda: list(iter(int, 0))))
        return results(threads)

    assert alone(main).result(PATIENCE) == [None, []] * 20


def test_a_timed_wait_sets_one_timer_also_when_a_hook_comes_meanwhile(alone, monkeypatch):
    def sleep_as_a_hook_is_set():
        timers, deadlines = current_host().timers, []
        add = type(timers).add

        def add_and_hook(self, deadline, waiter):
            add(self, deadline, waiter)
            if self is timers:
                deadlines.append(deadline)
                sys.setprofile(lambda *event: None)

        with monkeypatch.context() as patch:
            patch.setattr(type(timers), "add", add_and_hook)
            time.sleep(0.01)
        sys.setprofile(None)
        return len(deadlines)

    assert alone(sleep_as_a_hook_is_set).result(PATIENCE) == 1


def test_start_returns_if_a_hook_ends_the_thread_before_it_begins(alone, monkeypatch):
    def fail(thread):
        raise vthreads.Interrupted

    def start_one():
        ran, thread = [], threading.Thread(target=lambda: ran.append(True))
        monkeypatch.setattr(launch, "_wake_starter", fail)
        thread.start()
        monkeypatch.undo()
        thread.join()
        return ran

    assert alone(start_one).result(PATIENCE) == []
