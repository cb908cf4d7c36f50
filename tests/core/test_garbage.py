"""Garbage is collected by the thread that sets the collection off, and finalizers may wait."""

import ctypes
import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest

import vthreads
from tests.support import (
    PATIENCE,
    ROOT,
    Cycle,
    environment,
    litter_until,
    program,
    results,
    until_parked,
)
from vthreads._config import FREE_THREADED
from vthreads._core import Pinned, atomic
from vthreads._cpython import raw_memory, sections

with_gil = pytest.mark.skipif(FREE_THREADED, reason="that collector works differently")


def test_a_finalizer_has_the_ident_locals_and_locks_of_the_thread_that_allocates():
    @program
    def _():
        import threading

        import vthreads

        vthreads.patch_all()
        local, lock, seen = threading.local(), threading.RLock(), []

        def holds_lock():
            with lock:
                try:
                    yield
                finally:
                    seen.append((threading.get_ident(), local.name))

        def work():
            local.name = "worker"
            abandoned = [holds_lock()]
            next(abandoned[0])
            abandoned.append(abandoned)
            del abandoned
            while not seen:
                cycle = []
                cycle.append(cycle)

        thread = vthreads.spawn(work)
        thread.join()
        assert seen == [(thread.ident, "worker")], seen
        assert lock.acquire(blocking=False)


@with_gil
def test_the_main_threads_garbage_is_finalized_there_while_the_runtime_is_busy():
    @program
    def _():
        import sqlite3

        import vthreads

        vthreads.patch_all()
        vthreads.Thread.of_virtual().daemon(True).start(list, map(vthreads.sleep, [1e-4] * 10**6))
        database = sqlite3.connect(":memory:")
        database.execute("create table saved (row)")

        class Row:
            def __init__(self):
                self.cycle = self

            def __del__(self):
                database.execute("insert into saved values (1)")

        for _ in range(100):
            Row()
            [[] for _ in range(5000)]
        assert database.execute("select count(*) from saved").fetchone() == (100,)


@pytest.mark.parametrize("kind", ["of_platform", "of_virtual"])
def test_an_os_thread_collects_its_own_garbage_while_virtual_threads_only_sleep(kind):
    def script():
        import sys
        import threading

        import vthreads
        from tests.support import litter_until
        from vthreads._core import bind_new_threads

        vthreads.patch_all()
        vthreads.Thread.of_virtual().daemon(True).start(list, map(vthreads.sleep, [1e-3] * 10**6))
        vthreads.run(int)
        bind_new_threads("a library")
        freed = []
        litterer = getattr(vthreads.Thread, sys.argv[1])().start(
            litter_until, lambda: freed, lambda: freed.append(threading.get_ident())
        )
        litterer.result()
        assert freed[0] == litterer.ident

    program(script, kind)


def test_no_finalizer_runs_inside_a_section_and_none_is_lost_there(start):
    places = []

    @atomic
    def allocate():
        for _ in range(3000):
            Cycle(lambda: places.append(sections.is_atomic_at(None)))

    def work():
        allocate()
        litter_until(lambda: len(places) >= 3000, int)

    start(work).result(PATIENCE)
    assert places == [False] * 3000


@with_gil
def test_no_finalizer_runs_where_its_thread_could_not_wait_for_a_sibling(alone):
    finalized = []

    def work():
        with Pinned():
            for _ in range(3000):
                Cycle(lambda: finalized.append(threading.get_ident()))
            return threading.get_ident() in finalized

    assert not alone(work).result(PATIENCE)


@with_gil
def test_collections_that_are_put_off_leave_the_older_generations_their_turns():
    @program
    def _():
        import gc

        import vthreads
        from vthreads._core import atomic

        @atomic
        def allocate():
            return [[] for _ in range(100_000)]

        gc.collect()
        gc.set_threshold(700, 1000)
        vthreads.run(allocate)
        assert gc.get_count()[1] < 20  # It counts the young collections that were not put off.


@with_gil
@pytest.mark.skipif((3, 14) <= sys.version_info < (3, 14, 5), reason="that collector is lazier")
def test_a_loop_that_enters_the_runtime_after_each_allocation_still_collects(start):
    def litter():
        for _ in range(20_000):
            cycle = []
            cycle += (cycle,)
            vthreads.yield_now()

    before = sum(each["collected"] for each in gc.get_stats())
    start(litter).result(PATIENCE)
    assert sum(each["collected"] for each in gc.get_stats()) - before > 10_000


def test_callbacks_are_the_users_alone_and_may_wait(alone):
    phases = []

    def callback(phase, info):
        time.sleep(0.001)
        phases.append((phase, threading.get_ident()))

    def collect():
        before = gc.callbacks[:]
        gc.callbacks[:] = [callback]
        try:
            gc.collect()
        finally:
            gc.callbacks[:] = before
        return before

    thread = alone(collect)
    assert not [each for each in thread.result(PATIENCE) if "vthreads" in repr(each)]
    assert phases[:2] == [("start", thread.ident), ("stop", thread.ident)]


def test_hooks_do_not_see_the_runtimes_part_in_a_collection(alone):
    def profile():
        files = set()
        sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
        try:
            [[] for _ in range(20_000)]
        finally:
            sys.setprofile(None)
        return files

    assert not [file for file in alone(profile).result(PATIENCE) if "collector" in file]


