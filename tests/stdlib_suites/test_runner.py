"""The runner itself, on a suite made to go wrong."""

import importlib.util

import pytest

from tests.stdlib_suites.runner import Result, Runner
from tests.stdlib_suites.verdict import judge

SUITE = """
import os, signal, threading, unittest, vthreads

class Case(unittest.TestCase):
    def test_a_fails(self):
        self.fail("as planned")

    def test_b_crashes(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def test_c_skips(self):
        self.skipTest("as planned")

    def test_d_is_virtual(self):
        self.assertTrue(vthreads.is_virtual())

    def test_e_VSOCK(self):
        self.fail("this is left out")

class Hang(unittest.TestCase):
    def test(self):
        threading.Event().wait()
"""
PASSED, FAILED, CRASHED = Result("passed", ""), Result("failed", ""), Result("crashed", "")


@pytest.fixture
def suite(tmp_path, monkeypatch):
    if not (importlib.util.find_spec("test") and importlib.util.find_spec("test.support")):
        pytest.skip("this Python has no `test` package")
    (tmp_path / "sample.py").write_text(SUITE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return "sample"


def test_a_failure_or_a_crash_costs_one_test(suite):
    runner = Runner(jobs=1, patience=30)
    names = [name for name in runner.list_tests(suite) if ".Case." in name]
    results = runner.run({suite: names}, "virtual")[suite]
    assert [results[name].outcome for name in names] == ["failed", "crashed", "skipped", "passed"]


def test_a_hang_is_ended(suite):
    results = Runner(jobs=1, patience=0.5).run({suite: ["sample.Hang.test"]}, "virtual")[suite]
    assert results["sample.Hang.test"].outcome == "hung"


@pytest.mark.parametrize(
    ("virtual", "platform", "listed", "counts", "is_problem"),
    [
        (PASSED, None, False, (1, 1), False),
        (PASSED, None, True, (1, 1), True),
        (FAILED, PASSED, False, (0, 1), True),
        (FAILED, PASSED, True, (0, 1), False),
        (FAILED, FAILED, False, (0, 0), False),
        (Result("skipped", ""), PASSED, False, (0, 1), True),
        (CRASHED, PASSED, True, (0, 1), True),
        (CRASHED, FAILED, False, (0, 0), True),
    ],
)
def test_results_are_judged_against_os_threads(virtual, platform, listed, counts, is_problem):
    verdict = judge({"id": virtual}, {"id": platform}, {"id": "a reason"} if listed else {})
    assert ((verdict.passed, verdict.counted), bool(verdict.problems)) == (counts, is_problem)
