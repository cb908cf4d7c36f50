"""Garbage is collected off the carriers, so finalizers and callbacks may block."""

import gc
import sys
import threading
import time
import weakref

import pytest

import vthreads
from tests.support import PATIENCE, os_thread, program, results, until_parked
from vthreads._config import FREE_THREADED
from vthreads._threads.garbage import collect_alone


class Cycle:
    def __init__(self, finalize):
        self.me, self.finalize = self, finalize

    def __del__(self):
        self.finalize()


def test_automatic_collection_happens_and_never_on_a_carrier(start):
    collectors = set()

    def litter():
        while not collectors:
            Cycle(lambda: collectors.add(os_thread()))
        return os_thread()

    assert not set(results([start(litter) for _ in range(4)])) & collectors


def test_the_collectors_thread_is_never_listed(start):
    seen = []

    def litter():
        while not seen:
            Cycle(lambda: seen.append(threading.current_thread()))

    start(litter).result(PATIENCE)
    assert {seen[0]} & set(threading.enumerate()) <= {threading.main_thread()}


def test_garbage_does_not_outrun_the_collector():
    @program
    def _():
        import vthreads

        freed = []

        class Cycle:
            def __del__(self):
                freed.append(None)

        def litter():
            most = 0
            for made in range(1_500_000):
                cycle = Cycle()
                cycle.me = cycle
                most = max(most, made - len(freed))
            return most

        assert vthreads.run(litter) < 1_000_000


def test_a_thread_pauses_for_the_collector_in_the_middle_of_its_time_slice():
    @program
    def _():
        import time

        import vthreads
        from tests.support import PATIENCE
        from vthreads._core import collector

        vthreads.configure(time_slice=60)
        pause, pauses = collector.let_catch_up, []
        collector.let_catch_up = lambda carrier: (pauses.append(carrier.task), pause(carrier))

        def litter():
            me, limit = vthreads._core.current_task(), time.monotonic() + PATIENCE
            while me not in pauses:
                assert time.monotonic() < limit
                cycle = []
                cycle.append(cycle)

        vthreads.run(litter)
        assert vthreads.stats().preemptions == 0


@pytest.mark.skipif(FREE_THREADED, reason="without the GIL a collection stops carriers by itself")
def test_carriers_pause_early_in_a_collection_and_later_only_if_they_outrun_it():
    @program
    def _():
        import math
        from types import SimpleNamespace

        from vthreads._core import collector

        state = SimpleNamespace(now=0.0, young=0)
        collector.time = SimpleNamespace(process_time=lambda: state.now)  # It is never idle.
        collector.gc = SimpleNamespace(get_count=lambda: (state.young, 0, 0), isenabled=lambda: 1)
        collector._thresholds = (1000, 10, 10)

        def look(milliseconds, young):
            """Return whether carriers pause, and whether the monitor will look again soon."""
            state.now, state.young = milliseconds / 1000, young
            soon = collector.tick(state.now) < math.inf
            return collector.behind, soon

        assert look(0, young=900) == (False, False)
        assert look(10, young=1100) == (True, True)
        collector.began, collector._taken = state.now, 1100
        assert look(15, young=0) == (True, True)
        assert look(100, young=800) == (False, True)
        assert look(110, young=1000) == (True, True)
        collector.began = None
        assert look(120, young=0) == (False, True)
        assert look(200, young=0) == (False, False)


def test_a_finalizer_can_wait_for_a_parked_siblings_lock(alone):
    lock, finalizing, done = threading.Lock(), threading.Event(), []

    def hold():
        with lock:
            finalizing.wait(PATIENCE)

    def finalize():
        finalizing.set()
        with lock:
            done.append(True)

    holder = alone(hold)
    until_parked(holder)
    results([alone(lambda: (Cycle(finalize) and None, gc.collect())), holder])
    assert done


def test_gc_shows_and_obeys_the_users_settings(start):
    before = gc.get_threshold()

    def change():
        assert gc.get_threshold() == before
        gc.set_threshold(1234, 5)
        gc.disable()
        try:
            gc.collect()
            garbage = weakref.ref(Cycle(int))
            kept = [[] for _ in range(20_000)]
            time.sleep(0.05)
            return gc.get_threshold()[:2], garbage() is not None and len(kept)
        finally:
            gc.set_threshold(*before)
            gc.enable()

    assert start(change).result(PATIENCE) == ((1234, 5), 20_000)


def test_a_collection_that_was_due_does_not_start_after_gc_disable(no_collection):
    garbage = weakref.ref(Cycle(int))
    collect_alone(2)  # as the collector's thread does, once it has decided
    assert garbage() is not None
    gc.collect()
    assert garbage() is None


def test_an_ended_thread_lets_go_of_everything_without_a_collection(start, no_collection):
    class Payload:
        pass

    local, references = threading.local(), []

    def keep(argument):
        local.value = Payload()
        references.extend(map(weakref.ref, (local.value, argument)))
        time.sleep(0.001)

    thread = start(keep, Payload())
    thread.join()
    references.append(weakref.ref(thread))
    del thread
    assert [reference() for reference in references] == [None] * 3


def test_a_parked_thread_without_references_is_not_killed(start):
    go, finished = threading.Event(), threading.Event()
    until_parked(start(lambda: go.wait(PATIENCE) and finished.set()))
    gc.collect()
    go.set()
    assert finished.wait(PATIENCE)


