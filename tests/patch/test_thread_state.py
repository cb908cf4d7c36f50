"""What belongs to a thread in the interpreter belongs to each virtual thread."""

import asyncio
import ctypes
import decimal
import gc
import importlib
import sys
import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE, program, results, until_parked
from vthreads._core import atomic, current_host


def own_dictionary():
    """Where C code keeps its data for the current thread."""
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))()
    return ctypes.cast(address, ctypes.py_object).value


def test_locals_contexts_and_exceptions_stay_with_their_thread(start):
    local, everyone = threading.local(), threading.Barrier(20)

    def keep(number):
        assert not vars(local) and decimal.getcontext().prec == 28
        local.number = number
        decimal.setcontext(decimal.Context(prec=number))
        try:
            raise KeyError(number)
        except KeyError:
            everyone.wait(PATIENCE)
            return local.number, decimal.getcontext().prec, sys.exception().args[0]

    for _ in range(2):  # the second time, on greenlets that have been used
        assert results([start(keep, n) for n in range(1, 21)]) == [(n, n, n) for n in range(1, 21)]


def test_a_locals_finalizer_can_use_locals_as_its_thread_ends(start):
    local, other, finalized = threading.local(), threading.local(), []

    class Value:
        def __del__(self):
            other.value = self
            finalized.append(True)

    start(lambda: setattr(local, "value", Value())).join()
    assert finalized
    assert start(lambda: vars(other)).result() == {}


def _wait_on_a_compensating_carrier(barrier):
    vthreads.blocking(barrier.wait, PATIENCE)


@pytest.mark.parametrize("wait", [threading.Barrier.wait, _wait_on_a_compensating_carrier])
def test_a_new_local_is_blank_where_an_old_one_died_while_the_thread_waited(alone, wait):
    class Counted(threading.local):
        def __init__(self):
            self.uses = 0

    latest, turn, addresses = [], threading.Barrier(2, timeout=PATIENCE), set()

    def use_each():
        for _ in range(50):
            wait(turn)
            latest[0].uses += 1
            yield vars(latest[0]).copy()
            wait(turn)

    thread, litter = alone(list, use_each()), []
    for _ in range(50):
        latest.clear()
        litter.append([{"uses": 100} for _ in range(3)])  # These take the freed values' memory.
        latest.append(Counted())
        addresses.add(id(latest[0]))
        turn.wait()
        turn.wait()
    assert thread.result(PATIENCE) == [{"uses": 1}] * 50
    assert len(addresses) < 50 or sys.version_info >= (3, 13)  # Later ones do not go by address.


def test_dead_locals_do_not_gather_in_a_thread_that_lives_on(alone):
    def use_locals_that_die_elsewhere():
        kept = [threading.local() for _ in range(100)]
        alone(kept.clear).join()
        return [key for key in own_dictionary() if "local" in str(key)]

    assert alone(use_locals_that_die_elsewhere).result(PATIENCE) == []


def test_a_finalizer_that_waits_keeps_the_values_in_its_garbages_local(alone):
    seen = []

    class Owner:
        def __init__(self):
            self.cycle, self.local = self, threading.local()
            self.local.value = "kept"

        def __del__(self):
            time.sleep(0.001)
            seen.append(self.local.value)

    alone(lambda: (Owner() and None, gc.collect())).result(PATIENCE)
    assert seen == ["kept"]


def test_two_threads_can_be_in_one_repr(alone):
    both = threading.Barrier(2)

    class Slow:
        def __repr__(self):
            both.wait(PATIENCE)
            return "slow"

    shared = [Slow()]
    assert results([alone(repr, shared) for _ in range(2)]) == ["[slow]"] * 2


def test_many_threads_run_event_loops_at_once(start):
    everyone = threading.Barrier(10)

    async def main():
        before = asyncio.get_running_loop(), asyncio.current_task()
        everyone.wait(PATIENCE)
        await asyncio.sleep(0.001)
        assert await asyncio.to_thread(vthreads.is_virtual)
        return before == (asyncio.get_running_loop(), asyncio.current_task())

    assert all(results([start(lambda: asyncio.run(main())) for _ in range(10)]))


