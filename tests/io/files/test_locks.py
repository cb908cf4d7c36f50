"""File locks and the semaphores and pipes of `multiprocessing`."""

import fcntl
import multiprocessing
import os
import struct
import subprocess
import sys

import pytest

import vthreads
from tests.support import PATIENCE, program, results, until_parked

context = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "lock").touch()
    return tmp_path / "lock"


def test_hundreds_queue_for_a_flock_and_its_holder_still_runs(capped, path):
    turns = []

    def take_turn():
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            turns.append("in")
            os.fsync(file)
            turns.append("out")

    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        waiting = [capped(take_turn) for _ in range(200)]
        until_parked(*waiting)
        capped(vthreads.blocking, fcntl.flock, file, fcntl.LOCK_UN).result(PATIENCE)
        results(waiting)
    assert turns == ["in", "out"] * 200


@pytest.mark.parametrize(
    "lock",
    [
        lambda file: fcntl.lockf(file, fcntl.LOCK_EX, 10),
        lambda file: os.lockf(file.fileno(), os.F_LOCK, 0),
        lambda file: fcntl.fcntl(
            file, fcntl.F_SETLKW, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
        ),
    ],
    ids=["lockf", "os.lockf", "fcntl"],
)
def test_a_record_lock_waits_for_another_process(alone, path, lock):
    hold = "import fcntl, sys; f = open(sys.argv[1], 'w'); fcntl.lockf(f, 2); print(); input()"
    command = [sys.executable, "-uSc", hold, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as holder, open(path, "w") as file:
        holder.stdout.readline()
        waiter = alone(lock, file)
        until_parked(waiter)
        alone(holder.communicate, b"\n").result(PATIENCE)
        waiter.result(PATIENCE)


def test_a_free_lock_is_taken_in_place_and_errors_are_as_ever(alone, path, compensated):
    with open(path) as file, open(path) as other:
        alone(fcntl.flock, file, fcntl.LOCK_EX).result(PATIENCE)
        with pytest.raises(BlockingIOError):
            alone(fcntl.flock, other, fcntl.LOCK_EX | fcntl.LOCK_NB).result(PATIENCE)
        with pytest.raises(OSError, match="Bad file"):
            alone(fcntl.lockf, file, fcntl.LOCK_EX).result(PATIENCE)
        with pytest.raises(TypeError):
            alone(fcntl.flock, file, "2").result(PATIENCE)
    assert not compensated


def test_a_timeout_ends_a_wait_for_a_lock(alone, path):
    def briefly(fn, *args):
        with pytest.raises(TimeoutError), vthreads.timeout(0.01):
            fn(*args)

    with open(path) as file, open(path) as other:
        fcntl.flock(file, fcntl.LOCK_EX)
        alone(briefly, fcntl.flock, other, fcntl.LOCK_SH).result(PATIENCE)
    alone(briefly, context.Semaphore(0).acquire).result(PATIENCE)


def test_hundreds_wait_for_an_event_that_a_sibling_sets(capped):
    event = context.Event()
    waiting = [capped(event.wait, PATIENCE) for _ in range(200)]
    until_parked(*waiting)
    capped(event.set).result(PATIENCE)
    assert results(waiting) == [True] * 200


def test_a_recursive_lock_belongs_to_its_virtual_thread(alone):
    lock = context.RLock()

    def intrude():
        with pytest.raises(AssertionError, match="not owned"):
            lock.release()
        return lock.acquire(False), lock.acquire(timeout=0.001), lock._semlock._is_mine()

    def hold():
        with lock, lock:
            assert vthreads.blocking(lock._semlock._is_mine)
            assert lock._semlock._count() == 2
            return alone(intrude).result(PATIENCE)

    assert alone(hold).result(PATIENCE) == (False, False, False)
    assert lock.acquire(False)


@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_a_lock_excludes_virtual_and_platform_threads(start, kind):
    lock, total = getattr(context, kind)(), [0]

    def add():
        for _ in range(30):
            with lock:
                seen = total[0]
                vthreads.yield_now()
                total[0] = seen + 1

    threads = [start(add) for _ in range(5)]
    add()
    results(threads)
    assert total == [180]


def test_queues_and_pipes_wait_for_a_sibling(alone):
    queue, (near, far) = context.SimpleQueue(), context.Pipe()
    large = bytes(1 << 20)
    waiting = [alone(queue.get), alone(queue.get), alone(near.recv)]
    until_parked(*waiting)
    results([alone(queue.put, large), alone(queue.put, large), alone(far.send, large)])
    assert results(waiting) == [large] * 3
    for each in (queue, near, far):
        each.close()


def test_locks_from_before_patching_and_pools_work():
    def main():
        import multiprocessing

        import vthreads

        context = multiprocessing.get_context("fork")
        lock = context.RLock()
        lock.acquire()
        vthreads.patch_all()

        def hold():
            with lock:
                return vthreads.run(lock.acquire, False)

        assert not vthreads.run(lock.acquire, False)
        lock.release()
        assert not vthreads.run(hold)
        with context.Pool(2) as pool:
            assert vthreads.run(pool.map, abs, [-1, -2]) == [1, 2]

    program(main)
