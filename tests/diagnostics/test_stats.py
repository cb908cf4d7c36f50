import dataclasses
import time

import pytest

import vthreads
from tests.support import program


def test_stats_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        vthreads.stats().threads = 0


def test_stats_count_states_and_events():
    def check():
        import ctypes
        import dataclasses
        import os
        import threading
        import time

        import vthreads

        def until(condition):
            while not condition(vthreads.stats()):
                time.sleep(0.001)

        counts = dataclasses.asdict(vthreads.stats())
        assert counts.pop("platform_threads") == 1 and not any(counts.values())
        assert "0 virtual threads" in vthreads.dump() and not vthreads.stats().carriers

        vthreads.patch_all()
        lock = threading.Lock()
        lock.acquire()
        for call in [(lock.acquire,)] + [(vthreads.park,)] * 2 + [(time.sleep, 1000)] * 3:
            vthreads.Thread.of_virtual().daemon(True).start(*call)
        until(lambda now: not now.runnable)
        now = vthreads.stats()
        assert (now.threads, now.blocked, now.waiting, now.timed_waiting) == (6, 1, 2, 3)
        assert (now.started, now.carriers) == (6, 1)

        vthreads.run(vthreads.blocking, int)
        assert vthreads.stats().compensations == now.compensations + 1

        def spin():
            while not vthreads.stats().preemptions:
                sum(n for n in range(1000))

        vthreads.run(spin)

        readable, writable = os.pipe()
        pinning = vthreads.spawn(ctypes.CDLL(None).read, readable, ctypes.c_buffer(1), 1)
        until(lambda now: now.pins and now.pinned_carriers)
        os.write(writable, b"x")
        pinning.join()

        before = vthreads.stats().compensations
        with vthreads.Scheduler(1) as scheduler:
            vthreads.Thread.of_virtual().scheduler(scheduler).start(vthreads.blocking, int)
        while scheduler._pool in vthreads._core.runtime.pools:
            time.sleep(0.001)
        assert vthreads.stats().compensations == before + 1, "a closed scheduler's totals are kept"

    # Neither a gated call nor a bound thread would pin.
    program(check, VTHREADS_PARALLELISM=1, VTHREADS_NATIVE=0, VTHREADS_MAX_SHADOWS=0)


def test_the_scheduling_delay_shows_a_thread_that_was_kept_waiting(alone):
    def hog():
        with vthreads.no_preemption():
            end = time.monotonic() + 0.1
            while time.monotonic() < end:
                pass

    def parent():
        vthreads.spawn(hog)
        time.sleep(0.01)
        time.sleep(0.001)
        return vthreads.stats()

    stats = alone(parent).result(20)
    assert 0 <= stats.scheduling_delay <= stats.max_scheduling_delay
    assert stats.max_scheduling_delay >= 0.05


def test_a_refused_start_is_not_counted():
    def check():
        import threading

        import vthreads

        vthreads.configure(max_threads=1)
        vthreads.patch_all()
        done = threading.Event()
        vthreads.spawn(done.wait)

        def fork():
            with vthreads.TaskScope() as scope:
                scope.fork(int)

        for start in (lambda: vthreads.spawn(int), threading.Thread(target=int).start, fork):
            try:
                start()
            except (RuntimeError, ExceptionGroup):
                continue
            raise AssertionError("it was not refused")
        started = vthreads.stats().started
        done.set()
        assert started == 1, started

    program(check)
