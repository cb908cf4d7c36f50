"""The guarantees of the scheduling policy, on a fake clock."""

from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from vthreads._core.scheduler.delays import WINDOW, Delays
from vthreads._core.scheduler.run_queues import (
    FEW,
    PREEMPTED,
    READY,
    ROTATION,
    ROUND,
    STINT,
    RunQueues,
)
from vthreads._core.task import DONE, QUEUED, STARTED, Task

SLICE = 2**-7
ENDLESS = 1e9


class FakeCarrier:
    """It runs tasks that are only amounts of time. A restless task is woken as soon as it waits."""

    def __init__(self):
        self.queues, self.delays, self.now = RunQueues(), Delays(), 100.0
        self.left, self.restless = {}, {}
        self.turns, self.used, self.finished = defaultdict(list), Counter(), []

    def add(self, queue, count, seconds, restless=False):
        tasks = [Task(None, None, (), None, True, 0) for _ in range(count)]
        for task in tasks:
            task.state, task.since = QUEUED if queue == "unstarted" else STARTED, self.now
            self.left[task] = seconds
            if restless:
                self.restless[task] = seconds
            getattr(self.queues, queue).append(task)
        return tasks

    def run(self, seconds=ENDLESS):
        queues, end, began = self.queues, self.now + seconds, self.now
        while len(queues) and self.now < end:
            if self.now >= self.delays.due:
                self.delays.pick(queues, began, self.now)
            began, turn = self.now, queues.next_turn(self.now, SLICE)
            if turn is PREEMPTED:
                task = queues.preempted.take()
                self.mount(task)
                queues.after_slice(task, began, self.now, SLICE)
            else:
                self.mount((queues.ready if turn is READY else queues.unstarted).popleft())
            self.delays.settle(queues, began)

    def mount(self, task):
        took = min(self.left[task], SLICE)
        self.turns[task].append(self.now)
        self.now += took
        self.used[task] += took
        self.left[task] -= took
        task.state, task.since = STARTED, self.now
        if self.left[task]:
            self.queues.preempted.append(task)
        elif task in self.restless:
            self.left[task] = self.restless[task]
            self.queues.ready.append(task)
        else:
            task.state = DONE
            self.finished.append(task)

    def share(self, tasks):
        return sum(self.used[task] for task in tasks) / self.used.total()

    def longest_wait(self, task, since):
        return max(b - a for a, b in pairwise([since, *self.turns[task], self.now]))


@pytest.fixture
def carrier():
    return FakeCarrier()


def test_a_woken_thread_goes_before_a_backlog_of_new_ones(carrier):
    carrier.add("unstarted", 200, 0.003)
    for _ in range(20):
        carrier.run(0.01)
        woken_at, woken = carrier.now, carrier.add("ready", 10, 0.0001)
        carrier.run(0.002)
        assert carrier.turns[woken[-1]][0] - woken_at < 0.001


@pytest.mark.parametrize("length", [0.0001, 0.003])
def test_new_threads_get_a_quarter_beside_woken_ones(carrier, length):
    carrier.add("ready", 5, 0.0001, restless=True)
    new = carrier.add("unstarted", 1000, length)
    carrier.run(0.3)
    assert carrier.share(new) == pytest.approx(1 / 4, abs=0.02)
    assert carrier.finished == new[: len(carrier.finished)]


@pytest.mark.parametrize(("count", "share"), [(1, 1 / 2), (FEW, 1 / 2), (50, 4 / 5)])
def test_computing_threads_get_their_share_beside_short_turns(carrier, count, share):
    carrier.add("ready", 5, 0.0002, restless=True)
    carrier.add("unstarted", 2000, 0.0002)
    computing = carrier.add("preempted", count, ENDLESS)
    carrier.run(1)
    assert carrier.share(computing) == pytest.approx(share, abs=0.03)


def test_a_few_computing_threads_share_equally(carrier):
    computing = carrier.add("preempted", FEW, ENDLESS)
    carrier.run(10 * FEW * SLICE)
    assert {len(carrier.turns[task]) for task in computing} == {10}


def test_a_crowd_finishes_oldest_first(carrier):
    crowd = carrier.add("preempted", 100, 10 * SLICE)
    carrier.run(500 * SLICE)  # With equal shares each would be half done.
    assert len(carrier.finished) >= 45
    assert carrier.finished == crowd[: len(carrier.finished)]


def test_endless_threads_do_not_keep_the_front_of_a_crowd(carrier):
    carrier.add("preempted", 2, ENDLESS)
    crowd = carrier.add("preempted", 100, 10 * SLICE)
    carrier.run((2 * STINT + 100) * SLICE)
    assert carrier.finished[:5] == crowd[:5]


def test_a_crowd_of_endless_threads_is_fair_in_the_long_run(carrier):
    crowd = carrier.add("preempted", 12, ENDLESS)
    carrier.run(12 * STINT * ROTATION / (ROTATION - 1) * SLICE)
    used = [carrier.used[task] for task in crowd]
    assert max(used) < 1.1 * min(used)


def test_every_thread_gets_a_turn_within_its_bound(carrier):
    began, crowd = carrier.now, carrier.add("preempted", 20, ENDLESS)
    [woken] = carrier.add("ready", 1, 0.0002, restless=True)
    new = carrier.add("unstarted", 10_000, 0.001)
    carrier.run(5)
    assert carrier.longest_wait(woken, began) <= 2 * SLICE + ROUND
    starts = [carrier.turns[task][0] for task in new if task in carrier.turns]
    assert max(b - a for a, b in pairwise([began, *starts, carrier.now])) <= 4 * SLICE
    for task in crowd:
        assert carrier.longest_wait(task, began) <= len(crowd) * ROTATION * 2 * SLICE


def test_a_thread_that_others_wait_for_jumps_the_crowd(carrier):
    holder = carrier.add("preempted", 100, ENDLESS)[-1]
    carrier.queues.preempted.boost(holder)
    carrier.run(5 * SLICE)
    assert len(carrier.turns[holder]) == 1


def test_nothing_is_kept_of_threads_that_have_finished(carrier):
    crowd = carrier.add("preempted", 30, 3 * SLICE)
    for task in crowd:
        carrier.queues.preempted.boost(task)
    carrier.run()
    assert not carrier.queues.preempted._by_age and not carrier.queues.preempted._awaited


@pytest.mark.parametrize("queue", ["ready", "unstarted", "preempted"])
def test_the_delay_of_a_backlog_is_measured_while_it_lasts_and_then_forgotten(carrier, queue):
    carrier.add(queue, 5, SLICE)
    carrier.run(2 * SLICE)
    assert carrier.delays.recent(carrier.now) == [2 * SLICE]
    carrier.run()
    assert carrier.delays.recent(carrier.now) == [4 * SLICE]
    assert carrier.delays.recent(carrier.now + WINDOW) == []


def test_a_wait_of_the_hub_itself_is_no_delay(carrier):
    carrier.queues.ready.append(Task.of_platform(0))
    carrier.delays.pick(carrier.queues, carrier.now, carrier.now)
    carrier.delays.settle(carrier.queues, carrier.now)
    assert carrier.delays.recent(carrier.now) == []
