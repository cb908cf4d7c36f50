"""Who is bound to a shadow, who borrows one, and what happens when there are none left."""

import ctypes
import shutil
import subprocess
import sys
import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE, results, until
from vthreads._os.unpatched import get_ident


def test_each_thread_keeps_its_own_thread_locals(probe, start):
    everyone = threading.Barrier(50)

    def work(mine):
        first = probe.swap(mine)
        everyone.wait()
        return first, probe.swap(0)

    assert results([start(work, n) for n in range(50)]) == [(0, n) for n in range(50)]


def test_an_ended_threads_values_are_destroyed_and_reach_nobody(probe, alone):
    before = probe.counts()[0]
    assert [alone(probe.swap, 7).result(PATIENCE) for _ in range(20)] == [0] * 20
    assert probe.counts()[0] >= before + 20


def test_a_thread_ends_after_its_c_destructors_which_may_wait_for_a_sibling(probe, alone, pipe):
    before = probe.counts()[0]
    thread = alone(probe.swap, -pipe.fd)
    alone(time.sleep, 0.05).result(PATIENCE)
    assert thread.is_alive()
    alone(pipe.send).result(PATIENCE)
    thread.result(PATIENCE)
    assert probe.counts()[0] > before


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="`join` waits for an OS thread's too")
def test_a_c_destructor_may_wait_for_its_threads_joiner(probe, alone, pipe):
    before = probe.counts()[0]
    alone(probe.swap, -pipe.fd).result(PATIENCE)
    pipe.send()
    until(lambda: probe.counts()[0] > before)


def test_a_finalizer_may_wait_during_a_threads_first_call(run):
    @run
    def _():
        import gc
        import time

        import vthreads

        vthreads.patch_all()
        import probe

        class Cycle:
            def __del__(self):
                vthreads.run(probe.thread)
                time.sleep(0.001)

        def work(allocations):
            gc.collect()
            cycle = Cycle()
            cycle.cycle = cycle
            del cycle
            kept = [{} for _ in range(100)]  # These use up the dicts that need no allocation.
            gc.set_threshold(gc.get_count()[0] + allocations)
            same = probe.kernel_id() == probe.kernel_id()
            gc.set_threshold(700)
            return same and kept

        assert all(vthreads.run(work, allocations) for allocations in range(-2, 4))


def test_a_threads_locals_are_finalized_as_its_shadow(probe, alone):
    local, seen = threading.local(), []

    class Session:
        def __del__(self):
            seen.append((probe.swap(0), probe.thread()))

    def work():
        local.values = Session(), probe.Every()
        probe.swap(7)
        return probe.thread()

    shadow = alone(work).result(PATIENCE)
    assert seen == [(7, shadow)]


def test_a_function_of_a_pydll_uses_the_shadow_unless_it_is_cpythons(probe, alone):
    def work():
        library = ctypes.PyDLL(None)
        library.pthread_self.restype = library.PyThread_get_thread_ident.restype = ctypes.c_ulong
        assert library.pthread_self() == probe.thread()
        assert library.PyThread_get_thread_ident() == get_ident()

    alone(work).result(PATIENCE)


def test_blocking_and_nested_calls_use_the_callers_shadow(probe, passing, alone):
    def work():
        first = vthreads.blocking(probe.thread)
        return {first, probe.thread(), probe.call(probe.thread), passing.call(get_ident)}

    assert len(alone(work).result(PATIENCE)) == 1


def test_threads_borrow_one_shadow_for_a_library_that_keeps_nothing(run):
    def body():
        import threading

        import vthreads
        from vthreads._gates import gating
        from vthreads._os.unpatched import get_ident

        vthreads.patch_all()
        import passing

        everyone = threading.Barrier(500)

        def work():
            assert passing.call(get_ident) != get_ident()
            everyone.wait()
            return gating.status()

        seen = [each.result() for each in [vthreads.spawn(work) for _ in range(500)]]
        assert max(each.shadows for each in seen) < 40
        assert max(each.kept_shadows for each in seen) == 0

    run(body)


