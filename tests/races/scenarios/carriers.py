"""Run queues and stealing; how carriers sleep, wake and retire; compensation; the monitor."""

import vthreads
from tests.races.stage import scenario
from vthreads._core.monitor.standby import standby

CARRIER = ("_core.scheduler.carrier", "_core.platform_host", "_core.task", "_core.waiter")
POOL = ("_core.scheduler.carrier", "_core.scheduler.run_queues", "_core.scheduler.pool")


@scenario(*CARRIER)
def a_carrier_going_to_sleep_is_woken(stage):
    stage.carriers(1)

    def park_twice():
        vthreads.park()
        vthreads.park()

    thread = stage.virtual(park_twice)
    stage.race()
    vthreads.unpark(thread)
    stage.until(lambda: thread.state.name == "WAITING")
    vthreads.unpark(thread)
    stage.until(lambda: not thread.is_alive())
    assert not stage.stalled


@scenario(*POOL)
def new_threads_reach_an_idle_carrier(stage):
    stage.carriers(1)
    ran = []
    stage.race()
    for number in range(2):
        vthreads.spawn(ran.append, number)
        stage.until(lambda number=number: number in ran)
    assert not stage.stalled


@scenario(*CARRIER)
def a_yield_survives_a_wake_up_and_a_new_thread(stage):
    stage.carriers(1)
    parked = stage.virtual(vthreads.park)
    stage.race()
    yielder = stage.virtual(vthreads.yield_now)
    newcomer = stage.virtual(vthreads.yield_now)
    vthreads.unpark(parked)
    stage.settle()
    assert not any(thread.is_alive() for thread in (parked, yielder, newcomer))


@scenario(*CARRIER)
def a_thread_parks_as_a_new_one_arrives(stage):
    """The carrier has no idle greenlet for it yet."""
    stage.carriers(1)
    began = []
    stage.race()
    parked = stage.virtual(lambda: (began.append(True), vthreads.park()))
    stage.until(lambda: bool(began))
    stage.virtual(vthreads.unpark, parked).result()
    parked.result()


@scenario(*POOL)
def stolen_threads_run_once(stage):
    stage.carriers(2)
    ran = []
    stage.race()
    for number in range(2):
        vthreads.spawn(ran.append, number)
    stage.settle()
    assert sorted(ran) == [0, 1]


@scenario(*CARRIER)
def two_carriers_wake_each_other(stage):
    stage.carriers(2)
    far = stage.virtual(vthreads.park)
    stage.settle()

    def relay():
        vthreads.park()
        vthreads.unpark(far)
        far.join()

    near = stage.virtual(relay)
    stage.race()
    assert near.native_id != far.native_id
    vthreads.unpark(near)
    stage.until(lambda: not near.is_alive())
    assert not stage.stalled


@scenario(*POOL)
def a_thread_started_during_close_runs_or_is_refused(stage):
    scheduler = stage.carriers(1)
    ran = []

    def start():
        try:
            vthreads.spawn(ran.append, "ran")
        except RuntimeError:
            ran.append("refused")

    stage.race()
    stage.platform(start)
    stage.point()
    scheduler._pool.close()
    stage.until(lambda: bool(ran))


@scenario(*POOL)
def a_late_wake_up_does_not_revive_a_retired_carrier(stage):
    """A thread handed to it afterwards, by someone who chose it earlier, must be moved on."""
    scheduler = stage.carriers(1)
    stage.settle()
    pool = scheduler._pool
    (carrier,) = pool.carriers
    pool.close()
    ran = []
    stage.explore()
    carrier.wake()
    stage.until(lambda: not pool.carriers)
    pool.quota = 1  # as it was when that someone looked
    vthreads.Thread.of_virtual().scheduler(scheduler).start(ran.append, True)
    stage.until(lambda: bool(ran))


@scenario("_core.scheduler.pool", "_threads.scheduler")
def closing_waits_for_a_child_on_another_carrier(stage):
    scheduler = stage.carriers(2)
    ended = []

    def child():
        vthreads.sleep(1)
        ended.append(True)

    def parent():
        vthreads.park()
        stage.platform(stage.virtual, child).result()  # placed as by any other thread

    stage.virtual(int).join()  # the next is placed on the second carrier, its child on the first
    stage.settle()
    thread = stage.virtual(parent)
    stage.settle()
    vthreads.unpark(thread)
    stage.explore()
    scheduler.__exit__()
    assert ended


@scenario("_core.blocking_calls.compensation", "_core.waiter")
def shipped_calls_return_once(stage):
    """The second call may meet the first one's compensating carrier as it goes idle, or retires."""
    stage.carriers(1)
    calls = []

    def ship():
        for number in range(2):
            vthreads.blocking(calls.append, number)

    stage.race()
    stage.virtual(ship).result()
    assert calls == [0, 1]
    assert not stage.stalled


@scenario("_core.blocking_calls.compensation")
def calls_queued_at_the_cap_all_run(stage):
    stage.carriers(1, max_carriers=2)
    calls = []
    stage.race()
    for thread in [stage.virtual(vthreads.blocking, calls.append, n) for n in range(2)]:
        thread.result()
    assert sorted(calls) == [0, 1]
    assert not stage.stalled


@scenario("_core.scheduler.pool", quick=0)
def a_new_thread_gets_past_a_pinned_carrier(stage):
    """`until` blocks the carrier itself, as a C call would."""
    stage.carriers(1, monitor=True)
    ran = []
    stage.virtual(stage.until, lambda: len(ran) == 2)
    stage.race()
    for number in range(2):
        vthreads.spawn(ran.append, number)
        stage.until(lambda number=number: number in ran)
    assert ran == [0, 1]


@scenario("_core.monitor.monitor", "_core.monitor.standby", "_core.scheduler.carrier")
def the_monitor_wakes_with_a_carrier(stage):
    """Or else nothing would preempt."""
    stage.carriers(1, monitor=True)
    stage.pass_time(0.007)  # the carrier is dozing, and the monitor is about to
    stage.race()
    assert not stage.virtual(lambda: standby.asleep).result()
