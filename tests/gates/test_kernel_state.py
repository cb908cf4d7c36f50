"""What the kernel keeps for a thread belongs to the virtual thread, and reaches no other."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE, results, until, until_parked
from vthreads._gates import gating
from vthreads._os import unpatched

pytestmark = pytest.mark.usefixtures("folder")


def mask():
    return signal.pthread_sigmask(signal.SIG_BLOCK, ())


def block(number=signal.SIGUSR2):
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def niceness(thread_id=0):
    return os.getpriority(os.PRIO_PROCESS, thread_id)


def in_a_child_process():
    source = "import os, signal; print(set(map(int, signal.pthread_sigmask(0, ()))), os.nice(0))"
    return subprocess.check_output([sys.executable, "-S", "-c", source], text=True)


# For each setting: a call that changes it, and one that reads it.
SETTINGS = {
    "mask": (block, mask),
    "mask, by C": (lambda: ctypes.CDLL(None).sighold(signal.SIGUSR2), mask),
    "mask, in a child process": (block, in_a_child_process),
    "priority": (lambda: os.nice(1), niceness),
    "priority, in a child process": (lambda: os.nice(1), in_a_child_process),
    "policy": (
        lambda: os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0)),
        lambda: os.sched_getscheduler(0),
    ),
    "affinity": (
        lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}),
        lambda: os.sched_getaffinity(0),
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_the_threads_own_and_its_children_inherit_it(alone, name):
    if name == "affinity" and len(os.sched_getaffinity(0)) == 1:
        pytest.skip("this machine has one core")
    change, read = SETTINGS[name]
    usual, changed = read(), threading.Barrier(2)

    def work():
        change()
        own = read()
        children = [
            vthreads.Thread.of_virtual().start(lambda: vthreads.spawn(read).result()),
            vthreads.Thread.of_platform().start(read),
            vthreads.spawn(lambda: vthreads.Thread.of_platform().start(read).result()),
        ]
        changed.wait()
        changed.wait()
        assert own != usual
        assert [read(), vthreads.blocking(read), *results(children)] == [own] * 5

    def sibling():
        changed.wait()
        try:
            return vthreads.blocking(read), read()
        finally:
            changed.wait()

    assert results([alone(work), alone(sibling)]) == [None, (usual, usual)]


def test_the_runtime_starts_its_threads_with_no_virtual_threads_settings(alone):
    def work():
        os.nice(1)
        with vthreads.Scheduler(1) as scheduler:
            assert unpatched.get_native_id() == threading.get_native_id()
            start = vthreads.Thread.of_virtual().scheduler(scheduler).start
            return niceness(start(unpatched.get_native_id).result())

    assert alone(work).result(PATIENCE) == niceness()


@pytest.mark.parametrize("change", [block, lambda: ctypes.CDLL(None).unshare(0)], ids=["os", "C"])
def test_a_thread_that_has_changed_a_setting_runs_all_its_code_with_it(probe, alone, change):
    def work():
        change()
        seen = set()
        for step in (lambda: time.sleep(0.001), lambda: probe.pause(0.005), int):
            step()
            seen |= {unpatched.get_native_id(), vthreads.blocking(unpatched.get_native_id)}
        return seen == {threading.get_native_id()}

    assert results([alone(work), alone(work)]) == [True, True]


def test_a_bound_threads_kernel_thread_runs_no_other_thread(probe, start):
    owned, visited = set(), set()

    def bound():
        ids = {(probe.kernel_id(), time.sleep(0), threading.get_native_id()) for _ in range(200)}
        ((kernel_id, _, native_id),) = ids
        assert kernel_id == native_id == threading.current_thread().native_id
        owned.add(kernel_id)

    def other():
        for _ in range(200):
            visited.add(unpatched.get_native_id())
            time.sleep(0)

    results([start(each) for each in [bound, bound, other] * 4])
    assert len(owned) == 8 and not owned & visited


def test_threads_may_race_to_load_the_gates(run):
    @run
    def _():
        import threading
        import time

        import vthreads
        from vthreads import _config

        vthreads.patch_all()
        import vthreads._native._gates

        read, everyone = _config.words_in, threading.Barrier(4)
        _config.words_in = lambda path: time.sleep(0.001) or read(path)

        def work():
            everyone.wait()
            return threading.get_native_id(), everyone.wait()

        threads = [vthreads.spawn(work) for _ in range(4)]
        assert len({each.result()[0] for each in threads}) == 4


def test_reading_another_threads_id_does_not_bind_it(alone):
    done = threading.Event()
    threads = [alone(lambda: done.wait() and threading.get_native_id()) for _ in range(20)]
    until_parked(*threads)
    before = gating.status().kept_shadows
    assert len({thread.native_id for thread in threads}) == 20
    assert gating.status().kept_shadows <= before
    done.set()
    assert results(threads) == [thread.native_id for thread in threads]


def test_a_thread_that_is_not_bound_can_be_given_a_setting_by_its_id(alone):
    done = threading.Event()
    named, other = (alone(lambda: done.wait() and niceness()) for _ in range(2))
    os.setpriority(os.PRIO_PROCESS, named.native_id, niceness() + 2)
    assert [niceness(named.native_id), niceness(other.native_id)] == [niceness() + 2, niceness()]
    with pytest.raises(OSError):
        os.sched_setaffinity(named.native_id, [])
    done.set()
    assert results([named, other]) == [niceness() + 2, niceness()]


CLOCKS = {
    "thread_time": time.thread_time,
    "clock_gettime": lambda: time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID),
    "by ident": lambda: time.clock_gettime(time.pthread_getcpuclockid(threading.get_ident())),
    "getrusage": lambda: sum(resource.getrusage(resource.RUSAGE_THREAD)[:2]),
}


@pytest.mark.parametrize("name", CLOCKS)
def test_a_threads_clock_counts_its_own_work_and_no_siblings(alone, name):
    def compute():
        end = time.thread_time() + 0.04
        while time.thread_time() < end:
            pass

    def work():
        first = CLOCKS[name]()
        alone(sum, range(5_000_000)).result()
        second = CLOCKS[name]()
        compute()
        return second - first, CLOCKS[name]() - second

    waiting, working = alone(work).result(PATIENCE)
    assert 0 <= waiting < 0.02 < working


def test_a_blocked_signal_stays_pending_for_the_thread_that_it_was_sent_to(alone):
    def child():
        sent.wait()
        return signal.sigpending(), signal.sigwait([signal.SIGUSR2])

    def parent():
        block()
        thread = vthreads.spawn(child)
        signal.pthread_kill(thread.ident, signal.SIGUSR2)
        sent.set()
        return signal.sigpending(), thread.result()

    sent = threading.Event()
    assert alone(parent).result(PATIENCE) == (set(), ({signal.SIGUSR2}, signal.SIGUSR2))


def test_the_runtimes_threads_block_what_the_main_thread_blocks(run):
    @run
    def _():
        import os
        import signal
        import subprocess
        import threading

        import vthreads

        vthreads.patch_all()
        import passing

        def takers():
            found = set()
            for task in os.listdir("/proc/self/task"):
                with open(f"/proc/self/task/{task}/status") as status:
                    blocked = next(line.split()[1] for line in status if line.startswith("SigBlk"))
                if not int(blocked, 16) >> (signal.SIGUSR1 - 1) & 1:
                    found.add(task)
            return found

        def earlier():
            passing.call(int)  # Its carrier is away from home from now on.
            vthreads.blocking(int)
            ready.set()
            done.wait()
            return subprocess.check_output(["grep", "SigBlk", "/proc/self/status"]).split()[1]

        ready, done = threading.Event(), threading.Event()
        thread = vthreads.spawn(earlier)
        ready.wait()
        before = takers()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        assert len(before) >= 4 and not takers()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        assert takers() == before
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        done.set()
        assert int(thread.result(), 16) == 0
        assert not takers()
        waiter = vthreads.spawn(signal.sigwait, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        assert waiter.result() == signal.SIGUSR1


@pytest.mark.parametrize("where", ["parked", "computing", "in a call"])
def test_a_librarys_signal_handler_runs_as_the_thread_that_it_was_aimed_at(run, where):
    def body():
        import ctypes
        import signal
        import sys
        import time

        import vthreads
        from tests.support import until

        vthreads.patch_all()
        import probe

        libc, ready, stop = ctypes.CDLL(None), [], []

        def work():
            probe.swap(42)
            seen = ctypes.c_long.from_address(probe.handle(signal.SIGUSR2))
            time.sleep(0.05)
            ready.extend([ctypes.c_ulong(probe.thread()), seen])
            while not stop:
                if sys.argv[1] != "computing":
                    (time.sleep if sys.argv[1] == "parked" else probe.pause)(0.01)

        thread = vthreads.spawn(work)
        until(lambda: ready)
        shadow, seen = ready
        try:
            for _ in range(5):
                seen.value = 0
                libc.pthread_kill(shadow, signal.SIGUSR2)
                until(lambda: seen.value)
                assert seen.value == 42
        finally:
            stop.append(True)
        thread.result()

    run(body, where, VTHREADS_TIME_SLICE=0)


def test_a_childs_parent_death_signal_comes_when_its_bound_thread_ends(probe, alone):
    def start_child():
        prctl = ctypes.CDLL(None).prctl
        prctl(1, 0)
        child = subprocess.Popen(["sleep", "60"], preexec_fn=lambda: prctl(1, signal.SIGKILL))
        alone(probe.pause, 0.005).result()
        assert child.poll() is None
        return child

    child = alone(start_child).result(PATIENCE)
    until(lambda: child.poll() == -signal.SIGKILL)
