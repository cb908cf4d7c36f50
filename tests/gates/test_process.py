"""Fork, exit, and calls that concern kernel threads, while carriers travel."""

import ctypes
import errno
import signal
import time

import pytest

import vthreads
from tests.gates.test_hand_off import until_handed_off
from tests.support import PATIENCE, program, until
from vthreads._core import shadows

PREAMBLE = """
import ctypes, os, signal, sys, threading, time, warnings
emulators_threads = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
import vthreads
from tests.support import until
from vthreads._core import shadows, stalls
vthreads.patch_all()
import passing, probe
warnings.simplefilter("ignore", DeprecationWarning)
source, sink = os.pipe()
scheduler = vthreads.Scheduler(1)
scheduler._pool._add_spare = lambda: None
start = vthreads.Thread.of_virtual().daemon(True).scheduler(scheduler).start

def send_carrier_away():
    start(probe.wait, source)
    until(shadows.calls_in_progress)
    start(passing.call, int).result()  # The carrier stays on that shadow's kernel thread.

def use_new_threads():
    threads = [vthreads.spawn(probe.call, lambda: time.sleep(0.001)) for _ in range(5)]
    threads += [vthreads.Thread.of_platform().start(probe.use_stack) for _ in range(5)]
    for thread in threads:
        thread.result()
"""


@pytest.fixture
def script(run):
    return lambda source, *args: run(PREAMBLE + source, *args)


@pytest.mark.parametrize("away", ["away", "home"])
def test_a_forked_child_keeps_the_threads_shadow(script, away):
    source = """
def work():
    probe.swap(42)
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    use_new_threads()
    kept = probe.call_without_gil(lambda: (time.sleep(0.001), probe.swap(7))[1])
    if pid := os.fork():
        os._exit(kept != 42 or os.waitpid(pid, 0)[1] != 0)
    os._exit(probe.swap(0) != 7)

if sys.argv[1] == "away":
    send_carrier_away()
assert start(work).result() == 0
"""
    script(source, away)


@pytest.mark.parametrize("how", ["at once", "after a wait", "in blocking()"])
def test_a_child_that_is_forked_in_a_callback_returns_to_the_caller(script, how):
    source = """
local = threading.local()

def callback():
    if sys.argv[1] == "after a wait":
        time.sleep(0.01)
    if not (pid := os.fork()):
        use_new_threads()
        assert sys._getframe(1).f_code.co_name
    return pid

def work():
    local.value, me = 1, threading.current_thread()
    probe.swap(42)
    blocks = sys.argv[1] == "in blocking()"
    if pid := vthreads.blocking(fork_and_go_on, me) if blocks else fork_and_go_on(me):
        return os.waitpid(pid, 0)[1], probe.swap(0)

def fork_and_go_on(me):
    if pid := probe.call(callback):
        return pid
    use_new_threads()
    caught = []
    signal.signal(signal.SIGUSR1, lambda *details: caught.append(True))
    signal.raise_signal(signal.SIGUSR1)
    os.setegid(os.getegid())
    same = threading.current_thread() is me and local.value == 1
    os._exit(not (same and caught and probe.call_without_gil(lambda: probe.swap(0)) == 42))

def tick():
    while True:
        time.sleep(0.001)

start(tick)
assert start(work).result() == (0, 42)
"""
    script(source, how)


def test_a_forked_child_is_its_threads_shadow_to_glibc(script):
    source = """
import gc, mmap
libc, memory = ctypes.CDLL(None), mmap.mmap(-1, 4096)
mutex, attributes = (ctypes.c_char * 64).from_buffer(memory), ctypes.create_string_buffer(16)
libc.pthread_mutexattr_settype(attributes, 1)  # It is recursive, and so knows its owner's id.
libc.pthread_mutexattr_setpshared(attributes, 1)
libc.pthread_mutex_init(mutex, attributes)

def sleep():
    time.sleep(20)

def compute():
    began = time.monotonic()
    while time.monotonic() < began + 20:
        pass
    os._exit(2)

def check_child():
    assert libc.pthread_mutex_trylock(mutex) != 0
    assert probe.kernel_id() == threading.get_native_id() == os.getpid()
    assert threading.get_ident() in sys._current_frames()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for callback in sleep, compute:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            probe.call(callback)
        except KeyboardInterrupt:
            continue
        os._exit(1)
    collections = sum(each["collected"] for each in gc.get_stats())
    for _ in range(50_000):
        cycle = []
        cycle.append(cycle)
    assert sum(each["collected"] for each in gc.get_stats()) > collections + 10_000
    os._exit(7)

def work():
    libc.pthread_mutex_lock(mutex)
    return os.waitpid(os.fork() or check_child(), 0)[1]

assert os.waitstatus_to_exitcode(start(work).result()) == 7
"""
    script(source)


