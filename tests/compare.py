"""Run a library's own tests on an OS thread and on a virtual thread, and compare the outcomes.

    python -m tests.compare --pyargs numpy._core.tests.test_ufunc

The arguments are pytest's. The exit status is 1 if any test's outcome differs.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import pytest

import vthreads

_CHILD = "from tests.compare import run_pytest; run_pytest()"


class Outcomes(dict):
    """A pytest plugin. Each test's outcome is that of its first phase that did not pass."""

    __hash__ = object.__hash__

    def pytest_runtest_logreport(self, report):
        if self.get(report.nodeid, "passed") == "passed":
            self[report.nodeid] = report.outcome


def run_pytest():
    _, kind, path, *arguments = sys.argv
    outcomes = Outcomes()
    if kind == "virtual":
        vthreads.patch_all()
    options = ["-q", "-c", os.devnull, "-p", "no:cacheprovider", "-p", "no:timeout", *arguments]
    thread = threading.Thread(target=pytest.main, args=(options, [outcomes]))
    thread.start()
    thread.join()
    Path(path).write_text(json.dumps(outcomes))


def _outcomes_on(kind):
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, "-X", "faulthandler", "-c", _CHILD, kind, file.name]
        done = subprocess.run([*command, *sys.argv[1:]], capture_output=True, text=True)
        outcomes = {} if done.returncode else json.load(file)
    if not outcomes:
        output = done.stdout[-2000:] + done.stderr[-5000:]
        sys.exit(f"{output}\nNo results on the {kind} thread (exit status {done.returncode}).")
    print(f"{kind} thread: {dict(Counter(outcomes.values()))}", flush=True)
    return outcomes


def main():
    expected, found = _outcomes_on("OS"), _outcomes_on("virtual")
    tests = expected.keys() | found.keys()
    different = sorted(test for test in tests if expected.get(test) != found.get(test))
    for test in different:
        print(f"{test}: {expected.get(test)} on an OS thread, {found.get(test)} on a virtual one")
    print(f"{len(tests) - len(different):,} of {len(tests):,} tests have the same outcome")
    return bool(different)


if __name__ == "__main__":
    sys.exit(main())
