"""`vthreads dump` and `vthreads top`, on a process whose every carrier is stuck."""

import json
import os
import pty
import signal
import subprocess
import sys
import termios

import pytest

from tests.cli.commands import command, python
from tests.support import environment, until
from vthreads._cli import client

STUCK = r"""
import ctypes, logging, os, sys, threading, time, vthreads

logging.disable()
a, b, both_hold = threading.Lock(), threading.Lock(), threading.Barrier(2)

def cross(first, second):
    with first:
        both_hold.wait()
        with second:
            pass

def idle():
    time.sleep(1000)

def jam():
    # Whatever takes one of these locks never returns.
    sys.modules["_imp"].acquire_lock(), threading._active_limbo_lock.acquire()
    logging._lock.acquire()
    ctypes.CDLL(None).read(os.pipe()[0], ctypes.c_buffer(1), 1)

threading.Thread(target=cross, args=(a, b), name="debit").start()
threading.Thread(target=cross, args=(b, a), name="\x1b[2J[bold]credit").start()
for _ in range(3000):
    threading.Thread(target=idle).start()
while vthreads.stats().runnable:
    time.sleep(0.001)
threading.Thread(target=jam, name="jammer").start()
while not vthreads.stats().pins:
    time.sleep(0.001)
print("stuck")
a.acquire()
"""


@pytest.fixture(scope="module")
def stuck(launch):
    options = "--parallelism=1", "--max-carriers=1"
    folders = {"TMPDIR": "/" + "long" * 50, "XDG_RUNTIME_DIR": "/elsewhere"}
    return launch(STUCK, *options, **folders, VTHREADS_NATIVE=0).pid  # A gated call would not pin.


def test_a_deadlock_is_diagnosed_from_another_process(stuck):
    done = command("dump", stuck)
    assert done.stdout.startswith("Found a deadlock of 2 threads"), done.stderr
    assert r'held by "\x1b[2J[bold]credit"' in done.stdout and "\x1b" not in done.stdout
    assert "3,000 threads, timed waiting" in done.stdout and len(done.stdout.splitlines()) < 50
    assert '"jammer" #3003 (on carrier-0) has pinned its carrier' in done.stdout
    assert ", in jam\n" in done.stdout and '"MainThread" (platform thread)' in done.stdout


def test_json_lists_every_thread(stuck):
    report = json.loads(command("dump", stuck, "--json").stdout)
    assert (report["version"], report["pid"]) == (1, stuck)
    assert sum(thread["virtual"] for thread in report["threads"]) == 3003
    first_two = sorted(thread["id"] for thread in report["threads"] if thread["virtual"])[:2]
    assert [sorted(cycle) for cycle in report["deadlocks"]] == [first_two]
    assert [carrier["state"] for carrier in report["carriers"]] == ["pinned"]


def test_top_prints_one_view_when_piped(stuck):
    view = command("top", stuck, "--interval", 0.1).stdout
    rows = [" ".join(line.split()) for line in view.splitlines()]
    assert any(row.startswith("carrier-0 pinned") and "jammer for" in row for row in rows)
    assert any(row.startswith("~3,000") and "sleep idle (app.py:14)" in row for row in rows)
    assert any(row.startswith("2 ") and "lock cross (app.py:10)" in row for row in rows)
    assert rows[-1].endswith("jam (app.py:20)") and "MiB" in view
    assert "1 deadlock" in view and r"\x1b[2J[bold]credit" in view and "\x1b" not in view


def test_top_updates_a_terminal_and_restores_it_on_q(stuck):
    screen, terminal = pty.openpty()
    modes = termios.tcgetattr(terminal)
    words = [sys.executable, "-m", "vthreads", "top", str(stuck), "--interval", "0.1"]
    with subprocess.Popen(
        words, stdin=terminal, stdout=terminal, env=environment(TERM="xterm")
    ) as top:
        try:
            shown = b""
            while shown.count(b"1 deadlock") < 3:
                shown += os.read(screen, 65536)
            os.write(screen, b"q")
            while b"\x1b[?1049l" not in shown:  # back from the alternate screen
                shown += os.read(screen, 65536)
            assert top.wait() == 0 and termios.tcgetattr(terminal) == modes
        finally:
            top.kill()
            os.close(screen)
            os.close(terminal)


