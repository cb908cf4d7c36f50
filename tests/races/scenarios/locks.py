"""Locks, new and adopted, and the stdlib's conditions and queues on top of them."""

import queue
import threading

from tests.races.scenarios.waits import outcome
from tests.races.stage import scenario
from vthreads._os import unpatched

LOCK = ("_sync.lock", "_core.parking_lot", "_core.waiter")
ADOPTED = (*LOCK, "_sync.adopted")
CONDITION = ("_sync.condition", "_core.waiter", "threading")
QUEUE = ("_patch", "_sync", "queue")


class Section:
    """A critical section that notices company."""

    def __init__(self, stage, lock):
        self._stage, self._lock, self._inside = stage, lock, False

    def visit(self, timeout=-1):
        if not self._lock.acquire(True, timeout):
            return False
        assert not self._inside, "two threads hold the lock"
        self._inside = True
        self._stage.point()
        self._inside = False
        self._lock.release()
        return True

    def check_free(self):
        assert self._stage.platform(self.visit, 0).result(), "the lock is held by nobody"


def _exclude(stage, lock):
    section = Section(stage, lock)
    stage.race()
    other = stage.platform(section.visit)
    assert section.visit() and section.visit() and other.result()
    section.check_free()


def _owed(stage, lock, first):
    """Hold `lock`, with a waiter that has lost it once and is owed it, and one more behind."""
    lock.acquire()
    thread = stage.platform(*first)
    stage.settle()
    stage.pass_time(0.002)
    lock.release()
    lock.acquire()
    stage.settle()
    return thread


def _hand_over_against_timeout(stage, lock):
    section = Section(stage, lock)
    hasty = _owed(stage, lock, (section.visit, 0.005))
    patient = stage.platform(section.visit)
    stage.race()
    lock.release()
    hasty.result()
    assert patient.result()
    section.check_free()
    assert not stage.stalled


@scenario(*LOCK, quick=2)
def a_lock_excludes(stage):
    _exclude(stage, threading.Lock())


@scenario(*LOCK)
def an_rlock_excludes(stage):
    _exclude(stage, threading.RLock())


@scenario(*ADOPTED)
def an_adopted_lock_excludes(stage):
    _exclude(stage, unpatched.allocate_lock())
    assert not stage.stalled


@scenario(*ADOPTED)
def an_adopted_rlock_excludes(stage):
    _exclude(stage, unpatched.RLockType())
    assert not stage.stalled


@scenario(*LOCK)
def a_lock_excludes_across_kinds_of_thread(stage):
    stage.carriers(1)
    section = Section(stage, threading.Lock())
    stage.race()
    threads = [stage.virtual(section.visit) for _ in range(2)]
    assert section.visit() and all(thread.result() for thread in threads)
    section.check_free()


@scenario(*LOCK)
def hand_over_against_timeout(stage):
    _hand_over_against_timeout(stage, threading.Lock())


@scenario(*ADOPTED)
def adopted_hand_over_against_timeout(stage):
    _hand_over_against_timeout(stage, unpatched.allocate_lock())


@scenario(*ADOPTED)
def adopted_reentrant_hand_over_against_timeout(stage):
    _hand_over_against_timeout(stage, unpatched.RLockType())


@scenario(*LOCK)
def hand_over_against_interrupt(stage):
    lock = threading.Lock()
    section = Section(stage, lock)
    victim = _owed(stage, lock, (outcome, section.visit))
    patient = stage.platform(section.visit)
    stage.race()
    victim.interrupt()
    lock.release()
    assert victim.result() in (True, "interrupted") and patient.result()
    section.check_free()


@scenario(*LOCK, quick=2)
def each_release_by_another_thread_admits_one(stage):
    """A lock used as a signal: its waiters never release it."""
    lock = threading.Lock()
    lock.acquire()
    stage.race()
    first = stage.platform(lock.acquire)
    stage.point()
    lock.release()
    stage.until(lock.locked)
    second = stage.platform(lock.acquire)
    stage.until(lambda: second.is_waiting)
    lock.release()
    assert first.result() and second.result()


@scenario(*LOCK)
def a_release_during_a_hand_over_counts(stage):
    lock = threading.Lock()
    owed = _owed(stage, lock, (lock.acquire,))
    stage.race()
    lock.release()
    stage.until(lock.locked)
    lock.release()
    assert owed.result()
    assert not lock.locked(), "two acquisitions and two releases leave the lock free"


@scenario(*ADOPTED, quick=2)
def an_rlock_held_since_before_patching_is_released(stage):
    lock = unpatched.RLockType()
    unpatched.rlock_acquire(lock)
    section = Section(stage, lock)
    stage.race()
    other = stage.platform(section.visit)
    assert lock.acquire(False), "its holder can take it again"
    lock.release()
    lock.release()
    assert other.result()


def _notify_one_of_two(stage, first, disturb):
    """A notification is never spent on a waiter that leaves without it."""
    condition = threading.Condition(threading.Lock())

    def wait(timeout=None):
        with condition:
            return outcome(condition.wait, timeout)

    leaver = stage.platform(wait, first)
    stage.settle()
    stayer = stage.platform(wait)
    stage.race()
    disturb(leaver)
    with condition:
        condition.notify()
    if leaver.result() is True:
        stage.settle()
        stayer.interrupt()
        assert stayer.result() == "interrupted", "one notification woke two threads"
    else:
        assert stayer.result() is True


@scenario(*CONDITION)
def notify_against_timeout(stage):
    _notify_one_of_two(stage, 1, lambda thread: None)


@scenario(*CONDITION)
def notify_against_interrupt(stage):
    _notify_one_of_two(stage, None, lambda thread: thread.interrupt())


def _item_against_interrupt(stage, items):
    victim = stage.platform(outcome, items.get)
    stage.settle()
    stage.race()
    other = stage.platform(items.get)
    victim.interrupt()
    items.put("first")
    if victim.result() == "first":
        items.put("second")
    assert other.result() == ("second" if victim.result() == "first" else "first")
    assert items.empty()


@scenario(*QUEUE)
def a_queue_item_against_interrupt(stage):
    _item_against_interrupt(stage, queue.Queue())


@scenario(*QUEUE, "_core.waiter")
def a_simple_queue_item_against_interrupt(stage):
    _item_against_interrupt(stage, queue.SimpleQueue())


def _serve_two_consumers(stage, items):
    stage.race()
    consumers = [stage.platform(items.get) for _ in range(2)]
    items.put(1)
    items.put(2)
    assert sorted(consumer.result() for consumer in consumers) == [1, 2]


@scenario(*QUEUE)
def a_simple_queue_serves_two_consumers(stage):
    _serve_two_consumers(stage, queue.SimpleQueue())


@scenario(*QUEUE)
def a_bounded_queue_serves_two_consumers(stage):
    _serve_two_consumers(stage, queue.Queue(1))
