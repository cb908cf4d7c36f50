"""`dump` in this process. Other tests' threads may be about, so each looks only for its own."""

import json
import queue
import socket
import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE, quiet, results, until, until_parked
from vthreads._core import number_of
from vthreads._core.blocking_calls.compensation import Compensators
from vthreads._os import unpatched


@pytest.fixture
def parked():
    """`parked(name, fn, *args)` gives a thread that has begun to wait, and ends it afterwards."""
    threads = []

    def start(name, fn, *args, builder=None, wait=True):
        thread = quiet(builder).name(name).start(fn, *args)
        threads.append(thread)
        if wait:
            until_parked(thread)
        return thread

    yield start
    for thread in threads:
        thread.interrupt()
    for thread in threads:
        thread.join(PATIENCE)


def dumped():
    return json.loads(vthreads.dump("json"))


def entry(thread):
    report = dumped()
    (found,) = [each for each in report["threads"] if each["id"] == thread.ident]
    return {**found, "functions": [frame["function"] for frame in report["stacks"][found["stack"]]]}


def cycles_with(*threads):
    idents = {thread.ident for thread in threads}
    return [set(cycle) for cycle in dumped()["deadlocks"] if idents & set(cycle)]


def hold(lock, then=vthreads.park):
    with lock:
        then()


def cross(first, second, both_hold, timeout=-1):
    with first:
        both_hold.wait()
        second.acquire(timeout=timeout)


def until_blocked(*threads):
    until(lambda: all(thread.state is vthreads.ThreadState.BLOCKED for thread in threads))


def test_a_thread_shows_its_lock_the_holder_and_the_time_waited(parked):
    lock = threading.Lock()
    holder = parked("holder", hold, lock)
    began = time.monotonic()
    waiter = parked("waiter", hold, lock)
    found = entry(waiter)
    assert (found["name"], found["state"], found["virtual"]) == ("waiter", "blocked", True)
    assert found["functions"][-1] == "hold"
    assert found["carrier"] in [carrier["name"] for carrier in dumped()["carriers"]]
    assert (found["wait"]["kind"], found["wait"]["holder"]) == ("lock", holder.ident)
    assert 0 <= found["wait"]["seconds"] <= time.monotonic() - began + 0.001
    until(lambda: entry(waiter)["wait"]["seconds"] > found["wait"]["seconds"])
    assert f'for Lock {id(lock):#x}, held by "holder" #{number_of(holder.ident)}' in vthreads.dump()
    assert not cycles_with(holder, waiter)


def test_a_polled_lock_and_a_platform_thread_show_their_whole_wait(parked):
    old = unpatched.allocate_lock()  # as from before patching
    old.acquire()
    polling = parked("polling", old.acquire)
    platform = parked("platform", vthreads.park, builder=vthreads.Thread.of_platform())
    for thread in (polling, platform):
        until(lambda thread=thread: (entry(thread)["wait"] or {}).get("seconds", 0) > 0.2)


def test_each_kind_of_wait_is_named(parked):
    near, far = socket.socketpair()
    with near, far:
        waits = {
            "sleep": parked("a", time.sleep, 1000),
            "park": parked("b", vthreads.park),
            "condition": parked("c", queue.Queue().get),
            "queue": parked("d", queue.SimpleQueue().get),
            "socket": parked("e", near.recv, 1),
            "channel": parked("f", vthreads.Channel().receive),
            "latch": parked("g", vthreads.CountDownLatch(1).wait),
        }
        waits["join"] = parked("h", waits["park"].join)
        assert [entry(thread)["wait"]["kind"] for thread in waits.values()] == list(waits)
        assert entry(waits["socket"])["wait"]["on"] == f"socket {near.fileno()}"
        assert entry(waits["join"])["wait"]["holder"] == waits["park"].ident


def test_a_blocking_call_shows_the_frames_on_both_sides(parked):
    release = threading.Event()

    def outer():
        vthreads.blocking(inner)

    def inner():
        release.wait()

    thread = parked("shipped", outer)
    try:
        until(lambda: "Event.wait" in entry(thread)["functions"])
        names = [name.rpartition(".")[2] for name in entry(thread)["functions"]]
        assert names[-3:] == ["outer", "inner", "wait"]
    finally:
        release.set()


def test_the_caller_sees_itself_running(start):
    def look():
        return entry(threading.current_thread())

    for found in (start(look).result(PATIENCE), look()):
        assert (found["state"], found["wait"]) == ("runnable", None)
        assert found["functions"][-2:] == ["entry", "dumped"]


@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock])
@pytest.mark.parametrize("builder", [vthreads.Thread.of_virtual, vthreads.Thread.of_platform])
def test_a_cycle_of_locks_is_a_deadlock_and_comes_first(parked, kind, builder):
    a, b, both_hold = kind(), kind(), threading.Barrier(2)
    one = parked("one", cross, a, b, both_hold)
    two = parked("two", cross, b, a, both_hold, builder=builder())
    until_blocked(one, two)
    bystander = parked("bystander", hold, a)
    assert cycles_with(one, two, bystander) == [{one.ident, two.ident}]
    first = vthreads.dump().split("\n\n")[0]
    assert first.startswith("Found a deadlock of 2 threads")
    assert 'held by "one"' in first and 'held by "two"' in first and "bystander" not in first


