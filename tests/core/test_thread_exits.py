"""Without the GIL, CPython crashes if it clears the state of a thread that has nearly ended."""

import pytest

from tests.support import program
from vthreads._config import FREE_THREADED

pytestmark = pytest.mark.skipif(not FREE_THREADED, reason="with the GIL a thread ends in one go")


@pytest.mark.parametrize("event", ["fork", "exit"])
@pytest.mark.parametrize("thread_ends", ["before", "during"])
@pytest.mark.parametrize("kind", ["runtime", "failing", "platform"])
def test_a_thread_that_is_held_up_as_it_ends_crashes_neither_a_fork_nor_the_exit(
    event, thread_ends, kind
):
    def script():
        import _thread
        import ctypes
        import os
        import sys
        import time
        import warnings

        import vthreads
        from vthreads._core import lifecycle
        from vthreads._core.current import whole_life
        from vthreads._cpython import capi, object_locks
        from vthreads._os import unpatched

        event, thread_ends, kind = sys.argv[1:]
        [address] = object_locks._lock_of_free_queue()
        mutex = capi.memory(address, 1)
        lock = capi.function("PyMutex_Lock", None, ctypes.c_void_p)
        unlock = capi.function("PyMutex_Unlock", None, ctypes.c_void_p)
        shared, has_freed, may_end = {0: None}, unpatched.Signal(), unpatched.Signal()

        def end_with_memory_to_free():
            for key in range(100):  # The old tables of a shared dictionary are freed later.
                shared[key] = shared.get(key)
            has_freed.send()
            may_end.wait(30)
            if kind == "failing":
                raise SystemExit

        def let_thread_reach_lock():
            """It never does if it is held back."""
            lock(address)
            may_end.send()
            deadline = time.monotonic() + 0.2
            while not mutex[0] & 2 and time.monotonic() < deadline:  # That bit shows a waiter.
                unpatched.sleep(0.001)
            if mutex[0] & 2:
                _thread.start_new_thread(lambda: (unpatched.sleep(0.2), unlock(address)), ())
            else:
                unlock(address)

        warnings.simplefilter("ignore")
        vthreads.run(int)
        if kind == "platform":
            vthreads.Thread.of_platform().daemon().start(end_with_memory_to_free)
        else:
            _thread.start_new_thread(whole_life(end_with_memory_to_free), ())
        has_freed.wait(30)
        if thread_ends == "before":
            let_thread_reach_lock()
        else:
            hooks = lifecycle.last_before_fork if event == "fork" else lifecycle.last_step
            hooks.add(lifecycle.Stage.INTERPRETER, let_thread_reach_lock)
        if event == "fork":
            if not (child := os.fork()):
                os._exit(0)
            os._exit(os.waitpid(child, 0)[1] != 0)

    program(script, event, thread_ends, kind)
