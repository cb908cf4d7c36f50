"""Which sleepers pass a long queue of woken threads, on a fake clock."""

from collections import Counter, deque
from itertools import pairwise

import pytest

from vthreads._core import SLEEP, Host, Task, Waiter
from vthreads._core.scheduler.timers import FEW_SLEEPERS, LONG_QUEUE, Timers

TURN = 2**-11


def new_task():
    return Task(None, None, (), None, True, 0)


class FakeCarrier:
    """Its busy tasks are woken again as soon as they have had a turn."""

    def __init__(self, busy):
        self.now, self.timers = 100.0, Timers()
        self.ready = deque(new_task() for _ in range(busy))
        self.waiters, self.habits, self.woke, self.used = {}, {}, [], Counter()

    def wait(self, seconds, on=SLEEP, task=None):
        task = task or new_task()
        self.waiters[task] = Waiter(Host(task, self.ready, True), on)
        self.timers.add(self.now + seconds, self.waiters[task])
        return task

    def heartbeat(self, period, work=0.0):
        task = self.wait(period)
        self.habits[task] = period, work
        return task

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.timers.fire(self.now, self.ready)
            task, took = self.ready.popleft() if self.ready else None, TURN
            if task in self.waiters:
                assert self.waiters.pop(task).claim()
                self.woke.append((task, self.now))
                took += self.habits.get(task, (0, 0))[1]
            elif task:
                self.ready.append(task)
            self.now += took
            self.used[task] += took
            if task in self.habits:
                self.wait(self.habits[task][0], task=task)

    def times(self, task):
        return [when for each, when in self.woke if each is task]


@pytest.mark.parametrize("count", [1, FEW_SLEEPERS])
def test_a_few_heartbeats_pass_a_long_queue(count):
    carrier = FakeCarrier(busy=1000)
    hearts = [carrier.heartbeat(0.005) for _ in range(count)]
    carrier.run(1)
    for heart in hearts:
        assert max(b - a for a, b in pairwise([100, *carrier.times(heart), 101])) < 0.025


def test_a_heartbeat_still_passes_after_a_stall():
    carrier = FakeCarrier(busy=1000)
    heart = carrier.heartbeat(0.005)
    while not carrier.woke:
        carrier.run(TURN)
    carrier.now += 1
    carrier.run(0.02)
    assert len(carrier.times(heart)) > 1


def test_sleepers_that_compute_get_at_most_half_of_the_time():
    carrier = FakeCarrier(busy=1000)
    sleeper = carrier.heartbeat(0.0001, work=0.008)
    carrier.run(1)
    assert carrier.used[sleeper] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("apart", [0.00001, 0.0004, 0.003])
@pytest.mark.parametrize("busy", [0, LONG_QUEUE - 1, 1000])
def test_sleepers_wake_in_the_order_of_their_deadlines(busy, apart):
    carrier = FakeCarrier(busy)
    sleepers = [carrier.wait(apart * index) for index in range(200)]
    carrier.run(2)
    assert [task for task, _ in carrier.woke] == sleepers


def test_a_timeout_waits_behind_the_threads_that_may_still_end_its_wait():
    carrier = FakeCarrier(busy=1000)
    task = carrier.wait(0, on="a lock")
    carrier.run(1)
    assert carrier.times(task) == [100 + 1000 * TURN]
