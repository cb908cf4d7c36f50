"""At a limit, the call that needed the resource fails, other threads go on, and all recovers."""

import sys

import pytest

from tests.support import program
from vthreads import _config

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")

PRELUDE = """
import contextlib, fcntl, multiprocessing, os, resource, tempfile, threading, time
import psutil, vthreads
from vthreads._os import unpatched

vthreads.configure(parallelism=1)
vthreads.patch_all()
me = psutil.Process()

@contextlib.contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)

def memory_limit(megabytes):
    return limit(resource.RLIMIT_DATA, me.memory_info().data + (megabytes << 20))

@contextlib.contextmanager
def no_more_os_threads():
    with limit(resource.RLIMIT_AS, me.memory_info().vms + (4 << 20)):
        with contextlib.suppress(RuntimeError):
            for _ in range(20):  # These use up the stacks that libc has kept from ended threads.
                unpatched.start_thread(unpatched.sleep, (60,))
        yield

def until_parked(threads):
    while any(thread.state.name == "RUNNABLE" for thread in threads):
        time.sleep(0.001)
"""


def run(source):
    assert program(PRELUDE + source).stderr == ""


@linux_only
def test_at_the_memory_limit_a_start_fails_and_every_started_thread_runs():
    run("""
stop = threading.Event()
threads = [vthreads.spawn(stop.wait)]
with memory_limit(20):
    try:
        while len(threads) < 1_000_000:
            threads.append(vthreads.spawn(stop.wait))
    except RuntimeError as error:
        assert "memory limit" in str(error)
    assert 100 < len(threads) < 1_000_000
    stop.set()
    assert all(thread.result(20) for thread in threads)
assert vthreads.run(int) == 0
""")


@linux_only
def test_threads_still_take_turns_while_one_holds_all_the_memory():
    run("""
beats, done = [0], []

def beat():
    while not done:
        with contextlib.suppress(MemoryError):
            time.sleep(0.001)
            beats[0] = (beats[0] + 1) % 100

def hog():
    go.wait()
    with memory_limit(10):
        chain = None
        try:
            while True:
                chain = [chain, bytes(2000)]
        except MemoryError:
            beats[0] = 0
            while beats[0] < 50:
                time.sleep(0.001)
        while chain:
            chain = chain[0]

go = threading.Event()
beaters = [vthreads.spawn(beat) for _ in range(5)]
thread = vthreads.spawn(hog)
until_parked([thread])
go.set()
while thread.is_alive():
    with contextlib.suppress(MemoryError):
        thread.join()
done.append(True)
for each in [thread, *beaters]:
    each.result(20)
""")


@linux_only
@pytest.mark.parametrize("kind", ["file", "semaphore"])
def test_threads_take_turns_at_a_kernel_lock_with_no_os_thread_left(kind):
    run(f"""
file, shared = tempfile.NamedTemporaryFile(), multiprocessing.get_context("fork").Lock()
go, opened, inside = threading.Event(), threading.Semaphore(0), []

def work():
    with open(file.name) as own, contextlib.ExitStack() as stack:
        opened.release()
        go.wait()
        fcntl.flock(own, fcntl.LOCK_EX) if {kind == "file"} else stack.enter_context(shared)
        inside.append(None)
        time.sleep(0.01)
        assert inside.pop() is None and not inside

threads = [vthreads.spawn(work) for _ in range(4)]
for _ in threads:
    opened.acquire()  # A slow `open` also parks, and starts an OS thread.
until_parked(threads)
before = vthreads.stats().compensating_carriers
with no_more_os_threads():
    go.set()
    for thread in threads:
        thread.result(20)
    assert vthreads.stats().compensating_carriers <= before
""")


@linux_only
@pytest.mark.parametrize("shortage", ["no_more_os_threads()", "limit(resource.RLIMIT_NOFILE, 0)"])
def test_a_scheduler_that_cannot_start_says_so_and_leaves_nothing_behind(shortage):
    run(f"""
def lasting_descriptors():
    # The monitor may have a file of /proc open for a moment, as the listing itself has.
    targets = {{}}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets[fd] = os.readlink("/proc/self/fd/" + fd)
    return {{fd: target for fd, target in targets.items() if not target.startswith("/proc/")}}

sleeper = vthreads.spawn(vthreads.park)
until_parked([sleeper])
descriptors = lasting_descriptors()
with {shortage}:
    try:
        vthreads.Scheduler(1)
    except (RuntimeError, OSError) as error:
        assert "can't start new thread" in str(error) or "Too many open files" in str(error)
    else:
        raise AssertionError("it started")
    vthreads.unpark(sleeper)
    sleeper.result(20)
assert lasting_descriptors() == descriptors and len(vthreads._core.runtime.pools) == 1
with vthreads.Scheduler(1) as scheduler:
    assert vthreads.Thread.of_virtual().scheduler(scheduler).start(int).result(20) == 0
""")


def test_a_call_is_made_in_place_if_its_new_os_thread_dies_before_taking_it():
    run("""
from vthreads._core.blocking_calls import compensation

def die():
    raise SystemExit

def is_compensated():
    return vthreads.blocking(unpatched.get_ident) != unpatched.get_ident()

working, longest = compensation.MovableState, compensation._LONGEST_START
compensation.MovableState, compensation._LONGEST_START = die, 0.05
assert not vthreads.spawn(is_compensated).result(20)
assert vthreads.stats().compensating_carriers == 0
compensation.MovableState, compensation._LONGEST_START = working, longest
assert vthreads.spawn(is_compensated).result(20)
""")


def test_waits_on_one_process_lock_share_an_os_thread():
    run("""
lock = multiprocessing.get_context("fork").Lock()

def take():
    with lock:
        return True

with lock:
    threads = [vthreads.spawn(take) for _ in range(300)]
    until_parked(threads)
    assert vthreads.run(lock.acquire, timeout=0.01) is False
    assert vthreads.stats().compensating_carriers == 1
assert all(thread.result(20) for thread in threads)
""")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
    ],
)
def test_the_cpu_quota_is_the_least_of_a_cgroup_and_its_parents(tmp_path, membership, files, cores):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _config.cpu_quota(str(tmp_path / "cgroup"), str(tmp_path)) == cores


def test_without_the_gil_the_carriers_keep_to_the_cpu_quota(monkeypatch):
    monkeypatch.delenv("VTHREADS_PARALLELISM", raising=False)
    monkeypatch.setattr(_config, "gil_enabled", lambda: False)
    monkeypatch.setattr(_config, "cpu_quota", lambda: 0.5)
    assert _config.pool_settings().parallelism == 1
