"""`subprocess` and `os.wait*`."""

import os
import signal
import subprocess
import threading
from subprocess import PIPE

import pytest

import vthreads
from tests.io.net.support import BULK, outcome, parked
from tests.support import PATIENCE, program, results
from vthreads._io.process import children

WAITS = {
    "Popen.wait": lambda child: child.wait(),
    "Popen.wait with a timeout": lambda child: child.wait(PATIENCE),
    "waitpid": lambda child: os.WEXITSTATUS(os.waitpid(child.pid, 0)[1]),
    "waitpid for a group": lambda child: os.WEXITSTATUS(os.waitpid(-child.pid, 0)[1]),
    "wait4": lambda child: os.WEXITSTATUS(os.wait4(child.pid, 0)[1]),
}
if hasattr(os, "waitid"):
    WAITS["waitid"] = lambda child: os.waitid(os.P_PID, child.pid, os.WEXITED).si_status


@pytest.fixture
def child(keep):
    """Exits with status 7 when its input is closed."""
    return keep(subprocess.Popen(["sh", "-c", "read line; exit 7"], stdin=PIPE, process_group=0))


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_parks_until_the_child_exits(run, child, wait):
    waiter = parked(run(wait, child))
    run(child.stdin.close)
    assert waiter.result(PATIENCE) == 7


def test_a_wait_parks_on_a_system_with_no_pidfd(alone, child, monkeypatch):
    monkeypatch.setattr(children, "pidfd_open", lambda pid: None)
    waiter = parked(alone(child.wait))
    alone(child.stdin.close)
    assert waiter.result(PATIENCE) == 7


def test_a_stop_is_reported_when_asked_for(run, child):
    waiter = parked(run(os.waitpid, child.pid, os.WUNTRACED))
    child.send_signal(signal.SIGSTOP)
    try:
        assert os.WIFSTOPPED(waiter.result(PATIENCE)[1])
    finally:
        child.send_signal(signal.SIGCONT)


def test_only_one_of_two_waiters_reaps_the_child(start, child):
    waiters = [parked(start(os.waitpid, child.pid, 0)) for _ in range(2)]
    child.stdin.close()
    assert {type(outcome(waiter)) for waiter in waiters} == {tuple, ChildProcessError}


def test_an_interrupted_wait_leaves_the_child_to_be_reaped(run, child):
    waiter = parked(run(child.wait))
    waiter.interrupt()
    assert isinstance(outcome(waiter), vthreads.Interrupted)
    assert isinstance(outcome(run(child.wait, 0.002)), subprocess.TimeoutExpired)
    child.stdin.close()
    assert run(child.wait).result(PATIENCE) == 7


def test_communicate_moves_more_than_the_pipes_hold(run):
    command = ["sh", "-c", "cat; echo done >&2"]
    done = run(lambda: subprocess.run(command, input=BULK, capture_output=True)).result(PATIENCE)
    assert (done.stdout, done.stderr, done.returncode) == (BULK, b"done\n", 0)


def test_pipelines_overlap(start):
    together = threading.Barrier(3)

    def pipeline():
        with (
            subprocess.Popen(["cat"], stdin=PIPE, stdout=PIPE) as first,
            subprocess.Popen(["cat"], stdin=first.stdout, stdout=PIPE) as second,
        ):
            first.stdout.close()
            start(lambda: (first.stdin.write(BULK), together.wait(PATIENCE), first.stdin.close()))
            return second.stdout.read()

    assert results([start(pipeline) for _ in range(3)]) == [BULK] * 3


def test_a_timeout_block_kills_the_child_of_run(run):
    def bounded():
        with pytest.raises(TimeoutError), vthreads.timeout(0.02):
            subprocess.run(["sleep", "600"], capture_output=True)

    run(bounded).result(PATIENCE)


def test_a_child_starts_as_it_would_from_an_os_thread(alone):
    def describe():
        script = "ls /dev/fd; grep -s '^Sig[BI]' /proc/self/status; true"
        return subprocess.check_output(["sh", "-c", script])

    assert alone(describe).result(PATIENCE) == describe()
    assert isinstance(outcome(alone(subprocess.run, ["/no/such/program"])), FileNotFoundError)


def test_waits_for_any_child_park_and_waiting_leaves_the_descriptors_to_the_program():
    def body():
        import os
        import resource
        import subprocess

        import vthreads

        vthreads.patch_all()
        gate, opener = os.pipe()
        with vthreads.Scheduler(1) as scheduler:
            scheduler._pool._add_spare = lambda: None
            start = vthreads.Thread.of_virtual().scheduler(scheduler).start
            start(int).join()
            resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
            waiters = []
            for _ in range(32):
                waiters.append(start(subprocess.Popen(["cat"], stdin=gate).wait))
                start(int).join()
            start(os.close, opener)
            assert [waiter.result(20) for waiter in waiters] == [0] * 32

            for wait in (os.wait, lambda: os.wait3(0)):
                child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
                waiter = start(wait)
                start(child.stdin.close)
                assert waiter.result(20)[:2] == (child.pid, 0)

    program(body)
