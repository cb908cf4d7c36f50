"""Waiters that give up leave a long queue cheaply, and those that stay keep their order."""

from collections import deque

import pytest

from vthreads._core import ParkingLot, Waiter, current_host


class Counted(Waiter):
    """It counts each time that a queue's search or sweep looks at it."""

    looks = 0

    def __eq__(self, other):
        Counted.looks += 1
        return self is other

    def __getattribute__(self, name):
        Counted.looks += name == "ticket"
        return super().__getattribute__(name)


@pytest.mark.parametrize("kind", [ParkingLot, deque, list])
def test_giving_up_costs_a_few_steps_however_many_wait(kind):
    waiters = [Counted(current_host(), "it") for _ in range(3000)]
    queue, stayers = kind(waiters), waiters[::100]
    leavers = [waiter for index, waiter in enumerate(waiters) if index % 100]
    Counted.looks = 0
    for waiter in reversed(leavers):
        waiter.claim()
        ParkingLot.discard(queue, waiter)
    assert Counted.looks < 10 * len(leavers)
    assert [waiter for waiter in queue if waiter.ticket] == stayers


def test_spent_waiters_do_not_pile_up_behind_those_that_stay():
    lot = ParkingLot(Waiter(current_host(), "it") for _ in range(100))
    longest = 0
    for _ in range(5000):
        assert not lot.wait("it", bool, 0.0)
        longest = max(longest, len(lot))
    assert longest < 1000