def test_hooks_are_back_on_after_a_collection_with_users_callbacks(alone):
    def collect_and_profile():
        events = []
        gc.callbacks.append(lambda phase, info: None)
        gc.collect(0)
        gc.callbacks.pop()
        sys.setprofile(lambda frame, event, argument: events.append(event))
        sys.setprofile(None)
        return events

    assert alone(collect_and_profile).result(PATIENCE)


def test_an_interrupt_is_not_swallowed_by_a_finalizer(alone, no_collection):
    steps = []

    def work():
        Cycle(lambda: (time.sleep(0.001), steps.append("finalized")))
        threading.current_thread().interrupt()
        gc.collect()
        with pytest.raises(vthreads.Interrupted):
            time.sleep(PATIENCE)

    alone(work).result(PATIENCE)
    assert steps == ["finalized"]


def test_collect_waits_for_another_threads_collection(alone, no_collection):
    inside, go = threading.Event(), threading.Event()
    first = alone(lambda: (Cycle(lambda: (inside.set(), go.wait(PATIENCE))) and None, gc.collect()))
    assert inside.wait(PATIENCE)
    garbage = weakref.ref(Cycle(int))
    second = alone(lambda: (gc.collect(), garbage())[1])
    until_parked(second)
    go.set()
    assert second.result(PATIENCE) is None
    first.join()


# A finalizer resurrects an object and waits. Another thread frees it from deep in its own C stack.
_RESURRECTING = """
import gc, sys, greenlet, vthreads
vthreads.configure(parallelism=1)
pool, done = [], []

def wait():
    if sys.argv[1] == "own greenlet":
        greenlet.greenlet(vthreads.sleep).switch(1e-3)
    else:
        vthreads.sleep(1e-3)

class Connection:
    def __init__(self, buffer):
        self.cycle = self
        self.buffer = buffer
    def __del__(self):
        pool.append(vars(self).pop("buffer"))
        wait()

def drop(levels):
    return list(map(drop, [levels - 1])) if levels else pool.clear()

def litter():
    for _ in range(100):
        Connection([[]])
        Connection([[]])
        gc.collect(0)
    done.append(True)

def drop_all():
    while not done:
        drop(10)
        vthreads.sleep(1e-5)

for thread in [vthreads.spawn(litter), vthreads.spawn(drop_all)]:
    thread.result()
pool.clear()
gc.collect()
"""


@pytest.mark.parametrize("how", ["directly", "own greenlet"])
def test_what_a_parked_finalizer_has_resurrected_can_be_freed(how):
    assert program(_RESURRECTING, how, PYTHONMALLOC="debug").stderr == ""


@with_gil
def test_a_wait_that_cannot_be_made_safe_keeps_its_carrier_and_says_so():
    fail = (
        "from vthreads._cpython import raw_memory\nraw_memory.word_at = lambda address: open('/')\n"
    )
    done = program(fail + _RESURRECTING, "directly", PYTHONMALLOC="debug")
    assert "vthreads cannot make that safe" in done.stderr


def test_probing_an_address_leaves_the_programs_ctypes_errno_alone():
    word = ctypes.c_size_t(7)
    ctypes.set_errno(42)
    assert raw_memory.word_at(ctypes.addressof(word)) == 7
    assert raw_memory.word_at(8) is None
    assert ctypes.get_errno() == 42


def test_finalizers_that_log_sleep_lock_and_resurrect_leave_the_heap_sound():
    done = subprocess.run(
        [sys.executable, "-m", "tests.soak", "--seconds", "1", "--only", "finalizers"],
        cwd=ROOT,
        env=environment(PYTHONMALLOC="debug"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@with_gil
def test_a_child_can_collect_though_another_thread_was_collecting_at_the_fork():
    @program
    def _():
        import gc
        import os
        import threading
        import warnings
        import weakref

        import vthreads
        from tests.support import Cycle

        warnings.simplefilter("ignore")
        vthreads.patch_all()
        inside = threading.Event()

        def collect_slowly():
            Cycle(lambda: (inside.set(), vthreads.sleep(0.05)))
            gc.collect()

        vthreads.spawn(collect_slowly)
        inside.wait()
        if not (child := os.fork()):
            garbage = weakref.ref(Cycle(int))
            gc.collect()
            os._exit(garbage() is not None)
        assert os.waitpid(child, 0)[1] == 0


def test_a_long_collection_is_not_reported_as_a_pin():
    @program
    def _():
        import gc

        import vthreads

        gc.disable()
        heap = [[] for _ in range(6_000_000)]
        vthreads.run(lambda: [vthreads.sleep(0.02), gc.collect(), vthreads.sleep(0.02)])
        assert heap and vthreads.stats().stalls == 0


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


def test_the_monitor_has_begun_before_the_first_start_returns():
    def script():
        import sys

        import vthreads
        from vthreads._core import lifecycle

        begun = []
        lifecycle.monitor_start.add(lifecycle.Stage.TOOLS, lambda: begun.append(True))
        sys.setswitchinterval(100)
        vthreads.spawn(int)
        print(len(begun))

    assert program(script).stdout == "1\n"
