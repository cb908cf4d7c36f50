"""Hooks and finalizers that run close to a fork. In the child they must not find a carrier."""

import sys

import pytest

from tests.support import program

# Its hook is older than that of `threading`, as the hook of `random` can be.
_FORK_BESIDE_A_TICKER = """
import functools, gc, operator, os, time, warnings
warnings.simplefilter("ignore")

def fork_or_hook(forks=False):  # From 3.12 only a function that is on the stack can trip.
    if forks:
        return os.fork()
    {in_hook}

pauses = []
pause = functools.partial(list, map(operator.call, pauses))  # No Python runs after it.
os.register_at_fork(before=pause, after_in_child=fork_or_hook)
{before_patching}

import vthreads
from vthreads._os import unpatched

# In the pause, the monitor finds that the forking thread has overrun its slice.
pauses.append(functools.partial(unpatched.sleep, 0.1))
vthreads.configure(parallelism=1, time_slice=0.001)
vthreads.patch_all()
parent, is_done = os.getpid(), False

def tick():
    while not is_done:
        time.sleep(0.001)
        if os.getpid() != parent:
            os._exit(7)

def fork():
    time.sleep(0.01)
    {before_forking}
    if not (child := fork_or_hook(True)):
        os._exit(0)
    return child

def main():
    global is_done
    ticker = vthreads.spawn(tick)
    child = fork()
    is_done = True
    ticker.join()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

vthreads.run(main)
"""

# CPython frees the main thread's local data in the child, before it runs any hook.
_FINALIZER = """
import threading
class Connection:
    def __del__(self):
        if os.getpid() != parent:
            {}
local = threading.local()
local.connection = Connection()
"""


def status_of_the_child(in_hook="", before_patching="", before_forking=""):
    return int(program(_FORK_BESIDE_A_TICKER.format(**locals())).stdout)


def test_a_preemption_that_was_due_at_the_fork_makes_no_switch_in_the_child():
    watch = "import greenlet; greenlet.settrace(lambda *_: os.getpid() == parent or os._exit(9))"
    assert status_of_the_child(before_forking=watch) == 0


@pytest.mark.parametrize("setup", ["", "gc.freeze()"])
def test_a_hook_that_waits_does_not_run_the_parents_threads(setup):
    assert status_of_the_child(in_hook="time.sleep(0.02)", before_patching=setup) == 0


def test_a_hook_can_start_a_thread():
    start = "assert vthreads.spawn(time.sleep, 0.02).result(5) is None; os._exit(5)"
    assert status_of_the_child(in_hook=start) == 5


def test_a_finalizer_of_another_os_threads_data_does_not_run_the_parents_threads():
    keep = _FINALIZER.format("time.sleep(0.02); os._exit(5)")
    assert status_of_the_child(before_patching=keep) == 5


def test_such_a_finalizer_does_not_reach_the_tripwire_whose_mutex_the_monitor_may_have_held():
    keep = _FINALIZER.format("fork_or_hook(); os._exit(5)")
    watch = (
        "wire = vthreads._core.current_host().preemption_request; disarm = wire.disarm; "
        "wire.disarm = lambda: disarm() if os.getpid() == parent else os._exit(9)"
    )
    assert status_of_the_child(before_patching=keep, before_forking=watch) == 5


@pytest.mark.parametrize("moment", ["before", "after_in_parent", "warning"])
def test_in_the_parent_a_hook_or_the_warning_can_wait_for_a_sibling(moment):
    def script():
        import gc
        import os
        import sys
        import threading
        import warnings

        import vthreads

        asked, answered, outcomes = [], [], []

        def wait_for_the_sibling(*warning):
            asked[0].set()
            outcomes.append(answered[0].wait(5))

        def main():
            vthreads.spawn(lambda: (asked[0].wait(), answered[0].set()))
            vthreads.sleep(0.01)
            os.waitpid(os.fork() or os._exit(0), 0)

        if sys.argv[1] == "warning":
            warnings.showwarning = wait_for_the_sibling
        else:
            os.register_at_fork(**{sys.argv[1]: wait_for_the_sibling})
        gc.freeze()
        vthreads.configure(parallelism=1)
        vthreads.patch_all()
        asked.append(threading.Event()), answered.append(threading.Event())
        vthreads.run(main)
        print(outcomes)

    if moment == "warning" and sys.version_info < (3, 12):
        pytest.skip("Python warns of a fork beside threads from 3.12")
    assert program(script, moment).stdout == "[True]\n"