def test_a_hook_is_not_left_on_the_carrier(alone):
    def hook(*args):
        pass

    hooked = alone(lambda: (sys.settrace(hook), vthreads.park(), sys.gettrace())[2])
    until_parked(hooked)
    assert alone(sys.gettrace).result() is None
    vthreads.unpark(hooked)
    assert hooked.result() is hook
    assert alone(sys.gettrace).result() is None


def test_threadings_hook_reaches_new_threads(monkeypatch):
    def hook(*args):
        pass

    monkeypatch.setattr(threading, "_profile_hook", hook)
    assert (
        vthreads.run(sys.getprofile)
        is vthreads.Thread.of_virtual().start(sys.getprofile).result()
        is hook
    )


if sys.version_info >= (3, 12):

    def test_a_hook_for_all_threads_reaches_parked_ones(start):
        def hook(*args):
            pass

        thread = start(lambda: (vthreads.park(), sys.getprofile())[1])
        until_parked(thread)
        threading.setprofile_all_threads(hook)
        try:
            vthreads.unpark(thread)
            assert thread.result(PATIENCE) is hook
        finally:
            threading.setprofile_all_threads(None)

    def test_a_hook_for_all_threads_reaches_ones_that_have_yielded(alone):
        turns, hooked = [], []

        def hook(*args):
            pass

        def take_turns():
            while not hooked:
                turns.append(None)
                time.sleep(0)
            return sys.getprofile()

        def set_hook():
            while len(turns) < 1000:
                time.sleep(0)
            threading.setprofile_all_threads(hook)
            hooked.append(True)

        try:
            threads = [alone(take_turns) for _ in range(10)]
            alone(set_hook).result(PATIENCE)
            assert results(threads) == [hook] * 10
        finally:
            threading.setprofile_all_threads(None)

    def test_c_code_can_set_and_remove_a_hook_on_all_threads_with_nothing_patched():
        @program
        def _():
            import ctypes
            import sys

            import vthreads
            from tests.support import until_parked
            from vthreads._core import lifecycle
            from vthreads._os import unpatched

            # The monitor is what learns of such a hook, and here it is slow to start.
            lifecycle.monitor_start.add(min(lifecycle.Stage), lambda: unpatched.sleep(0.1))

            def hook_after_a_wait():
                vthreads.park()
                return sys.getprofile()

            def outcome(thread, change):
                until_parked(thread)
                change()
                vthreads.unpark(thread)
                return thread.result()

            pointer = ctypes.c_void_p
            ignore = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.c_int, pointer)(
                lambda *event: 0
            )
            on_all, mark = ctypes.pythonapi.PyEval_SetProfileAllThreads, object()
            hooked = vthreads.spawn(lambda: (sys.setprofile(lambda *_: None), hook_after_a_wait()))
            assert outcome(hooked, lambda: on_all(None, None))[1] is None
            plain = vthreads.spawn(hook_after_a_wait)
            assert outcome(plain, lambda: on_all(ignore, ctypes.py_object(mark))) is mark
            on_all(None, None)

    def test_monitoring_sees_the_lines_of_a_frame_that_was_parked_when_it_began(alone):
        lines, monitoring = [], sys.monitoring

        def parked():
            vthreads.park()
            return "last line"

        def on_line(code, line):
            if code is parked.__code__:
                lines.append(line - code.co_firstlineno)

        thread = alone(parked)
        until_parked(thread)
        monitoring.use_tool_id(monitoring.DEBUGGER_ID, "test")
        try:
            monitoring.register_callback(monitoring.DEBUGGER_ID, monitoring.events.LINE, on_line)
            monitoring.set_events(monitoring.DEBUGGER_ID, monitoring.events.LINE)
            vthreads.unpark(thread)
            thread.join()
        finally:
            monitoring.set_events(monitoring.DEBUGGER_ID, 0)
            monitoring.free_tool_id(monitoring.DEBUGGER_ID)
        assert lines[-1:] == [2]