def test_a_borrowed_shadow_is_kept_once_another_library_has_run_on_it(probe, passing, alone):
    def work():
        passing.call(lambda: probe.swap(5))
        assert alone(passing.call, lambda: probe.swap(6)).result(PATIENCE) == 0
        return probe.swap(0)

    assert alone(work).result(PATIENCE) == 5


@pytest.mark.parametrize("limit", ["max_shadows is 3", "the system refuses"])
def test_at_the_limit_a_call_raises_and_all_recovers(run, limit):
    def body():
        import operator
        import sys
        import threading

        import pytest

        import vthreads
        from vthreads._gates import gating

        vthreads.patch_all()
        import passing
        import probe

        if "system" in sys.argv[1]:
            gating.compiled_if_loaded().set_limits(sys.maxsize, 3, 2, 0.01)
        else:
            vthreads.configure(max_shadows=3)
        bound, every = threading.Barrier(4), probe.Every()

        def hold(mine):
            probe.swap(mine)
            bound.wait()
            bound.wait()
            return probe.swap(0)

        def call_each_kind():
            for call in (
                probe.thread,
                lambda: passing.call(int),
                lambda: len(every),
                lambda: hash(every),
                lambda: bytes(every),
                lambda: operator.setitem(every, 0, 0),
                lambda: setattr(every, "field", 0),
                threading.get_native_id,
            ):
                with pytest.raises(RuntimeError, match=sys.argv[1]):
                    call()
            bound.wait()
            assert [each.result() for each in holders] == [1, 2, 3]
            return probe.swap(0)

        holders = [vthreads.spawn(hold, n) for n in (1, 2, 3)]
        bound.wait()
        assert vthreads.run(call_each_kind) == 0

    run(body, limit)


def test_with_a_limit_of_0_no_thread_is_bound_and_calls_still_free_the_carrier(run):
    def body():
        import threading

        import vthreads
        from vthreads._gates import gating

        vthreads.patch_all()
        import probe

        everyone = threading.Barrier(8)

        def work():
            probe.call(everyone.wait)
            threading.get_native_id()
            return gating.status().kept_shadows

        assert [each.result() for each in [vthreads.spawn(work) for _ in range(8)]] == [0] * 8

    run(body, VTHREADS_MAX_SHADOWS=0)


@pytest.mark.parametrize("count", [2100, pytest.param(10_000, marks=pytest.mark.slow)])
def test_thousands_of_threads_each_keep_their_own_value(run, count):
    def body():
        import sys
        import threading

        import vthreads

        vthreads.patch_all()
        import probe

        count = int(sys.argv[1])
        everyone = threading.Barrier(count)

        def work(mine):
            probe.swap(mine)
            everyone.wait()
            return probe.swap(0)

        threads = [vthreads.spawn(work, n) for n in range(count)]
        assert [each.result() for each in threads] == list(range(count))

    run(body, count)


@pytest.mark.parametrize("loader", ["import", "ctypes"])
def test_constructors_run_as_the_thread_that_loads_their_library(run, folder, loader):
    def body():
        import ctypes
        import sys

        import vthreads

        vthreads.patch_all()

        def load():
            if sys.argv[1] == "ctypes":
                ctypes.CDLL(sys.argv[2])
            import probe

            return probe.was_constructed_here()

        assert vthreads.run(load)

    run(body, loader, folder / "probe.so")


