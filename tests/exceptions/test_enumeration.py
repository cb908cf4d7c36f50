"""An exception at any place in any public operation leaves everything sound, and is not lost."""

import json
import subprocess
import sys

import pytest

from tests.exceptions import injection
from tests.exceptions.operations import OPERATIONS
from tests.support import ROOT, environment, program

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def outcomes():
    """By operation and way: how many places there were, or else a traceback."""
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.exceptions"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment())
    assert done.returncode in (0, 1), done.stderr
    rows = map(json.loads, done.stdout.splitlines())
    return {(name, way): outcome for name, way, outcome in rows}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_exception_can_come_anywhere(outcomes, name):
    for way in (*injection.ON_MAIN, *injection.ON_VIRTUAL):
        if not isinstance(outcomes[name, way], int):
            pytest.fail(f"{way}: {outcomes[name, way]}", pytrace=False)
    assert outcomes[name, "signal"] > 0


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