def test_callbacks_fork_while_their_carrier_comes_and_goes(script):
    source = """
libc = ctypes.CDLL(None)

def surprise():  # After a run of brief calls, a slow one is handed off by the watcher.
    while True:
        for microseconds in (0, 0, 0, 0, 0, 0, 1500):
            libc.usleep(microseconds)

def fork():
    for _ in range(15):
        if not (pid := probe.call(os.fork)):
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7

for _ in range(3):
    start(surprise)
for thread in [start(fork), start(fork)]:
    thread.result()
"""
    script(source)


@pytest.mark.parametrize("who", ["a guest", "a call", "the main thread"])
def test_new_credentials_reach_every_kernel_thread(script, who):
    source = """
def groups():
    found = set()
    for task in set(os.listdir("/proc/self/task")) - emulators_threads:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/status") as status:
            found.update(int(line.split()[2]) for line in status if line.startswith("Gid:"))
    return found

import contextlib
send_carrier_away()
for group in (12345, 0) if os.geteuid() == 0 else (os.getegid(),):
    if sys.argv[1] == "the main thread":
        os.setegid(group)
    else:
        start((os if sys.argv[1] == "a guest" else ctypes.CDLL(None)).setegid, group).result()
    assert groups() == {group}
"""
    script(source, who)


def test_the_process_exits_with_daemon_threads_in_calls(script):
    source = """
def churn():
    libc = ctypes.CDLL(None)
    while True:
        libc.usleep(1500)
        probe.call(lambda: time.sleep(0.001))

send_carrier_away()
for _ in range(10):
    start(churn)
until(lambda: sum(total.count for total in stalls.handed_off.values()) > 50)
"""
    assert script(source).stderr == ""


def test_a_threads_clock_counts_a_call_that_was_handed_off(probe, alone):
    def compute():
        time.sleep(0.001)
        deadline = time.thread_time() + 0.03
        while time.thread_time() < deadline:
            pass

    def work():
        began = time.thread_time()
        probe.call(compute)
        return time.thread_time() - began

    assert 0.03 <= alone(work).result(PATIENCE) < 1


def test_a_signal_that_is_aimed_at_a_thread_interrupts_its_call(probe, alone, pipe):
    caught = []
    before = signal.signal(signal.SIGUSR1, lambda *details: caught.append(True))
    try:
        thread = alone(lambda: probe.wait(pipe.fd, "interrupted"))
        until_handed_off()
        signal.pthread_kill(thread.ident, signal.SIGUSR1)
        assert thread.result(PATIENCE) == ["interrupted"]
        until(lambda: caught)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_no_signal_is_lost_while_a_carrier_comes_and_goes(script):
    source = """
usleep, caught = ctypes.CDLL(None).usleep, []
signal.signal(signal.SIGUSR1, lambda *details: caught.append(True))

def call(done):
    while not done:
        for microseconds in (0, 0, 0, 0, 0, 0, 900):
            usleep(microseconds)

for _ in range(30):
    done = []
    threads = [start(call, done) for _ in range(3)]
    for thread in threads * 3:
        caught.clear()
        signal.pthread_kill(thread.ident, signal.SIGUSR1)
        until(lambda: caught)
    done.append(True)
"""
    script(source)


def test_carriers_retire_after_they_have_been_away(probe, pipe):
    for _ in range(3):
        with vthreads.Scheduler(1) as scheduler:
            start = vthreads.Thread.of_virtual().scheduler(scheduler).start
            threads = [start(lambda: probe.wait(pipe.fd)) for _ in range(3)]
            until_handed_off(3)
            pipe.send(3)
        assert [thread.result(PATIENCE) for thread in threads] == [[]] * 3
        until(lambda scheduler=scheduler: not scheduler._pool.carriers)
    assert not shadows.calls_in_progress()


@pytest.mark.parametrize("how", ["fork", "preexec_fn"])
def test_the_thread_that_made_a_traced_child_is_its_tracer(how):
    ctypes.CDLL(None, use_errno=True).ptrace(17, 0, 0, 0)
    if ctypes.get_errno() == errno.ENOSYS:
        pytest.skip("an emulator has no ptrace")

    def trace():
        import ctypes
        import os
        import signal
        import subprocess
        import sys

        import vthreads

        vthreads.patch_all()
        ptrace, trace_me, detach = ctypes.CDLL(None).ptrace, 0, 17

        def make_child():
            if sys.argv[1] == "preexec_fn":
                return subprocess.Popen(["true"], preexec_fn=lambda: ptrace(trace_me, 0, 0, 0))
            if (pid := os.fork()) == 0:
                ptrace(trace_me, 0, 0, 0)
                os.execlp("true", "true")
            return pid

        def work():
            child = make_child()
            pid = getattr(child, "pid", child)
            print(os.WIFSTOPPED(os.waitpid(pid, 0)[1]), ptrace(detach, pid, 0, 0))
            os.kill(pid, signal.SIGKILL)

        vthreads.run(work)

    assert program(trace, how).stdout == "True 0\n"
