"""What comes from outside a thread's own code: signals, descriptors, preemption and collection."""

import gc
import socket
import threading

import vthreads
from tests.races.scenarios.waits import WAITER, outcome
from tests.races.stage import scenario

SIGNALS = (*WAITER, "_sync.lock", "_concurrent.channel")
DESCRIPTORS = ("_core.descriptors", "_core.scheduler.reactor", "_io.net.socket_call")
PREEMPTION = ("_core.monitor.preemption", "_core.monitor.monitor", "_core.monitor.watch")


class StopError(Exception):
    pass


def _stop():
    raise StopError


def _until_stopped(stage, call):
    """Return what `call` gave, in a list that is empty if the signal's exception ended it."""
    results, sender = [], stage.signal(_stop)
    try:
        results.append(call())
        sender.result()
        stage.handle_signals()
    except StopError:
        return results
    raise AssertionError("the signal's exception was lost")


@scenario(*SIGNALS)
def a_signal_loses_no_item(stage):
    channel = vthreads.Channel(1)
    stage.race()
    sender = stage.platform(channel.send, "item")
    received = _until_stopped(stage, channel.receive)
    sender.result()
    channel.close()
    assert [*received, *channel] == ["item"]


@scenario(*SIGNALS)
def a_signal_loses_no_release(stage):
    lock = threading.Lock()

    def visit():
        with lock:
            pass

    def release_with_another_waiting():
        other = stage.platform(visit)
        lock.release()
        other.result()

    lock.acquire()
    stage.race()
    releaser = stage.platform(release_with_another_waiting)
    _until_stopped(stage, visit)
    releaser.result()
    assert not lock.locked() and not stage.stalled


@scenario(*SIGNALS)
def a_handler_takes_the_lock_that_its_thread_waits_for(stage):
    lock, visits = threading.RLock(), []

    def visit():
        with lock:
            stage.point()
            visits.append(True)

    stage.race()
    others = [stage.platform(visit), stage.signal(visit)]
    visit()
    assert [other.result() for other in others] == [None, None]
    stage.handle_signals()
    assert len(visits) == 3 and not lock.locked()


def _data_arrives(stage, start):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        stage.race()
        receivers = [start(ours.recv, 1) for _ in range(2)]
        stage.point()
        theirs.send(b"1")
        stage.point()
        theirs.send(b"2")
        assert sorted(receiver.result() for receiver in receivers) == [b"1", b"2"]
        assert not stage.stalled


@scenario(*DESCRIPTORS)
def data_wakes_each_virtual_receiver(stage):
    stage.carriers(1)
    _data_arrives(stage, stage.virtual)


@scenario(*DESCRIPTORS)
def data_wakes_each_platform_receiver(stage):
    _data_arrives(stage, stage.platform)


@scenario(*DESCRIPTORS)
def a_parked_call_keeps_its_file_when_its_number_is_reused(stage):
    stage.carriers(1)
    ours, theirs = socket.socketpair()
    receiver = stage.virtual(ours.recv, 9)
    stage.race()
    sender = stage.platform(theirs.send, b"old")
    stage.point()
    ours.close()
    reused, other = socket.socketpair()
    with theirs, reused, other:
        other.send(b"new")
        sender.result()
        assert receiver.result() == b"old"


@scenario(*PREEMPTION)
def a_preempted_holder_and_its_waiter_both_finish(stage):
    stage.carriers(1, monitor=True)
    lock, woken = threading.Lock(), []

    def hold():
        with lock:
            while not woken:
                stage.compute(0.008)

    def wake_then_wait():
        vthreads.park()
        woken.append(True)
        with lock:
            pass

    waiter = stage.virtual(wake_then_wait)
    stage.race()
    holder = stage.virtual(hold)
    stage.until(lock.locked)
    vthreads.unpark(waiter)
    assert (holder.result(), waiter.result()) == (None, None)


@scenario("_core.monitor.preemption", "_core.task", quick=0)
def an_asynchronous_exception_stops_a_computation_once(stage):
    stage.carriers(1, monitor=True)

    def compute():
        try:
            while True:
                stage.compute(0.03)
        except StopError:
            stage.compute(0.03)
            return outcome(vthreads.yield_now)

    thread = stage.virtual(compute)
    stage.explore()
    stage.until(lambda: thread._vthreads_task.carrier)
    thread._vthreads_task.interrupt(StopError)
    assert thread.result() is None


@scenario("_core.monitor.pacing", "_core.monitor.standby")
def a_threshold_survives_the_monitor_waking(stage):
    stage.carriers(1, monitor=True)
    stage.pass_time(0.1)
    gc.set_threshold(700)
    stage.explore()
    thread = stage.virtual(int)
    gc.set_threshold(1234)
    thread.join()
    assert gc.get_threshold()[0] == 1234
    stage.pass_time(0.1)
    assert gc.get_threshold()[0] == 1234
