"""One context manager that several threads use, or that one thread uses twice."""

import threading

import pytest

import vthreads
from tests.support import PATIENCE, results
from vthreads._core import current_task

BLOCKS = [vthreads.no_preemption, vthreads.uninterruptible]


def depth():
    return current_task().no_preemption + len(current_task().scopes)


@pytest.mark.parametrize("make", BLOCKS)
def test_threads_may_share_a_block(make, start):
    block, inside = make(), threading.Barrier(3)

    def body():
        with block:
            with block:
                inside.wait(PATIENCE)
            during = depth()
            inside.wait(PATIENCE)
        return during, depth()

    assert results([start(body) for _ in range(3)]) == [(1, 0)] * 3


@pytest.mark.parametrize("make", BLOCKS)
def test_a_generators_block_may_end_on_another_thread(make, start):
    def steps():
        with make():
            yield

    def body():
        next(generator := steps())
        start(generator.close).result(PATIENCE)
        return depth()

    assert start(body).result(PATIENCE) == 0


def test_a_shield_that_is_entered_twice_leaves_the_deadline_between_working():
    shield = vthreads.uninterruptible()
    with shield, pytest.raises(TimeoutError), vthreads.timeout(0):
        with shield:
            vthreads.yield_now()
        vthreads.yield_now()
    assert depth() == 0


def test_of_threads_that_share_a_deadline_only_one_gets_in(start):
    deadline, tried = vthreads.timeout(PATIENCE), threading.Barrier(4)

    def body():
        try:
            with deadline:
                return tried.wait(PATIENCE) >= 0
        except RuntimeError:
            tried.wait(PATIENCE)
            return False

    assert sum(results([start(body) for _ in range(4)])) == 1
