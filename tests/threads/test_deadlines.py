"""`move_on_after`, `remaining`, the deadline object, and interrupts that stop computation."""

import itertools
import logging
import queue
import sys
import textwrap
import threading
import time
import traceback

import pytest

import vthreads
from tests.support import PATIENCE, program, quiet, until
from vthreads import Interrupted

SOON = 0.002


@pytest.fixture(scope="module")
def start():
    with vthreads.Scheduler(1, time_slice=0.001) as scheduler:
        yield quiet().scheduler(scheduler).start


def spin():
    while True:
        pass


def compute_for(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def recurse(depth=60):
    return depth and recurse(depth - 1) + recurse(depth - 1)


def loop_in_c():
    max(itertools.count(), key=lambda n: n)


def generate():
    sum(n for n in itertools.count())


def stopped(work):
    with vthreads.move_on_after(SOON, force=True) as deadline:
        work()
    return deadline.expired


def test_the_deadline_object_tells_what_is_left():
    with vthreads.timeout(100) as deadline:
        assert 90 < deadline.remaining() <= 100
        assert not deadline.expired
    assert not deadline.expired
    with vthreads.move_on_after(SOON) as deadline:
        time.sleep(PATIENCE)
        pytest.fail("the sleep was not cut short")
    assert deadline.expired
    assert deadline.remaining() == 0
    with vthreads.move_on_after(None) as deadline:
        assert (deadline.remaining(), deadline.expired) == (None, False)


def test_move_on_after_lets_an_outer_deadline_and_other_errors_through():
    with pytest.raises(TimeoutError), vthreads.timeout(SOON), vthreads.move_on_after(100):
        time.sleep(PATIENCE)
    with pytest.raises(ZeroDivisionError), vthreads.move_on_after(0):
        divmod(1, 0)


def test_remaining_is_the_nearest_deadline_that_can_interrupt():
    assert vthreads.remaining() is None
    with vthreads.timeout(100), vthreads.timeout(1000), vthreads.timeout(None):
        assert 90 < vthreads.remaining() <= 100
        with vthreads.uninterruptible():
            assert vthreads.remaining() is None
        with vthreads.TaskScope() as scope:
            inherited = scope.fork(vthreads.remaining)
        with vthreads.TaskScope(timeout=50) as scope:
            own = scope.fork(vthreads.remaining)
    assert 40 < own.result() <= 50 < inherited.result() <= 100


@pytest.mark.parametrize("work", [spin, recurse, loop_in_c, generate])
def test_force_stops_a_computation(start, work):
    assert start(stopped, work).result(PATIENCE)


def test_force_needs_neither_time_slices_nor_patching():
    def main():
        import vthreads

        def work():
            with vthreads.move_on_after(0.01, force=True) as deadline:
                while True:
                    pass
            return deadline.expired

        assert vthreads.run(work)
        with vthreads.Scheduler(1, time_slice=0) as scheduler:
            assert vthreads.Thread.of_virtual().scheduler(scheduler).start(work).result()

    program(main)


def test_the_traceback_shows_where_the_computation_was(start):
    def work():
        with vthreads.timeout(SOON, force=True):
            spin()

    with pytest.raises(TimeoutError) as caught:
        start(work).result(PATIENCE)
    frames = traceback.extract_tb(caught.value.__cause__.__traceback__)
    assert [frame.name for frame in frames][:2] == ["work", "spin"]


def test_without_force_a_computation_runs_on(start):
    def work():
        with vthreads.timeout(SOON) as deadline:
            compute_for(0.08)
        return deadline.expired

    assert start(work).result(PATIENCE)


@pytest.mark.parametrize("block", [vthreads.uninterruptible, vthreads.no_preemption])
def test_force_waits_for_the_end_of_a_protected_block(start, block):
    finished = []

    def work():
        with vthreads.move_on_after(0.02, force=True):
            with block():
                compute_for(0.08)
                finished.append(True)
            spin()

    start(work).result(PATIENCE)
    assert finished


def test_force_waits_for_a_finalizer_and_for_the_hook_of_a_queue(start):
    finished = []

    class Slow(queue.Queue):
        def _put(self, item):
            compute_for(0.04)
            finished.append(item)

        def __del__(self):
            self._put("finalizer")

    def work():
        threading.current_thread().interrupt(force=True)
        Slow().put("hook")
        spin()

    with pytest.raises(Interrupted):
        start(work).result(PATIENCE)
    assert finished[0] == "hook"
    until(lambda: finished == ["hook", "finalizer"])


LOOPS = [
    "while True: pass",
    "while n >= 0: n += 1",
    "for n in range(3): pass",
    "for n in range(3):\n   if n: continue",
    "for n in range(3):\n   if n == 7: break",
    "n = 0\nwhile n < 3: n += 1",
    "try: 1 / 0\nexcept ZeroDivisionError: pass",
    "[n for n in range(3) if n]",
]


@pytest.mark.parametrize("loop", LOOPS)
def test_force_never_skips_the_exit_of_a_block_round_a_loop(start, loop):
    class Block:
        depth = 0

        def __enter__(self):
            self.depth += 1

        def __exit__(self, *exc_info):
            self.depth -= 1

    names = {"block": Block()}
    exec("def work(n=0):\n while True:\n  with block:\n" + textwrap.indent(loop, "   "), names)
    for _ in range(10):
        assert start(stopped, names["work"]).result(PATIENCE)
        assert names["block"].depth == 0


def test_force_leaves_the_stdlibs_locks_and_queues_sound(start):
    items, event, gate = queue.Queue(), threading.Event(), threading.Semaphore()
    handler = logging.Handler()
    handler.emit = lambda record: None
    record = logging.makeLogRecord({})

    def work():
        while not event.is_set():
            with gate:
                items.put(1)
                handler.handle(record)
                event.clear()

    for _ in range(30):
        assert start(stopped, work).result(PATIENCE)
        assert items.qsize() == items.unfinished_tasks
        for lock in (gate, handler.lock, items.mutex):
            assert lock.acquire(False)
            lock.release()


def test_a_trace_function_outlasts_a_forced_interrupt(start):
    calls = []

    def work():
        sys.settrace(lambda frame, event, argument: calls.append(frame.f_code.co_name))
        stopped(spin)
        compute_for(0)

    start(work).result(PATIENCE)
    assert "compute_for" in calls


def test_a_forced_interrupt_stays_forced_and_may_come_before_the_start():
    thread = quiet().unstarted(spin)
    thread.interrupt(force=True)
    thread.interrupt()
    thread.start()
    with pytest.raises(Interrupted):
        thread.result(PATIENCE)
    thread = quiet().start(spin)
    vthreads.interrupt(thread, force=True)
    vthreads.interrupt(thread)
    with pytest.raises(Interrupted):
        thread.result(PATIENCE)


def test_a_forced_scope_stops_its_children_and_its_block(start):
    def race():
        with vthreads.TaskScope.first_success(force=True) as scope:
            scope.fork(spin)
            scope.fork(int, "7")
        return scope.result()

    def late():
        with vthreads.TaskScope(timeout=SOON, force=True) as scope:
            scope.fork(spin)
            spin()

    assert start(race).result(PATIENCE) == 7
    with pytest.raises(TimeoutError, match="scope timed out"):
        start(late).result(PATIENCE)


def test_force_passes_from_an_owner_to_its_children(start):
    def work():
        with vthreads.TaskScope() as scope:
            scope.fork(spin)

    assert start(stopped, work).result(PATIENCE)
    assert start(stopped, lambda: vthreads.run(spin)).result(PATIENCE)
    assert start(stopped, lambda: list(vthreads.parallel_map(recurse, [60]))).result(PATIENCE)
