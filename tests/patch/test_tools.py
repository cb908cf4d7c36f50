"""What profilers, samplers and debuggers see."""

import asyncio
import os
import socket
import sqlite3
import sys
import threading

import pytest

import vthreads
from tests.support import PATIENCE, program, results, until, until_parked
from vthreads._io.files import pace


def test_the_innermost_frame_is_the_programs_own(alone):
    lock, entered = threading.Lock(), threading.Event()

    def wait():
        with lock:
            pass

    def compensate():
        vthreads.offload(lock.acquire)()
        lock.release()

    def compute():
        entered.set()
        while running:
            pass

    running = True
    with lock:
        threads = [alone(wait), alone(compensate)]
        until_parked(threads[0])
        until(lambda: threads[1]._vthreads_task.waiter)
        threads.append(alone(compute))
        try:
            assert entered.wait(PATIENCE)
            wanted = [wait.__code__, compensate.__code__, compute.__code__]

            def sample():
                frames = sys._current_frames()
                return [frames[thread.ident].f_code for thread in threads]

            until(lambda: alone(sample).result(PATIENCE) == wanted)
        finally:
            running = False
    results(threads)


def test_the_runtimes_threads_are_not_sampled():
    def sample():
        import sys
        import threading

        import vthreads

        vthreads.patch_all()
        vthreads.run(vthreads.offload(int))
        assert list(sys._current_frames()) == [threading.get_ident()]

    program(sample)


def test_a_profile_hook_sees_the_c_calls_of_patched_methods(alone):
    def work():
        connection, (near, far) = sqlite3.connect(":memory:"), socket.socketpair()
        seen = set()
        sys.setprofile(lambda frame, event, arg: event == "c_call" and seen.add(arg.__name__))
        with near, far:
            near.send(b"x")
            far.recv(1)
        connection.executescript("begin")
        connection.rollback()
        connection.close()
        sys.setprofile(None)
        return seen

    assert alone(work).result(PATIENCE) >= {"send", "recv", "executescript", "rollback", "close"}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is new in 3.12")
def test_every_monitoring_id_is_the_programs_and_preemption_uses_a_spare():
    def take_ids():
        import sys
        import time

        import vthreads

        vthreads.patch_all()

        def preempt():
            stop = []

            def compute():
                while not stop:
                    pass

            def outlast():
                busy = vthreads.spawn(compute)
                time.sleep(0.001)
                stop.append(None)
                busy.join()

            vthreads.run(outlast)

        for spare in (4, 0):
            preempt()
            assert [sys.monitoring.get_tool(tool) for tool in range(6)] == [None] * 6
            for tool in range(6):
                sys.monitoring.use_tool_id(tool, "mine")
            sys.monitoring.free_tool_id(spare)
            preempt()
            for tool in range(6):
                sys.monitoring.free_tool_id(tool)

    program(take_ids, VTHREADS_PARALLELISM=1)


LOOP = asyncio.AbstractEventLoop()
RARE_FIELDS = {
    "origin": (sys.set_coroutine_origin_tracking_depth, sys.get_coroutine_origin_tracking_depth, 3),
    "finalizer": (
        lambda hook: sys.set_asyncgen_hooks(finalizer=hook),
        lambda: sys.get_asyncgen_hooks().finalizer,
        print,
    ),
    "loop": (asyncio._set_running_loop, asyncio._get_running_loop, LOOP),
}


@pytest.mark.parametrize("field", RARE_FIELDS)
def test_a_field_that_is_set_alone_stays_with_its_thread(alone, field):
    write, read, value = RARE_FIELDS[field]

    def keep():
        write(value)
        return vthreads.spawn(read).result(), read()

    other, own = alone(keep).result(PATIENCE)
    assert not other and own == value
    assert not alone(read).result(PATIENCE)


def test_a_trace_hook_can_jump_after_another_thread_has_stopped_in_its_own(alone):
    other_has_stopped, has_jumped = threading.Event(), threading.Event()

    def target():
        steps = []
        steps.append("skipped")
        return steps

    def stop_at_call(frame, event, arg):
        other_has_stopped.set()
        has_jumped.wait(PATIENCE)

    def jump(frame, event, arg):
        if event == "line" and frame.f_lineno == target.__code__.co_firstlineno + 2:
            others.append(alone(traced, stop_at_call))
            other_has_stopped.wait(PATIENCE)
            try:
                frame.f_lineno += 1
            finally:
                has_jumped.set()
        return jump if frame.f_code is target.__code__ else None

    def traced(hook):
        sys.settrace(hook)
        return target()

    others = []
    assert alone(traced, jump).result(PATIENCE) == []
    assert results(others) == [["skipped"]]


def test_an_audit_hook_may_ask_for_the_current_thread():
    def audit():
        import sys
        import threading

        import vthreads

        vthreads.patch_all()
        depth = threading.local()

        def hook(event, args):
            depth.now = getattr(depth, "now", 0) + 1
            if depth.now == 5:
                print("The hook has recursed.")
            if depth.now < 5:
                threading.current_thread()
            depth.now -= 1

        sys.addaudithook(hook)
        vthreads.run(vthreads.blocking, int)
        assert len(threading.enumerate()) == 1

    assert program(audit).stdout == ""


@pytest.mark.parametrize("owed", [0, 100], ids=["quick disk", "slow disk"])
def test_no_hook_runs_inside_os_open_once_the_file_exists(alone, tmp_path, monkeypatch, owed):
    monkeypatch.setattr(pace.metadata, "owed", owed)

    def create(path):
        opened, events, paths = [], [], map(os.open, [path], [os.O_CREAT])

        def hook(frame, event, arg):
            if event == "c_return" and path.exists():
                events.append(list(opened))

        sys.setprofile(hook)
        opened.extend(paths)
        sys.setprofile(None)
        os.close(opened[0])
        return events == [opened]

    assert create(tmp_path / "platform")
    assert alone(create, tmp_path / "virtual").result(PATIENCE)