def test_a_cycle_through_a_join_is_a_deadlock(parked):
    lock, children = threading.Lock(), []

    def join_a_child():
        children.append(parked("child", hold, lock, int))
        children[0].join()

    parent = parked("parent", hold, lock, join_a_child)
    until(lambda: children and cycles_with(parent) == [{parent.ident, children[0].ident}])


def test_a_cycle_through_a_scope_is_a_deadlock_and_children_show_their_scope(parked):
    lock, children = threading.Lock(), []

    def own():
        with lock, vthreads.TaskScope() as scope:
            children.append(scope.fork(hold, lock))

    owner = parked("owner", own)
    until_blocked(*children)
    assert cycles_with(owner) == [{owner.ident, children[0].ident}]
    assert entry(children[0])["scope"]["owner"] == owner.ident
    assert entry(owner)["scope"] is None


def test_taking_a_lock_twice_is_a_deadlock(parked):
    lock = threading.Lock()
    thread = parked("twice", hold, lock, lock.acquire)
    assert cycles_with(thread) == [{thread.ident}]
    lock.release()


def test_a_cycle_that_a_timeout_will_break_is_no_deadlock(parked):
    a, b, both_hold = threading.Lock(), threading.Lock(), threading.Barrier(2)
    one, two = parked("one", cross, a, b, both_hold, 1000), parked("two", cross, b, a, both_hold)
    until_blocked(one, two)
    assert entry(one)["wait"]["timed"] and not cycles_with(one, two)


def test_a_holder_that_has_ended_is_said_to_have(parked):
    lock = threading.Lock()
    gone = vthreads.spawn(lock.acquire)
    gone.join()
    parked("left", hold, lock)
    assert f"held by thread #{number_of(gone.ident)}, which has ended" in vthreads.dump()


def test_identical_stacks_are_shown_once_and_never_hide_a_holder(parked):
    lock, done = threading.Lock(), threading.Event()

    def crowd(mine):
        with mine:
            done.wait()

    threads = [parked(f"crowd-{n}", crowd, threading.Lock(), wait=False) for n in range(299)]
    until_parked(*threads)
    parked("last-of-all", crowd, lock)
    parked("waiter", hold, lock)
    (group,) = [part for part in vthreads.dump().split("\n\n") if "<locals>.crowd" in part]
    assert group.startswith('300 threads, waiting:\n  "last-of-all"')
    assert "and 297 more" in group and len(group.splitlines()) < 10


def test_waits_on_a_queue_have_one_stack_whichever_path_they_took(parked):
    def take(source):
        source.get()

    free, contended = queue.Queue(), queue.Queue()
    with contended.mutex:
        threads = [parked("quick", take, free), parked("slow", take, contended)]
    until(lambda: threads[1].state is vthreads.ThreadState.WAITING)
    assert entry(threads[0])["functions"] == entry(threads[1])["functions"]


def test_a_name_stays_text(parked):
    name = "a\x1b]0;title\x07\x9b2J\nb\u202e\ud800é"
    thread = parked(name, vthreads.park)
    parked("x" * 100_000, vthreads.park)
    text = vthreads.dump()
    assert r'"a\x1b]0;title\x07\x9b2J\nb\u202e\ud800é"' in text
    assert all(line.isprintable() and len(line) < 1000 for line in text.split("\n"))
    assert vthreads.dump("json").isprintable() and entry(thread)["name"] == name


def test_none_of_the_programs_code_is_run(parked):
    called = []

    class Nosy(threading.Condition):
        def __repr__(self):
            called.append("repr")

    condition = Nosy()
    parked("nosy", hold, condition, condition.wait)
    assert f"Nosy {id(condition):#x}" in vthreads.dump() and not called


def test_dumps_of_a_busy_program_are_whole_and_invent_no_deadlock(start):
    locks, stop = [threading.Lock() for _ in range(3)], threading.Event()

    def churn(n):
        while not stop.is_set():
            with locks[n % 2], locks[2]:
                vthreads.spawn(int).join()

    threads = [start(churn, n) for n in range(8)]
    try:
        for _ in range(10):
            report = dumped()
            assert {t.ident for t in threads} <= {each["id"] for each in report["threads"]}
            assert not {t.ident for t in threads} & {i for c in report["deadlocks"] for i in c}
    finally:
        stop.set()
    results(threads)


def test_the_json_has_a_version_and_other_formats_are_refused():
    assert dumped()["version"] == 1
    with pytest.raises(ValueError, match="format is 'xml'; set it to 'text' or 'json'"):
        vthreads.dump("xml")


def test_a_caller_that_has_yet_to_park_still_sees_its_stack(alone, monkeypatch):
    submit = Compensators.submit

    def submit_and_linger(self, job):
        shipped = submit(self, job)
        while job.waiter.value is None:
            unpatched.sleep(0.001)
        return shipped

    def look():
        with monkeypatch.context() as patch:
            patch.setattr(Compensators, "submit", submit_and_linger)
            return entry(threading.current_thread())

    assert {"entry", "dumped"} <= set(alone(look).result(PATIENCE)["functions"])
