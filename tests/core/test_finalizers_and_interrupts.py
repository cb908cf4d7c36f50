"""A `__del__` method swallows any exception, so an interrupt waits until it has returned."""

import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE


class Dropped:
    def __init__(self, finalize):
        self._finalize = finalize

    def __del__(self):
        self._finalize()


def nap_in_finalizer(finished):
    Dropped(lambda: (time.sleep(0.005), finished.append(True)))
    time.sleep(PATIENCE)


def interrupted(finished):
    with pytest.raises(vthreads.Interrupted):
        vthreads.interrupt(threading.current_thread())
        nap_in_finalizer(finished)


def timed_out(finished):
    with pytest.raises(TimeoutError), vthreads.timeout(0):
        nap_in_finalizer(finished)


def cancelled(finished):
    with vthreads.TaskScope() as scope:
        scope.cancel()
        child = scope.fork(nap_in_finalizer, finished)
    with pytest.raises(vthreads.Interrupted):
        child.result()


@pytest.mark.parametrize("stop", [interrupted, timed_out, cancelled])
def test_the_finalizer_finishes_and_the_next_wait_raises(stop):
    vthreads.run(stop, finished := [])
    assert finished == [True]


def test_a_finalizer_can_set_a_deadline_of_its_own():
    def give_up():
        with vthreads.move_on_after(0.001) as deadline:
            time.sleep(PATIENCE)
        expired.append(deadline._alarm.delivered)

    expired = []
    vthreads.run(lambda: Dropped(give_up) and None)
    assert expired == [True]
