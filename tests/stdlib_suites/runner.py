"""Running suites in worker processes, so that a hang or a crash costs one test and no more."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT

WORKER = Path(__file__).with_name("worker.py")
BATCH = 60  # tests for one process: few enough to share out the slow ones


class Result(NamedTuple):
    outcome: str  # passed, skipped, failed, hung or crashed
    details: str


@dataclass
class Runner:
    jobs: int
    patience: float  # seconds that one test may take

    def list_tests(self, module):
        entries, ending = self._work(module, "list", [])
        if ending is not None:
            raise SystemExit(f"{module} could not be loaded:\n{ending.details}")
        return entries[0]

    def run(self, tests, mode):
        """`tests` holds ids by module. Return their results in the same shape."""
        batches = []
        for module, names in tests.items():
            count = -(-len(names) // BATCH)
            batches += [(module, mode, names[first::count]) for first in range(count)]
        results = {module: {} for module in tests}
        with ThreadPoolExecutor(self.jobs) as pool:
            done = pool.map(lambda batch: self._run_batch(*batch), batches)
            for (module, *_), found in zip(batches, done, strict=True):
                results[module].update(found)
        return results

    def _run_batch(self, module, mode, names):
        results = {}
        while left := [name for name in names if name not in results]:
            entries, ending = self._work(module, mode, left)
            results.update((name, Result(*result)) for name, *result in entries)
            if ending is not None:  # the last test answers for trouble at exit
                results[left[min(len(entries), len(left) - 1)]] = ending
            elif not entries:
                results[left[0]] = Result("crashed", "the process exited in the middle of it")
        return results

    def _work(self, module, mode, names):
        """Return a worker's journal, and a `Result` if it ended badly."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            journal, log, scratch = (Path(folder, name) for name in ("journal", "log", "scratch"))
            journal.touch()
            scratch.mkdir()
            path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
            with log.open("wb") as output:
                worker = subprocess.Popen(
                    [sys.executable, "-X", "faulthandler", WORKER, module, journal, mode, *names],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=scratch,
                    env={**os.environ, "PYTHONPATH": path},
                    start_new_session=True,
                )
            try:
                hung = self._hangs(worker, journal)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.pid, signal.SIGKILL)  # it, and any child that it left
                worker.wait()
            entries = [json.loads(line) for line in journal.read_text().splitlines()]
            if not hung and worker.returncode == 0:
                return entries, None
            details = f"{log.read_text(errors='replace')[-6000:]}\nexit status {worker.returncode}"
            return entries, Result("hung" if hung else "crashed", details)

    def _hangs(self, worker, journal):
        size, deadline = None, None
        while not _ends(worker, 0.1):
            if size != (size := journal.stat().st_size):
                deadline = time.monotonic() + self.patience
            elif time.monotonic() > deadline:
                worker.send_signal(signal.SIGABRT)  # for the stacks
                _ends(worker, 5)
                return True
        return False


def _ends(process, timeout):
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
    return process.returncode is not None
