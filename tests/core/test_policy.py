"""The guarantees of the scheduling policy, from a real carrier that runs on a fake clock."""

import inspect
import math
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from tests.support import os_thread, until
from vthreads import _config
from vthreads._core import next_ident, runtime
from vthreads._core.scheduler import carrier as carrier_module
from vthreads._core.scheduler.carrier import Carrier, PoolState
from vthreads._core.scheduler.delays import WINDOW
from vthreads._core.scheduler.pool import Pool
from vthreads._core.scheduler.run_queues import FEW, ROTATION, ROUND, STINT
from vthreads._core.task import QUEUED, Task
from vthreads._os.unpatched import start_muted_thread

SLICE = 2**-7
ENDLESS = 1e9


class TimeIsUp(BaseException):
    pass


class ClockedCarrier(Carrier):
    """Its tasks are only amounts of time. A restless task is woken as soon as it waits.

    No monitor knows it, so its tasks preempt themselves. The test runs on its hub.
    """

    def __init__(self, test):
        super().__init__(Pool(runtime, _config.pool_settings(1, time_slice=SLICE)), "clocked")
        self.pool.state = PoolState.EXITING
        self.test, self.failure = test, None
        self.now, self.end = 100.0, math.inf
        self.left, self.turns = {}, defaultdict(list)
        self.used, self.finished = Counter(), []

    def halt_if_exiting(self):
        """The hub calls this as each pass begins, because the pool is said to be exiting."""
        if self.now >= self.end:
            raise TimeIsUp

    def _idle(self, timeout):
        raise TimeIsUp

    def _serve(self):
        try:
            self.test(self)
        except BaseException as error:
            self.failure = error
        self.left = dict.fromkeys(self.left, 0)
        self.advance()

    def add(self, queue, count, seconds, restless=False):
        """Put new tasks in a queue. For any but `unstarted` they first begin, in no time."""
        tasks = []
        for _ in range(count):
            task = Task(None, self.live, (queue, seconds * restless), None, True, next_ident())
            task.state, task.registry, self.left[task] = QUEUED, self.registry, seconds
            self.registry[task.ident] = task
            tasks.append(task)
            if queue == "unstarted":
                self.queues.unstarted.append(task)
            else:
                self.queues.unstarted.appendleft(task)
                self.hub_due = 0.0
                self._start_worker()
        return tasks

    def live(self, first_queue, again):
        task = self.task
        if first_queue != "unstarted":
            self.yield_to(getattr(self.queues, first_queue))
        while took := min(self.left[task], SLICE):
            self.turns[task].append(self.now)
            self.now += took
            self.used[task] += took
            self.left[task] -= took
            if self.left[task]:
                self.hub_due = 0.0
                self.yield_to(self.queues.preempted)
            elif again:
                self.left[task] = again
                self.yield_to(self.queues.ready)
        self.finished.append(task)

    def advance(self, seconds=math.inf):
        self.end = self.now + seconds
        with pytest.raises(TimeIsUp):
            self._schedule()

    def share(self, tasks):
        return sum(self.used[task] for task in tasks) / self.used.total()

    def longest_wait(self, task, since):
        return max(b - a for a, b in pairwise([since, *self.turns[task], self.now]))


def on_hub(test):
    """Run the test on the hub of a new carrier, which is its first argument."""

    def run(**arguments):
        carrier = ClockedCarrier(lambda carrier: test(carrier, **arguments))
        real_clock, ended = carrier_module.monotonic, []

        def clock():
            return carrier.now if os_thread() == carrier.ident else real_clock()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(carrier_module, "monotonic", clock)
            start_muted_thread(lambda: (carrier.run(), ended.append(True)), ())
            until(lambda: ended)
        if carrier.failure is not None:
            raise carrier.failure

    run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run


@on_hub
def test_a_woken_thread_goes_before_a_backlog_of_new_ones(carrier):
    carrier.add("unstarted", 200, 0.003)
    for _ in range(20):
        carrier.advance(0.01)
        woken_at, woken = carrier.now, carrier.add("ready", 10, 0.0001)
        carrier.advance(0.002)
        assert carrier.turns[woken[-1]][0] - woken_at < 0.001


