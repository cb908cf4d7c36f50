"""What both workers do to the process that they are given, and how they let it end."""

import os
import sys
import threading

from vthreads import _config
from vthreads._cpython.patching import rebind
from vthreads._cpython.threads import stdlib
from vthreads._os.unpatched import monotonic
from vthreads._patch import patch_all
from vthreads._sync.waits import move_on_after
from vthreads._threads.scheduler import configure
from vthreads._threads.thread import Thread

_LAST_CHANCE = 1.0  # An exit that is stuck in C gets so many seconds past its deadline.


def prepare() -> None:
    """Patch, and open the inspection socket unless the user has decided about that.

    Call it once privileges are dropped, since the socket is open to its own user alone.
    """
    patch_all()
    if "inspect" not in _config.configured and not os.environ.get("VTHREADS_INSPECT", "").strip():
        configure(inspect=True)


def abandon(thread: Thread[object]) -> None:
    """Let the process exit without waiting for `thread`.

    It is no daemon from the start because the threads that it starts would inherit that, and be
    cut off at exit, where under a pool of OS threads they are waited for.
    """
    if thread._vthreads_task is not None:
        thread._vthreads_task.daemon = True


def limit_exit(deadline: float) -> None:
    """At exit, wait for other threads only until `deadline`. `atexit` hooks run after that."""
    wait_for_threads = stdlib._shutdown
    exiting, has_waited = threading.Event(), threading.Event()

    def end_if_stuck() -> None:
        """Python waits for OS threads in C, which no deadline can end."""
        exiting.wait()
        if not has_waited.wait(max(deadline - monotonic(), 0) + _LAST_CHANCE):
            try:
                sys.stdout.flush()
            finally:
                os._exit(0)

    def shutdown() -> None:
        exiting.set()
        with move_on_after(deadline - monotonic()):
            wait_for_threads()
        has_waited.set()

    Thread.of_platform().name("vthreads-exit").daemon().start(end_if_stuck)
    rebind(threading, "_shutdown", shutdown)
