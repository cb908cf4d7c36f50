"""For the scripts of `test_object_locks.py`."""

import os
import signal

from vthreads._cpython import capi


def assert_child_begins(address):
    """Fork while the lock at `address` is held. A child that hangs on it is killed."""

    def set_lock(value):
        capi.memory(address, 1)[0] = value

    os.register_at_fork(before=lambda: set_lock(1), after_in_parent=lambda: set_lock(0))
    if not (child := os.fork()):
        os._exit(0)
    signal.signal(signal.SIGALRM, lambda *args: os.kill(child, signal.SIGKILL))
    signal.alarm(10)
    assert os.waitpid(child, 0)[1] == 0
