"""Over random calls, timeouts and interrupts, the patched primitives do what the stdlib's do.

A call succeeds, fails or waits exactly when the stdlib's would; one that times out or is
interrupted leaves no trace; and no thread stays waiting for what the stdlib would give it.
"""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vthreads
from tests.properties.subjects import SUBJECTS, WAITING, Call
from tests.properties.troupe import BRIEF, LONG, Step, Troupe
from tests.support import ROOT, environment, quiet
from vthreads._os import unpatched
from vthreads._sync import lock

ACTORS = 4
ADOPTED = {"adopted Lock": unpatched.allocate_lock, "adopted RLock": unpatched.RLockType}
TIMEOUTS = (None, None, None, None, LONG, LONG, BRIEF, 0, -2)
HAZARDS = (None, None, None, None, None, None, "timeout", "interrupt")


@pytest.fixture(scope="module")
def oracle():
    with subprocess.Popen(
        [sys.executable, "-m", "tests.properties.oracle"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env=environment(),
    ) as process:

        def judge(name, size, history):
            calls = [(actor, call) for actor, call, _ in history]
            print(json.dumps([name, size, calls]), file=process.stdin, flush=True)
            outcomes = json.loads(process.stdout.readline())
            return [(*call, outcome) for call, outcome in zip(calls, outcomes, strict=True)]

        yield judge


@pytest.fixture(scope="module")
def starters():
    """Two threads that share a carrier, one on another, and a platform thread."""
    with vthreads.Scheduler(1) as near, vthreads.Scheduler(1) as far:
        builders = [quiet().scheduler(scheduler) for scheduler in (near, near, far)]
        yield [builder.start for builder in (*builders, quiet(vthreads.Thread.of_platform()))]


@pytest.fixture(scope="module", autouse=True)
def short_grace():
    """No holder here is about to release, so none should keep an interrupt waiting."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock, "_GRACE", BRIEF)
        patch.setattr(lock, "_LONGEST_GRACE", LONG)
        yield


def steps_of(operations):
    """Each step is one draw from all that are possible, which is the quickest to generate."""
    return st.sampled_from(
        [
            Step(actor, Call(operation, number, timeout if operation in WAITING else None), hazard)
            for hazard in HAZARDS
            for timeout in TIMEOUTS
            for number in (1, 0, 2, 3)
            for operation in operations
            for actor in range(ACTORS)
        ]
    )


@pytest.mark.parametrize("name", [*SUBJECTS, *ADOPTED])
def test_it_behaves_as_the_stdlibs(name, oracle, starters, pytestconfig):
    plain_name = name.removeprefix("adopted ")
    make, operations = SUBJECTS[plain_name]

    @settings(max_examples=20, derandomize=pytestconfig.getoption("hypothesis_seed") is None)
    @given(st.integers(0, 2), st.lists(steps_of(operations), min_size=15, max_size=40))
    def check(size, steps):
        subject = ADOPTED[name]() if name in ADOPTED else make(size)
        history = Troupe(starters, subject).play(steps)
        assert history == oracle(plain_name, size, history)

    check()