@pytest.mark.parametrize("length", [0.0001, 0.003])
@on_hub
def test_new_threads_get_half_beside_woken_ones(carrier, length):
    carrier.add("ready", 5, 0.0001, restless=True)
    new = carrier.add("unstarted", 2000, length)
    carrier.advance(0.3)
    assert carrier.share(new) == pytest.approx(1 / 2, abs=0.02)
    assert carrier.finished == new[: len(carrier.finished)]


@pytest.mark.parametrize(("count", "share"), [(1, 1 / 2), (FEW, 1 / 2), (50, 4 / 5)])
@on_hub
def test_computing_threads_get_their_share_beside_short_turns(carrier, count, share):
    carrier.add("ready", 5, 0.0002, restless=True)
    carrier.add("unstarted", 2000, 0.0002)
    computing = carrier.add("preempted", count, ENDLESS)
    carrier.advance(1)
    assert carrier.share(computing) == pytest.approx(share, abs=0.03)


@on_hub
def test_a_few_computing_threads_share_equally(carrier):
    computing = carrier.add("preempted", FEW, ENDLESS)
    carrier.advance(10 * FEW * SLICE)
    assert {len(carrier.turns[task]) for task in computing} == {10}


@on_hub
def test_a_crowd_finishes_oldest_first(carrier):
    crowd = carrier.add("preempted", 100, 10 * SLICE)
    carrier.advance(500 * SLICE)  # With equal shares each would be half done.
    assert len(carrier.finished) >= 45
    assert carrier.finished == crowd[: len(carrier.finished)]


@on_hub
def test_endless_threads_do_not_keep_the_front_of_a_crowd(carrier):
    carrier.add("preempted", 2, ENDLESS)
    crowd = carrier.add("preempted", 100, 10 * SLICE)
    carrier.advance((2 * STINT + 100) * SLICE)
    assert carrier.finished[:5] == crowd[:5]


@on_hub
def test_a_crowd_of_endless_threads_is_fair_in_the_long_run(carrier):
    crowd = carrier.add("preempted", 12, ENDLESS)
    carrier.advance(12 * STINT * ROTATION / (ROTATION - 1) * SLICE)
    used = [carrier.used[task] for task in crowd]
    assert max(used) < 1.1 * min(used)


@on_hub
def test_every_thread_gets_a_turn_within_its_bound(carrier):
    began, crowd = carrier.now, carrier.add("preempted", 20, ENDLESS)
    [woken] = carrier.add("ready", 1, 0.0002, restless=True)
    new = carrier.add("unstarted", 10_000, 0.001)
    carrier.advance(5)
    assert carrier.longest_wait(woken, began) <= 2 * SLICE + ROUND
    starts = [carrier.turns[task][0] for task in new if task in carrier.turns]
    assert max(b - a for a, b in pairwise([began, *starts, carrier.now])) <= 4 * SLICE
    for task in crowd:
        assert carrier.longest_wait(task, began) <= len(crowd) * ROTATION * 2 * SLICE


@on_hub
def test_a_thread_that_others_wait_for_jumps_the_crowd(carrier):
    holder = carrier.add("preempted", 100, ENDLESS)[-1]
    carrier.queues.preempted.boost(holder)
    carrier.advance(5 * SLICE)
    assert len(carrier.turns[holder]) == 1


@on_hub
def test_nothing_is_kept_of_threads_that_have_finished(carrier):
    crowd = carrier.add("preempted", 30, 3 * SLICE)
    for task in crowd:
        carrier.queues.preempted.boost(task)
    carrier.advance()
    assert not carrier.queues.preempted._by_age and not carrier.queues.preempted.awaited


@pytest.mark.parametrize("queue", ["ready", "unstarted", "preempted"])
@on_hub
def test_the_delay_of_a_backlog_is_measured_while_it_lasts_and_then_forgotten(carrier, queue):
    carrier.add(queue, 5, SLICE)
    carrier.advance(2 * SLICE)
    assert carrier.delays.recent(carrier.now) == [2 * SLICE]
    carrier.advance()
    assert carrier.delays.recent(carrier.now) == [4 * SLICE]
    assert carrier.delays.recent(carrier.now + WINDOW) == []


@on_hub
def test_a_wait_of_the_hub_itself_is_no_delay(carrier):
    carrier.queues.ready.append(Task.of_platform(0))
    carrier.delays.pick(carrier.queues, carrier.now, carrier.now)
    carrier.delays.settle(carrier.queues, carrier.now)
    carrier.queues.ready.clear()
    assert carrier.delays.recent(carrier.now) == []