def test_what_only_a_parked_frame_uses_survives_a_collection():
    """As after a reload. Without the GIL, frames do not count these references."""

    @program
    def _():
        import gc
        import time

        import vthreads

        source = (
            "class Kind: size = 3\n"
            "def inner():\n"
            "    kind = Kind\n"
            "    vthreads.park()\n"
            "    return [str(n) for n in range(kind.size)]\n"
            "def outer(): return inner()\n"
        )
        for _ in range(5):
            module = {"vthreads": vthreads}
            exec(source, module)
            thread = vthreads.spawn(module["outer"])
            while thread.state.name != "WAITING":
                time.sleep(0.001)
            del module["inner"], module["Kind"]
            gc.collect()
            vthreads.unpark(thread)
            assert thread.result() == ["0", "1", "2"]


@pytest.mark.parametrize("leave", ["park", "yield_now"])
def test_so_does_what_a_thread_takes_up_just_as_a_collection_starts(leave):
    def main():
        import gc
        import sys
        import weakref

        import vthreads
        from tests.support import until, until_parked

        def keep_the_carrier():
            vthreads.park()
            kept.append(True)
            while kept:
                pass

        def on_collection(phase, info):
            if phase == "start":
                thread.start()
                until(lambda: kept)
                del module["inner"]

        gc.disable()
        vthreads.configure(parallelism=1, time_slice=0)
        kept = []
        sibling = vthreads.spawn(keep_the_carrier)
        until_parked(sibling)
        module = {"wake": vthreads.unpark, "leave": getattr(vthreads, sys.argv[1])}
        exec("def inner(other): wake(other); leave()\ndef outer(other): inner(other)", module)
        inner = weakref.ref(module["inner"])
        thread = vthreads.Thread.of_virtual().unstarted(module["outer"], sibling)
        gc.callbacks.append(on_collection)
        gc.collect()
        gc.callbacks.remove(on_collection)
        print(inner() is not None, flush=True)
        kept.clear()
        vthreads.unpark(thread)
        thread.result()

    assert program(main, leave).stdout == "True\n"


def test_so_does_the_code_of_a_function_that_is_given_another():
    @program
    def _():
        import gc
        import weakref

        import vthreads
        from tests.support import until_parked

        module = {"park": vthreads.park}
        exec("def inner(): park()", module)
        code = weakref.ref(module["inner"].__code__)
        thread = vthreads.spawn(module["inner"])
        until_parked(thread)
        module["inner"].__code__ = (lambda: None).__code__
        gc.collect()
        survived = code() is not None
        vthreads.unpark(thread)
        assert survived
        thread.result()


def test_a_collection_does_not_keep_what_a_thread_drops_meanwhile():
    @program
    def _():
        import gc
        import weakref

        import vthreads
        from tests.support import until_parked

        def rows():
            yield vthreads.park()

        def use_and_drop():
            generator = rows()
            watch = weakref.ref(generator)
            next(generator)
            del generator
            return watch() is None

        def on_collection(phase, info):
            if phase == "start":
                vthreads.unpark(thread)
                thread.join()

        gc.disable()
        thread = vthreads.spawn(use_and_drop)
        until_parked(thread)
        gc.callbacks.append(on_collection)
        gc.collect()
        assert thread.result()


def test_a_thread_can_start_from_a_finalizer(start):
    started = []
    start(
        lambda: (Cycle(lambda: started.append(vthreads.spawn(int))) and None, gc.collect())
    ).join()
    assert results(started) == [0]


@pytest.mark.skipif(
    "t" not in sys.abiflags, reason="only a free-threaded build can turn its GIL on"
)
def test_a_parked_function_survives_a_reload_with_the_gil_on():
    def script():
        import gc
        import weakref

        import vthreads
        from tests.support import until_parked

        module = {"park": vthreads.park}
        exec("def work(): park()\ndef entry(): work()", module)
        thread = vthreads.spawn(module["entry"])
        until_parked(thread)
        work = weakref.ref(module.pop("work"))
        gc.collect()
        print(work() is not None, flush=True)
        vthreads.unpark(thread)

    assert program(script, PYTHON_GIL=1).stdout == "True\n"


@pytest.mark.parametrize("fault", ["never begins", "always fails"])
def test_threads_go_on_when_a_collection_cannot_be_made(fault):
    def script():
        import sys
        import time

        import vthreads
        from vthreads._core.monitor import collector
        from vthreads._threads import garbage

        def fail(generation):
            raise MemoryError

        garbage.collect_alone = fail
        if sys.argv[1] == "never begins":
            collector.start = lambda collect: None

        def litter():
            kept = [[] for _ in range(300_000)]
            for _ in range(50):
                time.sleep(0.001)
            return len(kept)

        vthreads.patch_all()
        print(vthreads.spawn(litter).result(20))

    assert program(script, fault).stdout == "300000\n"


def test_the_runtimes_own_threads_have_begun_before_the_first_start_returns():
    def script():
        import sys

        import vthreads
        from vthreads._core import notices

        begun, begin = [], notices._begin
        notices._begin = lambda *args: (begun.append(True), begin(*args))
        sys.setswitchinterval(100)
        vthreads.spawn(int)
        print(len(begun))

    assert program(script).stdout == "2\n"