@pytest.fixture
def library(folder, tmp_path):
    def build(source, *flags):
        command = [shutil.which("cc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "made.so"]
        subprocess.run([*command, *flags], input=source, text=True, check=True)
        return tmp_path / "made.so"

    return build


def test_a_shadows_stack_is_as_large_as_the_limit_says(run, library):
    def body():
        import os
        import resource
        import sys

        resource.setrlimit(resource.RLIMIT_STACK, (64 << 20, resource.RLIM_INFINITY))
        call = f"vthreads.run(ctypes.CDLL({sys.argv[1]!r}).descend, 4000)"
        source = f"import ctypes, vthreads; vthreads.patch_all(); assert {call} == 4000"
        os.execv(sys.executable, [sys.executable, "-c", source])

    source = "int descend(int n) { volatile char b[4096] = {1}; return n ? descend(n-1) + *b : 0; }"
    run(body, library(source))


def test_a_shadows_stack_is_executable_if_a_library_needs_that(run, library):
    def body():
        import ctypes
        import sys

        import vthreads

        vthreads.patch_all()

        def permissions():
            where = ctypes.CDLL(sys.argv[1]).where
            where.restype = ctypes.c_size_t
            with open("/proc/self/maps") as maps:
                for span, allowed, *_ in map(str.split, maps):
                    if where() in range(*(int(each, 16) for each in span.split("-"))):
                        return allowed

        try:
            assert vthreads.run(permissions) == "rwxp"
        except OSError as error:  # From 2.41 glibc refuses such a library on any thread.
            assert "executable stack" in str(error)

    source = "void *where(void) { return __builtin_frame_address(0); }"
    run(body, library(source, "-Wl,-z,execstack"))


@pytest.mark.parametrize("allocator", ["the main thread", "a virtual thread"])
def test_a_new_thread_may_use_a_protection_key_that_its_starter_allocated(run, folder, allocator):
    def body():
        import ctypes
        import sys

        import vthreads

        vthreads.patch_all()
        libc = ctypes.CDLL(None)
        vthreads.run(libc.getpid)

        def allocate_and_start():
            key = libc.pkey_alloc(0, 0)
            return vthreads.spawn(libc.pkey_get, key).result()

        is_main = "main" in sys.argv[1]
        assert (allocate_and_start() if is_main else vthreads.run(allocate_and_start)) == 0

    libc = ctypes.CDLL(None)
    if libc.pkey_free(libc.pkey_alloc(0, 1)):
        pytest.skip("this machine has no protection keys")
    run(body, allocator)


def test_shadows_end_with_their_threads(run):
    def body():
        import os

        import vthreads
        from tests.support import until
        from vthreads._gates import gating

        vthreads.patch_all()
        import probe

        source, sink = os.pipe()
        vthreads.spawn(probe.thread).result()
        before = len(os.listdir("/proc/self/task"))
        threads = [vthreads.spawn(probe.wait, source) for _ in range(40)]
        until(lambda: gating.status().hand_offs >= 40)
        os.write(sink, bytes(40))
        assert [each.result() for each in threads] == [[]] * 40
        until(lambda: not gating.status().kept_shadows)
        spares = gating.status().shadows
        assert spares <= 16
        until(lambda: len(os.listdir("/proc/self/task")) <= before + spares + 2)

    run(body)


def test_a_shadow_does_not_take_over_the_host_of_an_ended_thread(run):
    run("""
import contextvars, threading, time
import psutil, vthreads
from tests.support import until
vthreads.patch_all()
import probe
late = contextvars.ContextVar("late")

class Late:
    def __del__(self):
        with threading.RLock():
            everyone.wait()

def knows_itself():
    in_callback = probe.call(lambda: (time.sleep(0.001), threading.get_ident())[1])
    return in_callback == threading.get_ident()

assert vthreads.run(knows_itself)
before, everyone = psutil.Process().num_threads(), threading.Barrier(5)
for _ in range(4):
    vthreads._os.unpatched.start_thread(lambda: late.set(Late()) and None, ())
everyone.wait()
until(lambda: psutil.Process().num_threads() <= before)
assert all(thread.result(20) for thread in [vthreads.spawn(knows_itself) for _ in range(10)])
""")
