"""Helpers for all tests. The test process itself is patched; `program` gives a fresh one."""

import contextlib
import inspect
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import vthreads
from vthreads._os import unpatched

ROOT = Path(__file__).parent.parent
PATIENCE = 20  # seconds that a test waits for something that must happen


def environment(**variables):
    """For a child process: this checkout's vthreads, with default settings but in this mode."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("VTHREADS_")}
    inherited.pop("PYTHONUNBUFFERED", None)  # It splits each `print` in two, so lines can mingle.
    inherited["VTHREADS_NATIVE"] = os.environ.get("VTHREADS_NATIVE", "")
    return {**inherited, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in variables.items()}}


def program(source, *args, check=True, stdin="", timeout=45, **variables):
    """Run source text, or the body of a function, in a fresh unpatched interpreter."""
    if callable(source):
        lines = textwrap.dedent(inspect.getsource(source)).splitlines()
        start = next(n for n, line in enumerate(lines) if line.startswith("def "))
        source = "\n".join(lines[start + 1 :])
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source), *map(str, args)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment(**variables),
    )
    if check:
        assert done.returncode == 0, done.stdout + done.stderr
    return done


def until(condition):
    """Wait for a condition that has no event of its own."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def until_parked(*threads):
    waiting = ("WAITING", "TIMED_WAITING", "BLOCKED")
    until(lambda: all(thread.state.name in waiting for thread in threads))


def lasting_descriptors(pid="self"):
    """How many are open, but for those with which the monitor reads /proc for a moment."""
    targets = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return sum(not target.startswith("/proc/") for target in targets)


def quiet(builder=None):
    """A builder of daemon threads whose exceptions come out of `result` alone."""
    builder = builder or vthreads.Thread.of_virtual()
    return builder.daemon(True).uncaught_exception_handler(lambda thread, error: None)


def results(threads):
    return [thread.result(PATIENCE) for thread in threads]


def os_thread():
    """Which OS thread this is, to Python. A carrier stays itself on any kernel thread."""
    return unpatched.get_ident()


class Cycle:
    """Garbage that only a collection can free, with a finalizer."""

    def __init__(self, finalize):
        self.me, self.finalize = self, finalize

    def __del__(self):
        self.finalize()


def litter_until(condition, finalize):
    limit = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < limit, "no collection came"
        Cycle(finalize)
