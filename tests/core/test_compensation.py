"""`blocking` and `offload`."""

import contextvars
import threading

import pytest

import vthreads
from tests.support import PATIENCE, os_thread, program, quiet, results, until


def test_the_call_runs_elsewhere_as_its_caller(start):
    variable, local, lock = contextvars.ContextVar("v"), threading.local(), threading.RLock()

    def identity():
        with lock:
            return threading.current_thread(), threading.get_ident(), variable.get(), local.value

    def change():
        variable.set("new")
        local.value = "new"

    def caller():
        variable.set("old")
        local.value = "old"
        with lock:
            assert vthreads.blocking(identity) == identity()
        assert vthreads.blocking(os_thread) != os_thread()
        vthreads.blocking(change)
        return identity()[2:]

    assert start(caller).result(PATIENCE) == ("new", "new")


def test_calls_overlap_and_the_pool_shrinks_afterwards(parallelism):
    everyone = threading.Barrier(50)
    meet = vthreads.offload(lambda: (everyone.wait(PATIENCE), os_thread())[1])
    with vthreads.Scheduler(parallelism) as scheduler:
        pool = scheduler._pool
        pool.settings = pool.settings._replace(keep_alive=0.05)
        threads = [quiet().scheduler(scheduler).start(meet) for _ in range(50)]
        assert len(set(results(threads))) == 50
        until(lambda: pool.compensators.threads == 0)


def test_at_the_cap_calls_wait_with_a_warning(caplog):
    go, inside = threading.Event(), []
    call = vthreads.offload(lambda number: (inside.append(number), go.wait(PATIENCE), number)[2])
    with vthreads.Scheduler(1, max_carriers=5) as scheduler:
        threads = [quiet().scheduler(scheduler).start(call, number) for number in range(20)]
        until(lambda: len(inside) == 4 and "max_carriers (5)" in caplog.text)
        assert scheduler._pool.compensators.threads == 4
        go.set()
        assert results(threads) == list(range(20))


def test_an_exception_comes_back(start):
    with pytest.raises(ZeroDivisionError):
        start(vthreads.blocking, divmod, 1, 0).result(PATIENCE)


def test_an_interrupt_waits_for_the_call(start):
    entered, go, steps = threading.Event(), threading.Event(), []

    def caller():
        steps.append(vthreads.blocking(lambda: (entered.set(), go.wait(PATIENCE))[1]))
        vthreads.sleep(PATIENCE)

    thread = start(caller)
    entered.wait(PATIENCE)
    thread.interrupt()
    go.set()
    with pytest.raises(vthreads.Interrupted):
        thread.result(PATIENCE)
    assert steps == [True]


def test_a_platform_thread_makes_the_call_itself():
    assert vthreads.blocking(os_thread) == os_thread()
    assert vthreads.offload(os_thread).__name__ == "os_thread"


@pytest.mark.parametrize("module", ["blocking_calls.compensation", "scheduler.bound_carrier"])
def test_an_os_thread_that_fails_to_set_up_leaves_nothing_under_its_ident(module):
    """The next OS thread may get that ident, and would write to a thread state that is freed."""
    source = f"""
        import ctypes, sys
        import vthreads
        from tests.support import until
        from vthreads._core import known_hosts
        from vthreads._core.blocking_calls import compensation
        from vthreads._cpython import sections
        import vthreads._core.{module} as failing

        def fail():
            idents.append(sections.get_ident())
            raise MemoryError

        idents, sys.unraisablehook, compensation._LONGEST_START = [], id, 0.01
        vthreads.patch_all()
        if failing is not compensation:
            ctypes.CDLL(None)  # Without gates, new threads are bound from birth now.
        failing.MovableState = fail
        vthreads.Thread.of_virtual().daemon().start(vthreads.blocking, int)
        until(lambda: idents and idents[0] not in {{**sections._registered, **known_hosts()}})
    """
    program(source, VTHREADS_NATIVE=0)
