"""Every scenario survives the explorer, and the explorer finds and replays planted faults."""

import re
import subprocess
import sys
import threading

import pytest

from tests.races.scenarios import SCENARIOS
from tests.support import ROOT, environment, program

pytestmark = pytest.mark.timeout(240)


def explore(*arguments):
    command = [sys.executable, "-m", "tests.races", *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=environment(VTHREADS_NATIVE=0)
    )


SEARCHES = [
    pytest.param(["--preemptions", "0", "--samples", "3"], id="brief"),
    pytest.param(["--samples", "30"], id="thorough", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=SEARCHES)
def reports(request):
    """By scenario. They are explored together, since that uses every core."""
    done = explore(*request.param)
    assert not done.stderr
    _, *parts = re.split(r"^(\w+): (?=passed|FAILED)", done.stdout, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(reports, name):
    if not reports[name].startswith("passed"):
        pytest.fail(reports[name], pytrace=False)


@pytest.mark.parametrize(
    ("fault", "name", "search", "symptom"),
    [
        ("lost_wake_up", "every_joiner_sees_the_end", ["--samples", "0"], "deadlock"),
        ("double_wake_up", "one_of_two_wakers_wins", ["--samples", "0"], "double wake-up"),
        ("double_wake_up", "one_of_two_wakers_wins", ["--preemptions", "0"], "double wake-up"),
    ],
    ids=["lost", "double", "double, by seed"],
)
def test_a_planted_fault_is_found_and_replays(fault, name, search, symptom):
    found = explore(name, "--plant", fault, *search)
    assert found.returncode == 1
    assert symptom in found.stdout
    assert "is preempted" in found.stdout, "the fault should need a race to show"

    replayed = explore(*found.stdout.rpartition("Replay: python -m tests.races")[2].split())
    assert replayed.returncode == 1
    moves = [done.stdout.partition("last moves")[2] for done in (found, replayed)]
    assert moves[0] == moves[1]


def test_threads_can_stop_the_world_at_once():
    """This race is inside the interpreter, out of the explorer's sight, so it is left to chance."""

    def race():
        import threading

        from vthreads._cpython import interpreter

        def stop_often():
            for _ in range(100):
                with interpreter.world_stopped():
                    stops.append([[] for _ in range(50)])

        stops = []
        threads = [threading.Thread(target=stop_often) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print(len(stops))

    assert program(race).stdout == "300\n"


def test_ended_threads_do_not_hold_their_carriers_descriptors():
    def keep_ended_threads():
        import vthreads
        from tests.support import lasting_descriptors, until

        vthreads.run(int)
        before = lasting_descriptors()
        with vthreads.Scheduler(2) as scheduler:
            thread = vthreads.Thread.of_virtual().scheduler(scheduler).start(int)
        until(lambda: lasting_descriptors() == before)
        print(thread.result())

    assert program(keep_ended_threads).stdout == "0\n"


def test_locals_set_by_a_results_finalizer_do_not_reach_the_next_thread(alone):
    local, finalized = threading.local(), []

    class Result:
        def __del__(self):
            local.value = "left behind"
            finalized.append(True)

    def start_two():
        alone(Result)
        return alone(lambda: (list(finalized), vars(local))).result()

    assert alone(start_two).result() == ([True], {})
