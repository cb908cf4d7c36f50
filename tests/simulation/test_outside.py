"""A wait for the real world neither times out falsely nor counts as a deadlock."""

import ctypes
import queue
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import vthreads
from tests.support import PATIENCE, until, until_parked
from vthreads._os import unpatched
from vthreads._simulation import outside, run
from vthreads.testing import Deadlock, simulate

MOMENT = 0.06  # The outside takes this long, which is more than the grace in these tests.


def slowly(value=None):
    unpatched.sleep(MOMENT)
    return value


@pytest.mark.parametrize("timeout", [None, PATIENCE])
def test_a_child_process(timeout):
    def main():
        command = ["sh", "-c", f"sleep {MOMENT}; echo done; exec >&-; sleep {MOMENT}"]
        return subprocess.run(command, stdout=subprocess.PIPE, timeout=timeout).stdout

    assert simulate(main) == b"done\n"


def test_a_child_process_from_before_the_run():
    child = subprocess.Popen(["sleep", str(MOMENT)])
    assert simulate(lambda: child.wait(PATIENCE)) == 0


def test_a_timeout_for_the_outside_still_runs_out_and_a_long_sleep_beside_a_child_is_short():
    def main():
        with subprocess.Popen(["sleep", "600"]) as child:
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.02)
            time.sleep(3600)
            assert child.poll() is None
            child.kill()

    simulate(main)


@pytest.mark.parametrize("quick", [0.001, 1], ids=["slow", "quick"])
def test_a_call_on_another_os_thread(monkeypatch, quick):
    monkeypatch.setattr(run, "_QUICK_CALL", quick)
    assert simulate(lambda: vthreads.spawn(vthreads.blocking, slowly, 7).result(PATIENCE)) == 7


@pytest.mark.parametrize("quick", [0.001, 1], ids=["slow", "quick"])
def test_a_slow_call_into_c(monkeypatch, quick):
    monkeypatch.setattr(run, "_QUICK_CALL", quick)
    usleep = ctypes.CDLL(None).usleep
    assert simulate(lambda: vthreads.spawn(usleep, int(MOMENT * 1e6)).result(PATIENCE)) == 0
    assert simulate(lambda: usleep(int(MOMENT * 1e6))) == 0


def test_a_platform_thread_that_the_run_starts():
    def main():
        answers = queue.Queue()
        vthreads.Thread.of_platform().start(lambda: answers.put(slowly(7)))
        return answers.get(timeout=PATIENCE)

    assert simulate(main) == 7


def test_an_executor_outside():
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.current_thread).result()
        until(lambda: worker._vthreads_task.waiter)
        assert simulate(lambda: pool.submit(slowly, 7).result(PATIENCE)) == 7


def test_a_worker_outside_that_polls_its_queue():
    def serve():
        jobs.get(timeout=PATIENCE).put(slowly(7))

    def main():
        answers = queue.Queue()
        jobs.put(answers)
        return answers.get(timeout=PATIENCE)

    jobs = queue.Queue()
    until_parked(vthreads.spawn(serve))
    assert simulate(main) == 7


@pytest.mark.parametrize("timeout", [None, PATIENCE])
def test_a_server_outside(timeout):
    def serve():
        with listener.accept()[0] as peer:
            peer.send(slowly(b"!"))

    def main():
        with socket.create_connection(listener.getsockname(), timeout) as client:
            return client.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        until_parked(vthreads.spawn(serve))
        assert simulate(main) == b"!"


@pytest.mark.parametrize("timeout", [None, 3600])
def test_an_event_that_a_busy_thread_outside_sets_within_the_grace(monkeypatch, timeout):
    monkeypatch.setattr(outside, "GRACE", PATIENCE)
    event = threading.Event()
    threading.Timer(MOMENT, event.set).start()
    assert simulate(lambda: event.wait(timeout))


def test_a_deadlock_is_declared_after_the_grace_while_a_thread_outside_lives():
    stop = threading.Event()
    until_parked(vthreads.spawn(stop.wait, PATIENCE))
    began = time.monotonic()
    with pytest.raises(Deadlock):
        simulate(lambda: threading.Event().wait())
    assert time.monotonic() - began >= outside.GRACE
    stop.set()
