"""What must not grow with the number of threads, or with how long a program has run."""

import platform
import threading

import pytest

import vthreads
from tests.support import program, results, until_parked
from vthreads._config import FREE_THREADED
from vthreads._core import runtime


def test_active_count_lists_no_threads(alone, monkeypatch):
    threads = [alone(vthreads.park) for _ in range(20)]
    until_parked(*threads)
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "tasks", None)
        count = threading.active_count()
    for thread in threads:
        vthreads.unpark(thread)
    results(threads)
    assert count > 20


def test_active_count_agrees_with_enumerate():
    @program
    def _():
        import _thread
        import threading

        import vthreads

        vthreads.patch_all()
        stop = threading.Event()
        _thread.start_new_thread(stop.wait, ())
        vthreads.spawn(stop.wait)
        threading.Thread(target=stop.wait).start()
        counts = threading.active_count(), len(threading.enumerate())
        stop.set()
        assert counts == (3, 3), counts


def test_garbage_whose_finalizers_log_does_not_pile_up():
    @program
    def _():
        import logging
        import os
        import sys

        import vthreads

        vthreads.patch_all()
        logging.basicConfig(filename=os.devnull, level=logging.INFO)
        freed = []

        class Request:
            def __init__(self):
                self.cycle = [self, *([] for _ in range(10))]

            def __del__(self):
                logging.info("closing")
                freed.append(None)

        def serve():
            """Go on until the finalizers have caught up ten times."""
            made = 0
            for _ in range(10):
                before = len(freed)
                while len(freed) == before or made - len(freed) > 10:
                    Request()
                    made += 1
                    sum(number for number in range(1000))
                    assert made - len(freed) < most

        # Without the GIL the monitor times collections, and a busy machine may hold it up.
        most = 200_000 if "t" in sys.abiflags else 3000
        vthreads.run(serve)


@pytest.mark.skipif(FREE_THREADED, reason="that collector visits the whole heap")
def test_a_collection_skips_a_multitude_of_parked_threads_and_still_frees_their_cycles():
    @program
    def _():
        import gc
        import threading
        import time
        import weakref

        import vthreads
        from vthreads._core.monitor import untracking

        vthreads.patch_all()
        untracking.MANY_THREADS = 0
        gc.disable()
        stop = threading.Event()

        def wait():
            stop.wait(100)
            return threading.current_thread()  # This makes a cycle.

        gc.collect()
        before = len(gc.get_objects())
        threads = [vthreads.spawn(wait) for _ in range(2000)]
        while vthreads.stats().runnable:
            time.sleep(0.001)
        gc.collect()
        tracked = len(gc.get_objects()) - before
        stop.set()
        assert tracked < 1.5 * len(threads), tracked
        assert all(thread.result(20) is thread for thread in threads)
        references = list(map(weakref.ref, threads))
        del threads
        gc.collect()
        assert not any(reference() for reference in references)


def test_a_child_can_use_a_stream_that_another_thread_was_writing_to():
    @program
    def _():
        import io
        import os
        import signal
        import threading

        import vthreads

        vthreads.patch_all()
        parent, inside, go, written = os.getpid(), threading.Event(), threading.Event(), []

        class Slow(io.RawIOBase):
            def writable(self):
                return True

            def write(self, data):
                if os.getpid() == parent:
                    inside.set()
                    go.wait()
                written.append(bytes(data))
                return len(data)

        stream = io.BufferedWriter(Slow())
        stream.write(b"parent")
        writer = vthreads.spawn(stream.flush)
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            stream.write(b"child")
            stream.flush()
            os._exit(written != [b"child"])
        go.set()
        writer.join()
        assert os.waitpid(child, 0)[1] == 0 and written == [b"parent"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc" or FREE_THREADED, reason="trims glibc's heap")
def test_memory_is_returned_after_a_burst():
    @program
    def _():
        import threading

        import psutil

        import vthreads
        from tests.support import results, until

        def resident():
            return psutil.Process().memory_info().rss

        vthreads.patch_all()
        go, before, kept = threading.Event(), resident(), []

        def wait(number):
            if number % 100 == 0:
                kept.append(bytes(600))  # These lie among the stacks, so the heap cannot shrink.
            go.wait()

        threads = [vthreads.spawn(lambda n: list(map(wait, [n])), n) for n in range(30_000)]
        vthreads.run(int)
        peak = resident()
        go.set()
        results(threads)
        threads.clear()
        until(lambda: resident() - before < (peak - before) / 4)  # Without a trim, half stays.


def test_a_carrier_that_retires_just_after_a_pin_is_freed():
    @program
    def _():
        import gc

        import vthreads
        from tests.support import until
        from vthreads._core import Carrier
        from vthreads._core.scheduler import carrier
        from vthreads._os import unpatched

        carrier._LIGHT_SLEEP = 0  # It then retires before the monitor's next look.
        source, sink = unpatched.os.pipe()

        def count_carriers():
            vthreads.run(gc.collect)  # This also wakes the monitor.
            return sum(type(each) is Carrier for each in gc.get_objects())

        before = count_carriers()
        for _ in range(5):
            with vthreads.Scheduler(1) as scheduler:
                thread = (
                    vthreads.Thread.of_virtual()
                    .daemon()
                    .scheduler(scheduler)
                    .start(unpatched.os.read, source, 1)
                )
                until(lambda: vthreads.stats().pinned_carriers)
            unpatched.os.write(sink, b"x")
            thread.join()
        del scheduler, thread
        until(lambda: count_carriers() == before)