def test_top_without_rich_says_how_to_get_it(stuck):
    code = "import sys; sys.modules['rich'] = None; from vthreads._cli import main; exit(main())"
    done = python("-c", code, "top", stuck)
    assert done.returncode == 1 and done.stderr.endswith("pip install rich\n")


def test_a_stopped_process_is_said_to_be(stuck):
    os.kill(stuck, signal.SIGSTOP)
    try:
        until(lambda: client.find_process(stuck).status() == "stopped")
        with pytest.raises(client.Failure, match="is stopped; resume it"):
            client.ask(stuck, "text", 0.1)
    finally:
        os.kill(stuck, signal.SIGCONT)


def test_a_process_that_is_not_listening_gets_advice(launch):
    child = launch("print('ready'); input()", VTHREADS_INSPECT=0)
    done = command("dump", child.pid)
    assert done.returncode == 1 and "is not listening" in done.stderr
    assert "VTHREADS_INSPECT=1" in done.stderr and "vthreads run" in done.stderr
    child.communicate("\n")
    with pytest.raises(client.Failure, match="there is no process"):
        client.ask(child.pid, "text", 1)


def test_joins_between_platform_threads_are_followed(launch):
    source = """
        import threading
        lock = threading.Lock()
        with lock:
            thread = threading.Thread(target=lock.acquire, name="other")
            thread.start()
            print("joining")
            thread.join()
    """
    child = launch(source, "--no-threads")
    until(lambda: client.ask(child.pid, "text", 20).startswith("Found a deadlock of 2 threads"))


def test_a_finalizer_that_never_returns_does_not_silence_the_socket(launch):
    source = """
        import gc, threading, time, vthreads
        from vthreads._core.monitor.standby import standby

        class Trap:
            def __del__(self):
                lock.acquire()

        lock = threading.Lock()
        lock.acquire()
        for _ in range(3000):  # reading their frames makes a collection due
            vthreads.spawn(lambda: vthreads.park())
        while vthreads.stats().runnable or not standby.asleep:
            time.sleep(0.001)
        gc.collect()
        trap = Trap()
        trap.cycle = trap
        del trap
        print("set")
        input()
    """
    child = launch(source)
    for _ in range(3):
        assert "3,000 threads, waiting" in client.ask(child.pid, "text", 20)


MASTER = """
    import os, sys, time, vthreads

    library = {}
    source = "import time\\ndef acquire(): time.sleep(1000)"
    exec(compile(source, "/lib/site-packages/library/pool.py", "exec"), library)

    def view():
        library["acquire"]()

    ready, report = os.pipe()
    workers = []
    for count in (2, 3):
        if not (pid := os.fork()):
            vthreads.configure(inspect=True)
            threads = [vthreads.spawn(view) for _ in range(count)]
            while vthreads.stats().runnable:
                time.sleep(0.001)
            os.write(report, b".")
            threads[0].join()
        workers.append(pid)
        os.read(ready, 1)
    print(*workers)
    input()
"""


def test_a_masters_workers_are_covered_and_waits_are_shown_in_the_programs_own_code(launch):
    master = launch(MASTER, "--no-inspect")
    workers = sorted(map(int, master.said.split()))
    report = json.loads(command("dump", master.pid, "--json").stdout)
    assert (report["pid"], [each["pid"] for each in report["workers"]]) == (master.pid, workers)
    view = command("top", master.pid, "--interval", 0.1).stdout
    rows = [" ".join(line.split()) for line in view.splitlines()]
    assert f"Workers {workers[0]}, {workers[1]}" in rows and f"{workers[1]} carrier-0" in view
    assert any(row.startswith("5 ") and row.endswith("sleep view (app.py:9)") for row in rows)


@pytest.mark.slow
def test_a_silent_worker_hides_no_other(launch):
    master = launch(MASTER)
    stopped, running = map(int, master.said.split())
    os.kill(stopped, signal.SIGSTOP)
    until(lambda: client.find_process(stopped).status() == "stopped")
    done = command("dump", master.pid, "--timeout", 3)
    assert done.returncode == 1 and f"process {stopped} is stopped" in done.stderr
    assert all(f"=== Process {pid} ===" in done.stdout for pid in (master.pid, running))