def test_current_exceptions_has_what_a_parked_thread_is_handling(start):
    error = KeyError()

    def handle():
        try:
            raise error
        except KeyError:
            vthreads.park()

    def listed(thread):
        entry = sys._current_exceptions()[thread.ident]
        return entry if sys.version_info >= (3, 12) else entry[1]

    threads = start(handle), start(vthreads.park)
    try:
        until_parked(*threads)
        assert [listed(thread) for thread in threads] == [error, None]
    finally:
        for thread in threads:
            vthreads.unpark(thread)


@pytest.mark.parametrize("moment", ["exit", "fork"])
def test_a_parked_threads_locals_are_finalized_where_an_os_threads_are(moment):
    def script():
        import contextvars
        import os
        import sys
        import threading
        import warnings

        if sys.argv[2] == "virtual":
            __import__("vthreads").patch_all()
        warnings.simplefilter("ignore")
        local, variable = threading.local(), contextvars.ContextVar("variable")
        stored = threading.Event()

        class Value:
            def __del__(self, write=os.write):
                write(1, b"finalized ")

        def store(local):  # Its frame keeps the local itself alive.
            local.value = Value()
            variable.set(Value())
            stored.set()
            threading.Event().wait()

        threading.Thread(target=store, args=[local], daemon=True).start()
        stored.wait()
        if sys.argv[1] == "fork":
            os.waitpid(os.fork() or os._exit(0), 0)
            os._exit(0)

    on_os_thread, on_virtual = (program(script, moment, kind).stdout for kind in ("os", "virtual"))
    assert on_virtual.count("finalized") >= on_os_thread.count("finalized") > 0


def test_an_async_exception_reaches_a_parked_thread_with_nothing_patched():
    @program
    def _():
        import ctypes

        import vthreads
        from tests.support import quiet, until_parked

        thread = quiet().start(vthreads.park)
        until_parked(thread)
        arguments = ctypes.c_ulong(thread.ident), ctypes.py_object(KeyError)
        assert ctypes.pythonapi.PyThreadState_SetAsyncExc(*arguments) == 1
        thread.join()


def test_current_frames_has_every_thread(start):
    def parked_here():
        vthreads.park()

    thread = start(parked_here)
    until_parked(thread)
    frames = sys._current_frames()
    assert {each.ident for each in threading.enumerate()} <= set(frames)
    frame, names = frames[thread.ident], []
    while frame:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    assert "parked_here" in names
    vthreads.unpark(thread)


def test_a_second_importer_waits_for_an_import_that_blocks(start, tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("import time\ntime.sleep(0.03)\nlast = object()\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        threads = [start(lambda: importlib.import_module("slow_module").last) for _ in range(10)]
        assert len(set(results(threads))) == 1
    finally:
        sys.modules.pop("slow_module", None)


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="not on this system")
def test_a_virtual_ident_never_reaches_pthreads(start):
    def clock():
        return time.clock_gettime(time.pthread_getcpuclockid(threading.get_ident()))

    thread = start(clock)
    assert thread.result(PATIENCE) > 0
    with pytest.raises(ProcessLookupError):
        time.pthread_getcpuclockid(thread.ident)


def test_a_tripwire_armed_near_the_recursion_limit_raises_nothing_of_its_own(alone):
    @atomic
    def arm():
        current_host().preemption_request.arm(1)  # The monitor may do this at any moment.

    def descend(levels):
        if levels:
            return descend(levels - 1)
        arm()
        return True

    def approach_the_limit():
        outcomes = set()
        for levels in range(sys.getrecursionlimit() - 30, sys.getrecursionlimit()):
            try:
                outcomes.add(descend(levels))
            except RecursionError:
                outcomes.add(False)
        return outcomes

    assert alone(approach_the_limit).result(PATIENCE) == {True, False}
