"""The waiter, and the waits that are little more than one: park, join and sleep."""

import vthreads
from tests.races.stage import scenario
from vthreads._core import Alarm, Waiter, current_host

WAITER = ("_core.waiter", "_core.platform_host", "_core.task")
WAITS = (*WAITER, "_sync.waits", "_core.parking_lot")


def outcome(fn, *args):
    try:
        return fn(*args)
    except vthreads.Interrupted:
        return "interrupted"


def _waiting(stage, start, seconds=None):
    """A thread that has published a waiter, and will wait on it when the race begins."""
    published, go = [], []

    def wait():
        published.append(Waiter(current_host(), "a test"))
        stage.until(lambda: bool(go))
        return outcome(published[0].wait, seconds and stage.now + seconds)

    thread = start(wait)
    stage.race()
    go.append(True)
    return thread, published[0]


@scenario(*WAITER, quick=2)
def one_of_two_wakers_wins(stage):
    thread, waiter = _waiting(stage, stage.platform)
    rival = stage.platform(waiter.wake, "rival")
    won = {"main": waiter.wake("main"), "rival": rival.result()}
    assert [name for name in won if won[name]] == [thread.result()], f"double wake-up: {won}"


@scenario(*WAITER, quick=2)
def wake_against_timeout(stage):
    thread, waiter = _waiting(stage, stage.platform, 1)
    woke = waiter.wake("value")
    assert thread.result() == ("value" if woke else None)


@scenario(*WAITER)
def wake_against_interrupt(stage):
    thread, waiter = _waiting(stage, stage.platform)
    waker = stage.platform(waiter.wake, "value")
    thread.interrupt()
    assert thread.result() == ("value" if waker.result() else "interrupted")
    assert bool(thread.task.interruption) == waker.result(), "an interrupt is delivered or kept"


@scenario(*WAITER, "_core.scheduler.carrier", "_core.scheduler.timers")
def wake_against_timeout_on_a_carrier(stage):
    stage.carriers(1)
    thread, waiter = _waiting(stage, stage.virtual, 0.002)
    woke = waiter.wake("value")
    assert thread.result() == ("value" if woke else None)


@scenario(*WAITS, "_core.cancellation")
def a_triggered_alarm_ends_a_wait(stage):
    alarm = Alarm(None)

    def sleep():
        with alarm:
            return outcome(vthreads.park)

    stage.race()
    thread = stage.platform(sleep)
    stage.platform(alarm.trigger)
    assert thread.result() == "interrupted"


@scenario(*WAITS, quick=2)
def no_unpark_is_lost(stage):
    sent = []

    def park():
        while len(sent) < 2:
            vthreads.park()

    stage.race()
    thread = stage.platform(park)
    for number in range(2):
        stage.point()
        sent.append(number)
        thread.unpark()
    thread.result()


@scenario(*WAITS, quick=2)
def one_unpark_ends_one_park(stage):
    def park():
        vthreads.park()
        return outcome(vthreads.park)

    stage.race()
    thread = stage.platform(park)
    thread.unpark()
    stage.settle()
    thread.interrupt()
    assert thread.result() == "interrupted"


@scenario(*WAITS, "_core.scheduler.carrier")
def every_joiner_sees_the_end(stage):
    stage.carriers(1)
    target = stage.virtual(vthreads.park)
    hasty = stage.platform(target.join, 1)
    stage.race()
    vthreads.unpark(target)
    target.join()
    assert not target.is_alive()
    hasty.result()
    assert stage.stalled < 0.5


@scenario("_threads.launch", "_threads.thread", "_core.task")
def an_interrupt_during_start_is_kept(stage):
    stage.carriers(1)
    thread = stage.unstarted(outcome, vthreads.park)
    stage.race()
    stage.platform(thread.interrupt)
    thread.start()
    assert thread.result() == "interrupted"
