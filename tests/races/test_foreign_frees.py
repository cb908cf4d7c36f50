"""Without the GIL, what one OS thread drops is queued for the one that made it."""

import gc
import threading
import weakref

import pytest

import vthreads
from tests.support import PATIENCE, program, until, until_parked
from vthreads._config import FREE_THREADED
from vthreads._core import atomic
from vthreads._cpython import merge_queues, sections

without_gil = pytest.mark.skipif(not FREE_THREADED, reason="with the GIL nothing is queued")


class Noisy:
    def __init__(self, finalize):
        self.finalize = finalize

    def __del__(self):
        self.finalize()


@atomic
def spin_in_section(entered, released):
    entered.append(True)
    while not released:
        pass
    for _ in range(10):  # Each jump is a place for a finalizer.
        pass


def test_a_finalizer_can_wait_for_a_thread_that_is_parked_on_its_maker(alone, no_collection):
    lock, finalizing, finalized = threading.Lock(), threading.Event(), threading.Event()

    def finalize():
        finalizing.set()
        with lock:
            finalized.set()

    def hold():
        with lock:
            finalizing.wait()

    box = []
    alone(lambda: box.append(Noisy(finalize))).join()
    until_parked(alone(hold))
    box.clear()
    assert finalized.wait(PATIENCE)


@pytest.mark.parametrize("maker", ["virtual", "platform", "compensating"])
def test_no_finalizer_runs_inside_its_makers_section(alone, no_collection, maker):
    box, entered, released, places = [], [], [], []

    def make():
        vthreads.sleep(1e-6)
        box.append(Noisy(lambda: places.append(sections.is_atomic_at(None))))
        spin_in_section(entered, released)

    if maker == "platform":
        thread = vthreads.Thread.of_platform().start(make)
    else:
        thread = alone(make) if maker == "virtual" else alone(vthreads.blocking, make)
    until(lambda: entered)
    box.clear()
    released.append(True)
    thread.result(PATIENCE)
    until(lambda: places)
    assert places == [False]


@without_gil
def test_a_finalizer_does_not_borrow_a_thread_that_holds_its_lock(alone, no_collection):
    lock, box, seen, holding = threading.Lock(), [], [], []

    def finalize():
        seen.append((vthreads.is_virtual(), threading.current_thread() in threading.enumerate()))
        with lock:
            seen.append("locked")

    def compute():
        with lock:
            holding.append(True)
            while not seen:
                pass

    alone(lambda: box.append(Noisy(finalize))).join()
    alone(compute)
    until(lambda: holding)
    box.clear()
    until(lambda: len(seen) == 2)
    assert seen == [(True, False), "locked"]


def test_a_collection_frees_what_is_queued_for_a_busy_carrier(alone, no_collection):
    box, entered, released = [], [], []
    thread = alone(lambda: (box.append(Noisy(int)), spin_in_section(entered, released)))
    until(lambda: entered)
    watch = weakref.ref(box[0])
    box.clear()
    gc.collect()
    is_freed = watch() is None
    released.append(True)
    thread.join()
    assert is_freed


@pytest.mark.parametrize("call", [lambda make: make(), vthreads.blocking])
def test_what_an_idle_os_thread_made_is_freed_without_waking_it(alone, no_collection, call):
    box, freed = [], threading.Event()
    thread = alone(call, lambda: box.append(Noisy(freed.set)))
    thread.join()
    until(lambda: thread._vthreads_task.carrier.state.name == "DOZING")
    box.clear()
    assert freed.wait(PATIENCE)


@without_gil
def test_a_platform_thread_takes_its_merge_queue_along_when_it_ends():
    def wait():
        vthreads.sleep(1e-6)
        return merge_queues._all[threading.get_ident()]

    thread = vthreads.Thread.of_platform().start(wait)
    queue = thread.result()
    until(lambda: queue not in merge_queues._all.copy().values())


@without_gil
def test_a_finalizer_that_outlives_its_threads_locals_leaves_no_host_behind():
    @program
    def _():
        import contextvars
        import threading

        import vthreads
        from tests.support import until
        from vthreads._core import known_hosts
        from vthreads._os import unpatched

        vthreads.patch_all()
        lock, variable, finalized = threading.RLock(), contextvars.ContextVar("late"), []

        class Late:
            def __del__(self):
                with lock, lock:
                    finalized.append(threading.get_ident())

        unpatched.start_thread(lambda: variable.set(Late()) and None, ())
        until(lambda: finalized)
        assert finalized[0] not in known_hosts()


