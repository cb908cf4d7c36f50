"""An exception at any place in any public operation leaves everything sound, and is not lost."""

import json
import subprocess
import sys

import pytest

from tests.exceptions import injection
from tests.exceptions.operations import OPERATIONS
from tests.support import ROOT, environment, program

BRIEF = [
    "with_a_held_lock-lock",
    "get_from_a_producer-queue",
    "receive_from_a_channel-select",
    "start_a_thread-plain",
    "write_to_a_file-binary",
]


@pytest.mark.parametrize(
    "name", [n if n in BRIEF else pytest.param(n, marks=pytest.mark.slow) for n in OPERATIONS]
)
def test_an_exception_can_come_anywhere(name):
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.exceptions", name]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment())
    assert done.returncode in (0, 1), done.stderr
    # Each outcome is how many places there were, or else a traceback.
    outcomes = {way: outcome for _, way, outcome in map(json.loads, done.stdout.splitlines())}
    for way in (*injection.ON_MAIN, *injection.ON_VIRTUAL):
        if not isinstance(outcomes[way], int):
            pytest.fail(f"{way}: {outcomes[way]}", pytrace=False)
    assert outcomes["signal"] > 0


@pytest.mark.parametrize("way", ["signal", "trace hook", "recursion"])
def test_the_enumeration_finds_an_operation_that_is_not_atomic(way):
    def script():
        import sys
        import threading

        import vthreads

        vthreads.patch_all()
        from tests.exceptions import injection, trial

        steps = {"__name__": "planted"}
        exec("def wake(e): e.set()\ndef put(items, e):\n items.append(1)\n wake(e)", steps)

        def put_and_wake(_):
            items, event = [], threading.Event()
            yield lambda: steps["put"](items, event)
            assert event.is_set() == bool(items), "half done"

        trial.enumerate_places(put_and_wake, injection.ON_MAIN[sys.argv[1]])

    assert "half done" in program(script, way, check=False).stderr
