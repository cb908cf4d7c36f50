"""The process that runs some tests of one suite, each on a thread of its own.

    worker.py MODULE JOURNAL list
    worker.py MODULE JOURNAL virtual|platform ID...

It appends a line of JSON to the journal for each test, so a hang or a crash loses nothing. It
stops at the first failure, whose stray threads would otherwise fail the tests that follow.
"""

import collections
import importlib
import json
import os
import sys
import threading
import unittest

from test import support

import vthreads

# These address families reach beyond the machine, even from a network namespace.
LEFT_OUT = ("VSOCK", "Bluetooth")
# From 3.13 these abort at random on any thread but the main one, with no vthreads involved.
UNFIT = {
    f"test_threading.SubinterpThreadingTests.{name}"
    for name in ("test_threads_join", "test_threads_join_2")
    if sys.version_info >= (3, 13)
}


def flatten(suite):
    for item in suite:
        yield from flatten(item) if isinstance(item, unittest.TestSuite) else [item]


def load(module):
    """The module's tests by id. A doctest can be there twice, so repeats are numbered."""
    support.use_resources = []  # the network among them
    support.verbose = 0
    loader = unittest.TestLoader()
    suite = loader.loadTestsFromModule(importlib.import_module(module))
    if loader.errors:
        sys.exit("\n".join(loader.errors))
    seen = collections.Counter()
    tests = {}
    for test in flatten(suite):
        name = test.id().removeprefix("test.")
        seen[name] += 1
        if name not in UNFIT and not any(word in name for word in LEFT_OUT):
            tests[name if seen[name] == 1 else f"{name}#{seen[name]}"] = test
    return tests


def record(journal, *entry):
    with open(journal, "a") as file:  # opened afresh, since tests close and count descriptors
        file.write(json.dumps(entry) + "\n")


def run_on_thread(test, virtual):
    """Return the outcome and its details. Fixtures run on the same thread as the test."""
    result = unittest.TestResult()

    def body():
        assert vthreads.is_virtual() == virtual
        unittest.TestSuite([test]).run(result)

    thread = threading.Thread(target=body, name="suite")
    thread.start()
    thread.join()
    if not result.wasSuccessful():
        return "failed", "\n".join(text for _, text in result.errors + result.failures)
    if result.skipped or result.expectedFailures:
        return "skipped", "\n".join(text for _, text in result.skipped + result.expectedFailures)
    return ("passed", "") if result.testsRun else ("failed", "it did not run")


def main(module, journal, mode, *names):
    if mode == "virtual":
        vthreads.patch_all()
    tests = load(module)
    if mode == "list":
        record(journal, *tests)
    pid = os.getpid()
    for name in names:
        outcome, details = "failed", "the suite has no such test here"
        if name in tests:
            outcome, details = run_on_thread(tests.pop(name), mode == "virtual")
        if os.getpid() != pid:
            os._exit(1)
        record(journal, name, outcome, details)
        if outcome == "failed":
            os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
