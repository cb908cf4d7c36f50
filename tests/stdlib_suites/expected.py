"""The tests that pass on an OS thread and not on a virtual one, by exact id, and why."""

import sys

from vthreads._gates import gating

_NATIVE_ID = "without gates a virtual thread's `native_id` is its carrier's, so threads share one"
_MACHINERY = "it inspects private fields that `threading` uses to start and join OS threads"
_EVERY, _BEFORE_3_13 = (4, 0), (3, 13)

# The id, the first Python in which it does not fail or exist, and the reason.
FAILURES = [
    (
        "test_threading.ThreadTests.test_limbo_cleanup",
        _EVERY,
        "it breaks the private function that starts OS threads, which a virtual one never calls",
    ),
    ("test_threading.ThreadTests.test_shutdown_locks", _BEFORE_3_13, _MACHINERY),
    ("test_threading.ThreadTests.test_tstate_lock", _BEFORE_3_13, _MACHINERY),
    (
        "test_threading.ThreadTests.test_disallow_instantiation",
        _BEFORE_3_13,
        "calling `type(lock)` makes a lock instead of raising, as it does from Python 3.13",
    ),
    (
        "test_socket.GeneralModuleTests.testRefCountGetNameInfo",
        _EVERY,
        "the traceback of a patched call refers to its arguments, as any Python function's does",
    ),
]
if gating.status().why_off:
    FAILURES += [
        (f"test_threading.ThreadTests.test_various_ops{stack}", _EVERY, _NATIVE_ID)
        for stack in ("", "_large_stack", "_small_stack")
    ]


def expected_failures():
    """Reasons by id, for this Python."""
    return {name: reason for name, until, reason in FAILURES if sys.version_info < until}
