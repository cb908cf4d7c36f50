"""Channels and `select`, the cancellation of scopes, and the rest of the toolkit."""

import vthreads
from tests.races.scenarios.waits import outcome
from tests.races.stage import scenario

CHANNEL = ("_concurrent", "_core.waiter")
SCOPE = ("_concurrent", "_core.cancellation")


def attempt(fn, *args):
    try:
        return outcome(fn, *args)
    except TimeoutError:
        return "late"
    except vthreads.ChannelClosed:
        return "closed"


def _channels():
    """In the order in which `select` locks them, so that every run is alike."""
    return sorted([vthreads.Channel(), vthreads.Channel()], key=lambda channel: id(channel._lock))


@scenario(*CHANNEL)
def select_takes_one_of_two_offers(stage):
    left, right = _channels()
    stage.race()
    senders = [stage.platform(left.send, "left"), stage.platform(right.send, "right")]
    index, item = vthreads.select(left.receiving(), right.receiving())
    assert item == ("left", "right")[index]
    assert (right, left)[index].receive() == ("right", "left")[index]
    assert [sender.result() for sender in senders] == [None, None]


@scenario(*CHANNEL)
def crossed_selects_agree(stage):
    left, right = _channels()
    stage.race()
    other = stage.platform(vthreads.select, left.sending("theirs"), right.receiving())
    mine = vthreads.select(right.sending("mine"), left.receiving())
    assert (mine, other.result()) in [((0, None), (1, "mine")), ((1, "theirs"), (0, None))]


@scenario(*CHANNEL)
def a_send_against_a_select_that_gives_up(stage):
    left, right = _channels()
    cases = left.receiving(), right.receiving()
    stage.race()
    receiver = stage.platform(attempt, lambda: vthreads.select(*cases, timeout=1))
    sender = stage.platform(attempt, left.send, "item", 2)
    receiver.interrupt()
    assert (sender.result(), receiver.result()) in [
        (None, (0, "item")),
        ("late", "late"),
        ("late", "interrupted"),
    ]


@scenario(*CHANNEL)
def a_send_against_close(stage):
    channel = vthreads.Channel(1)
    stage.race()
    receiver = stage.platform(attempt, channel.receive)
    sender = stage.platform(attempt, channel.send, "item")
    channel.close()
    assert (sender.result(), receiver.result()) in [(None, "item"), ("closed", "closed")]


@scenario(*SCOPE, "_core.task")
def cancel_reaches_a_child_being_forked(stage):
    stage.carriers(1)
    stage.race()
    with vthreads.TaskScope() as scope:
        canceller = stage.platform(scope.cancel)
        child = scope.fork(vthreads.park)
    assert not child.is_alive()
    canceller.result()


@scenario(*SCOPE)
def a_failure_stops_a_limited_scope(stage):
    stage.carriers(1)
    children, failures = [], []
    stage.race()
    try:
        with vthreads.TaskScope(limit=2) as scope:
            children.append(scope.fork(vthreads.park))
            children.append(scope.fork(divmod, 1, 0))
            children.append(scope.fork(vthreads.park))
    except* ZeroDivisionError as group:
        failures += group.exceptions
    assert len(failures) == 1
    assert not any(child.is_alive() for child in children)
    assert outcome(vthreads.sleep, 0.001) is None, "an interrupt outlived the scope"


@scenario("_concurrent")
def a_latch_opens_for_every_waiter(stage):
    latch = vthreads.CountDownLatch(2)
    stage.race()
    threads = [stage.platform(latch.wait), stage.platform(latch.count_down)]
    latch.count_down()
    latch.wait()
    assert [thread.result() for thread in threads] == [True, None]


@scenario("_concurrent")
def a_limited_executor_runs_each_call_unless_it_is_cancelled(stage):
    stage.carriers(1)
    ran = []
    stage.race()
    with vthreads.VirtualThreadExecutor(max_concurrency=1) as executor:
        futures = [executor.submit(ran.append, number) for number in range(3)]
        cancelled = futures[1].cancel()
    assert ran == ([0, 2] if cancelled else [0, 1, 2])
    assert all(future.done() for future in futures)


class _Leaves(vthreads.RecursiveTask):
    def __init__(self, visits, path=()):
        super().__init__()
        self.visits, self.path = visits, path

    def compute(self):
        self.visits.append(self.path)
        if self.path:
            return 1
        left, right = (_Leaves(self.visits, (side,)) for side in range(2))
        left.fork()
        return right.invoke() + left.join()


@scenario("_concurrent", quick=0)
def a_forked_task_is_stolen_or_kept(stage):
    visits = []
    with vthreads.ForkJoinPool(2) as pool:
        stage.race()
        assert pool.invoke(_Leaves(visits)) == 2
        assert sorted(visits) == [(), (0,), (1,)]
