"""A thread that overruns its slice is switched out, but only where that is safe."""

import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import vthreads
from tests.support import PATIENCE, program, quiet, results, until


@pytest.fixture
def hasty():
    """Starts threads on one carrier, with a slice of 1 ms and no spares."""
    with vthreads.Scheduler(1, time_slice=0.001) as scheduler:
        scheduler._pool._add_spare = lambda: None
        start = quiet().scheduler(scheduler).start
        yield start, scheduler._pool.counts


def loop(stop):
    while not stop:
        pass


def recursion(stop, depth=60):
    return stop or not depth or (recursion(stop, depth - 1) and recursion(stop, depth - 1))


def callbacks(stop):
    for _ in iter(lambda: bool(stop), True):
        pass


def generator(stop):
    def endless():
        while not stop:
            yield 1

    sum(endless())


def locking(stop):
    lock = threading.Lock()
    while not stop:
        with lock:
            pass


@pytest.mark.parametrize("spin", [loop, recursion, callbacks, generator, locking])
def test_a_sleeper_wakes_beside_a_thread_that_never_blocks(hasty, spin):
    start, counts = hasty
    stop = []
    sleeper = start(lambda: (time.sleep(0.02), stop.append(True)))
    results([start(spin, stop), sleeper])
    assert counts["preemptions"] > 0


def test_no_update_is_lost_that_the_gil_would_keep(hasty):
    start, counts = hasty
    total = 0

    def add():
        nonlocal total
        mine = 0
        while counts["preemptions"] < 60:
            total += 1 if mine % 2 else 2
            mine += 1 if mine % 2 else 2
        return mine

    assert sum(results([start(add) for _ in range(4)])) == total


def burn(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def test_no_preemption_keeps_the_carrier(hasty):
    start, _ = hasty
    ran = []

    def hold():
        with vthreads.no_preemption():
            vthreads.spawn(ran.append, True)
            burn(0.05)
            during = list(ran)
        loop(ran)
        return during

    assert start(hold).result(PATIENCE) == []


@pytest.mark.skipif("t" not in sys.abiflags, reason="with the GIL a preemption is cheap")
@pytest.mark.parametrize(("time_slice", "order"), [(60, ["woken", "job"]), (0, ["job", "woken"])])
def test_an_executors_worker_gives_way_between_jobs_to_a_thread_that_it_woke(time_slice, order):
    queued, computed, seen = threading.Event(), threading.Event(), []

    def compute():
        queued.wait()
        end = time.monotonic() + 0.002
        while time.monotonic() < end:
            pass
        computed.set()

    def share_out():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(compute)
            pool.submit(seen.append, "job")
            queued.set()
            computed.wait()
            seen.append("woken")

    with vthreads.Scheduler(1, time_slice=time_slice) as scheduler:
        scheduler._pool._add_spare = lambda: None
        quiet().scheduler(scheduler).start(share_out).result(PATIENCE)
    assert seen == order


def test_a_slice_of_zero_turns_preemption_off():
    with vthreads.Scheduler(1, time_slice=0) as scheduler:
        scheduler._pool._add_spare = lambda: None
        ran = []
        hog = quiet().scheduler(scheduler).start
        assert hog(lambda: (vthreads.spawn(ran.append, 1), burn(0.1), len(ran))[2]).result() == 0


@pytest.mark.parametrize("install", [sys.settrace, sys.setprofile])
def test_hooks_see_every_call_of_their_own_thread_only(hasty, install):
    start, counts = hasty

    def step():
        pass

    def traced():
        me, seen, made = threading.get_ident(), [], 0

        def hook(frame, event, arg):
            if event == "call" and frame.f_code is step.__code__:
                seen.append(threading.get_ident())

        install(hook)
        while counts["preemptions"] < 20:
            step()
            made += 1
        install(None)
        return seen == [me] * made

    assert results([start(traced) for _ in range(3)]) == [True] * 3


def test_cprofile_times_a_function_that_parks_and_is_preempted():
    @program
    def _():
        import cProfile
        import gc
        import linecache
        import pstats
        import threading
        import time

        import vthreads
        from vthreads._os.unpatched import current_frames

        vthreads.configure(parallelism=1, time_slice=0.001)
        vthreads.patch_all()
        main = threading.get_ident()
        gc.disable()  # A collection must not be under way as the profile begins.

        def main_thread_waits():
            frame = current_frames()[main]
            return "= bare_wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)

        def profiled():
            # From 3.12 cProfile has one stack for all threads, so the main thread's returns on its
            # way to the wait would end this thread's calls. That happens with OS threads too.
            while not main_thread_waits():
                time.sleep(0.001)
            profile.runcall(work)

        def work():
            gc.enable()
            time.sleep(0.15)  # long enough for the main thread to look for signals
            while not vthreads.stats().preemptions:
                sum(number for number in range(100_000))

        profile = cProfile.Profile()
        vthreads.run(profiled)
        assert pstats.Stats(profile).get_stats_profile().func_profiles["work"].cumtime >= 0.15


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is new in 3.12")
@pytest.mark.parametrize("tool", ["PROFILER_ID", "DEBUGGER_ID"])
def test_what_a_monitoring_tool_sees_of_the_runtimes_threads(tool):
    """A tool sees only the calls that they make for a thread. Finalizers do not run there."""

    def watch():
        import sys
        import threading
        import time

        import vthreads
        from vthreads._os.unpatched import get_ident

        vthreads.configure(parallelism=1)
        vthreads.patch_all()
        seen, finalized = set(), threading.Event()
        mine = {get_ident()}

        class Cycle:
            def __del__(self):
                finalized.set()

        def note(code, *_):
            seen.add((get_ident(), code.co_name))

        def work():
            mine.add(get_ident())
            cycle = Cycle()
            cycle.itself = cycle
            del cycle
            heap = []
            while not finalized.is_set():
                heap.append([[] for _ in range(1000)])
                time.sleep(0)
            vthreads.blocking(lambda: None)

        tool, events = getattr(sys.monitoring, sys.argv[1]), sys.monitoring.events
        sys.monitoring.use_tool_id(tool, "test")
        for event in events.PY_START, events.PY_RETURN:
            sys.monitoring.register_callback(tool, event, note)
        sys.monitoring.set_events(tool, events.PY_START | events.PY_RETURN)
        vthreads.run(work)
        sys.monitoring.set_events(tool, 0)
        print(*{name for ident, name in seen if ident not in mine})

    names = set(program(watch, tool).stdout.split())
    assert names == {"<lambda>", "_unmarked"}  # These are the compensated call.


def test_an_asynchronous_exception_reaches_busy_and_parked_threads(hasty):
    start, _ = hasty
    entered = []
    threads = [
        start(lambda: (entered.append(1), time.sleep(100))),
        start(lambda: (entered.append(1), loop([]))),
    ]
    until(lambda: len(entered) == 2)
    for thread in threads:
        ident, error = ctypes.c_ulong(thread.ident), ctypes.py_object(LookupError)
        assert ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error) == 1
        with pytest.raises(LookupError):
            thread.result(PATIENCE)


def test_unpatched_a_thread_is_not_switched_out_holding_a_c_lock():
    @program
    def _():
        import threading
        import time

        import vthreads

        vthreads.configure(parallelism=1, time_slice=0.001)
        lock = threading.Lock()

        def work():
            with lock:
                end = time.monotonic() + 0.02
                while time.monotonic() < end:
                    pass

        for thread in [vthreads.spawn(work) for _ in range(4)]:
            thread.result(20)
