"""Calls that hold up a carrier are counted and logged, and nothing else is."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support import PATIENCE, environment, program
from vthreads._core.monitor.time_accounts import Interval, time_in_call, time_with_gil
from vthreads._os.thread_usage import Usage

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's accounts")
with_gil = pytest.mark.skipif("t" in sys.abiflags, reason="needs the GIL")

# Without `patch_all` there are no gates, so these calls keep their carrier.
CALLS = """
import ctypes, sys, time, vthreads
usleep = getattr(ctypes, sys.argv[1])(None).usleep

def query(microseconds, field):
    for _ in range(200):
        usleep(microseconds)
        time.sleep(0.001)
        if getattr(vthreads.stats(), field):
            break

vthreads.run(query, int(sys.argv[2]), sys.argv[3])
print(vthreads.dump("json"))
"""


def test_a_call_of_20_ms_is_counted_at_its_site_and_not_logged():
    done = program(CALLS, "CDLL", 20_000, "stalls")
    report = json.loads(done.stdout)
    (row,) = report["c_calls"]
    assert (row["site"]["function"], row["site"]["line"], row["stalled"]) == ("query", 7, True)
    assert row["count"] == report["stats"]["stalls"] > 0 and row["seconds"] >= 0.005
    assert (report["stats"]["pins"], report["pins"], done.stderr) == (0, [], "")


@on_linux
@with_gil
def test_a_call_that_keeps_the_gil_is_logged_with_its_own_cure():
    log = program(CALLS, "PyDLL", 200_000, "pins").stderr
    assert "kept the GIL" in log and ", in query" in log and "offload" not in log


def test_a_process_that_is_stopped_reports_no_pin():
    source = """if True:
        import ctypes, select, sys, vthreads
        def work(usleep=ctypes.CDLL(None).usleep):
            while not select.select([0], [], [], 0)[0]:
                print(flush=True)
                usleep(3000), sum(n for n in range(50_000))
        vthreads.run(work)
        sys.exit(vthreads.stats().pins)
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", source], env=environment(), **pipes) as child:
        for _ in range(3):
            os.read(child.stdout.fileno(), 4096)
            child.send_signal(signal.SIGSTOP)
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.15)
            child.send_signal(signal.SIGCONT)
        assert (child.communicate(b"\n", PATIENCE)[1], child.returncode) == (b"", 0)


@pytest.mark.parametrize(
    ("usage", "contended", "seconds"),
    [
        (Usage(), False, 0.2),
        (Usage(), True, 0.2),
        (Usage(sleeps=200), False, 0.2),
        (Usage(cpu=0.05, queued=0.1, runnable=True), False, 0.05),
        (Usage(runnable=True), False, 0),
        (Usage(queued=0.2), False, 0),
        (Usage(sleeps=40), True, 0),
    ],
    ids=["asleep", "beside computing", "polling", "computing", "queueing", "queued", "GIL wait"],
)
def test_waiting_for_a_core_or_the_gil_is_not_time_in_a_call(usage, contended, seconds):
    assert time_in_call(Interval(0, 0.2, 0, contended, Usage()), usage) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("usage", "seconds"),
    [
        (Usage(cpu=0.21, sleeps=2), 0.195),
        (Usage(sleeps=3), 0.195),
        (Usage(cpu=0.01, queued=0.2, sleeps=2), 0),
        (Usage(cpu=0.001, sleeps=40), 0),
        (Usage(cpu=0.1, sleeps=60), 0),
    ],
    ids=["computing", "asleep", "kept off its core", "another has the GIL", "taking turns"],
)
def test_only_the_carrier_that_kept_the_gil_is_blamed(usage, seconds):
    interval = Interval(0, 0.21, 0.2, True, Usage(cpu=0.4, sleeps=100))
    assert time_with_gil(interval, usage, 1) == pytest.approx(seconds)


def test_a_short_hold_of_the_gil_counts_where_no_other_thread_has_stirred():
    usage = Usage(sleeps=5)
    assert time_with_gil(Interval(0, 0.02, 0.015, True, usage), usage, 1) == pytest.approx(0.01)
    assert not time_with_gil(Interval(0, 0.02, 0.015, True, Usage(sleeps=6)), usage, 1)