@without_gil
def test_no_collection_begins_in_a_platform_threads_brief_section():
    @program
    def _():
        import gc

        import vthreads
        from vthreads._core import atomic
        from vthreads._cpython import sections

        kept, places = [], set()

        @atomic
        def allocate():
            kept.extend([[] for _ in range(100)])

        vthreads.sleep(1e-6)
        gc.callbacks.append(lambda phase, info: places.add(sections.is_atomic_at(None)))
        while not places:
            allocate()
            kept.append([])
        assert places == {False}


@without_gil
def test_an_audit_hook_can_enter_sections_as_a_merge_queue_opens_and_closes():
    @program
    def _():
        import sys

        import vthreads
        from vthreads._core import atomic, current_task, known_hosts
        from vthreads._cpython import merge_queues

        vthreads.patch_all()
        box = []

        @atomic
        def hook(event, arguments):
            current_task()

        def make_and_wait():
            box.append([])
            vthreads.run(box.clear)

        sys.addaudithook(hook)
        for _ in range(20):
            thread = vthreads.Thread.of_platform().start(make_and_wait)
            thread.join()
            assert thread.ident not in {*known_hosts(), *merge_queues._all}


def test_what_a_halted_carrier_made_is_finalized_at_exit():
    def script():
        import os

        import vthreads

        class Report:
            def __del__(self, write=os.write):
                write(1, b"finalized")

        os.report = vthreads.run(Report)

    assert program(script).stdout == "finalized"


@pytest.mark.parametrize("forker", ["main", "virtual"])
def test_a_forked_child_frees_what_its_parents_threads_made(forker):
    def script():
        import os
        import sys
        import warnings
        import weakref

        import vthreads

        class Thing:
            pass

        def fork():
            watches = [*map(weakref.ref, box)]
            if child := os.fork():
                return os.waitpid(child, 0)[1]
            box.clear()
            os._exit(any(watch() for watch in watches) or vthreads.run(int))

        warnings.simplefilter("ignore")
        with vthreads.Scheduler(1) as scheduler:
            builder = vthreads.Thread.of_virtual().scheduler(scheduler).daemon(True)
            box, done = [], []
            builder.start(lambda: box.append(Thing())).join()
            builder.start(lambda: [vthreads.sleep(1e-4) for _ in iter(lambda: bool(done), True)])
            status = fork() if sys.argv[1] == "main" else vthreads.run(fork)
            done.append(True)
        assert status == 0

    program(script, forker)


@pytest.mark.parametrize("native", ["1", "0"])
def test_producers_whose_objects_log_as_consumers_drop_them_do_not_hang(native):
    def script():
        import io
        import logging
        import queue
        import threading

        import vthreads

        vthreads.configure(parallelism=4)
        vthreads.patch_all()
        log, jobs, released = logging.Logger("jobs"), queue.Queue(20), threading.Semaphore(0)
        log.addHandler(logging.StreamHandler(io.StringIO()))

        class Job:
            def __del__(self):
                log.warning("released")
                released.release()

        def produce():
            for _ in range(300):
                jobs.put(Job())
                log.warning("queued")

        def consume():
            for _ in range(400):
                jobs.get()
                log.warning("done")

        threads = [vthreads.spawn(work) for work in [produce, consume] * 3]
        produce()
        for thread in threads:
            thread.result()
        for _ in range(1200):
            while not released.acquire(timeout=0.01):
                pass  # The main thread frees its own jobs between two waits.

    program(script, VTHREADS_NATIVE=native)


@without_gil
def test_a_finalizer_that_interrupts_the_start_of_a_section_gets_the_real_thread_state():
    @program
    def _():
        import queue
        import threading

        from vthreads._cpython import sections

        box, seen = queue.SimpleQueue(), set()

        class Dropped:
            def __del__(self):
                seen.add(sections.thread_state())

        dropper = threading.Thread(target=lambda: all(iter(box.get, None)))
        dropper.start()
        for _ in range(20_000):
            box.put(Dropped())
            for _ in range(3):
                sections.thread_state()
        box.put(None)
        dropper.join()
        assert seen and sections._BLANK_STATE not in seen


@without_gil
def test_what_was_dropped_last_is_finalized_before_the_exit_hooks():
    """A finalizer that the exit cut short would leave its locks held for those that follow."""

    def script():
        import atexit
        import time

        import vthreads

        class Job:
            def __del__(self):
                time.sleep(0.001)
                finalized.append(None)

        vthreads.patch_all()
        finalized, jobs = [], []
        atexit.register(lambda: print(len(finalized)))
        vthreads.run(lambda: jobs.extend([Job() for _ in range(20)]))
        jobs.clear()

    assert program(script).stdout == "20\n"
