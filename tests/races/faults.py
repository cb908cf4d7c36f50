"""Faults to plant, which show that the explorer finds what it is meant to find.

Each is a plausible slip that works unless another thread runs at one exact point.
"""

from vthreads import _core
from vthreads._core import Waiter, current_host

FAULTS = {}
_wake = Waiter.wake


def fault(plant):
    FAULTS[plant.__name__] = plant
    return plant


def _join_without_a_second_look(task, deadline=None):
    if not task.done:
        waiter = Waiter(current_host(), task)
        task.joiners.append(waiter)
        waiter.wait(deadline)


def _wake_in_two_steps(waiter, value=True):
    """Look for the ticket and then take it, where the real one does both at once."""
    if not waiter.ticket:
        return False
    _wake(waiter, value)
    return True


@fault
def lost_wake_up():
    _core.join = _join_without_a_second_look


@fault
def double_wake_up():
    Waiter.wake = _wake_in_two_steps
