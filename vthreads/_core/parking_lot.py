"""Where threads wait for one thing, in the order of their arrival; joining a task; and permits."""

import contextlib
import operator
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import compress, count, repeat

from vthreads._core.current import current_host
from vthreads._core.task import DONE, Task, Wait, WaitKind
from vthreads._core.waiter import Waiter
from vthreads._cpython import interpreter
from vthreads._cpython.sections import atomic
from vthreads._os import unpatched

_SHORT = 32  # A queue of up to this many waiters is searched.
# Multiples of the golden ratio have evenly spread fractions, so they serve as repeatable dice.
_dice = count(0.0, (5**0.5 - 1) / 2)


class WaiterShare:
    """An entry in one of several queues that a single waiter is in. It is spent when that is."""

    __slots__ = ("ticket", "waiter")

    def __init__(self, waiter: Waiter) -> None:
        self.waiter, self.ticket = waiter, waiter.ticket


def discard_waiter(waiters: deque[Waiter] | list[Wait], waiter: Waiter) -> None:
    """Forget a wait that has ended, in constant time on average. Call it inside a section.

    A long queue keeps the spent waiter, which wakers skip. It is swept about once in as many calls
    as half its length.
    """
    length = len(waiters)
    if length <= _SHORT:
        try:  # noqa: SIM105 (`suppress` would double the cost of a timeout.)
            waiters.remove(waiter)
        except (ValueError, IndexError, RuntimeError):
            pass  # Without the GIL a search can be disturbed.
    elif next(_dice) % 1 * length < 2:
        _sweep(waiters)


def _sweep(waiters: deque[Waiter] | list[Wait]) -> None:
    """The three steps are one call into C, so no waker sees the queue while it is empty."""
    before: list[Waiter] = []
    # A condition's queue may also hold the plain locks of waits that began before patching.
    live = compress(before, map(getattr, before, repeat("ticket"), repeat(True)))
    steps = partial(before.extend, waiters), waiters.clear, partial(waiters.extend, live)  # type: ignore[arg-type]
    with interpreter.world_stopped():
        list(map(operator.methodcaller("__call__"), steps))


class ParkingLot(deque[Waiter]):
    """Any thread may use it without a lock. A waker changes the state first, and then wakes."""

    __slots__ = ()

    @atomic
    def wait(self, on: object, is_over: Callable[[], object], deadline: float | None) -> bool:
        """Park until a wake-up, unless `is_over()` already. Return False at `deadline`."""
        waiter = Waiter(current_host(), on)
        self.append(waiter)
        woken = False
        try:
            if is_over():
                if not waiter.claim():
                    self.wake_one()  # That wake-up may have been meant for one who needs it.
                return True
            woken = waiter.wait(deadline) is not None
            return woken
        finally:
            if not woken:
                self.discard(waiter)

    @atomic
    def wake_one(self) -> None:
        try:
            while not self.popleft().wake():
                pass
        except IndexError:
            pass

    @atomic
    def wake_least_busy(self) -> None:
        """As `wake_one`, for a pool's idle workers: pass over those whose carrier has work.

        A started thread cannot move to an idle core, so the job must go to a worker that is there.
        A large pool that gets two jobs at a time would otherwise have half its speed.
        """
        here = current_host()
        with contextlib.suppress(IndexError):
            for _ in range(min(len(self), _SHORT)):
                if self[0].host.is_free_for(here):
                    break
                self.rotate(-1)
        self.wake_one()

    @atomic
    def wake_all(self) -> None:
        try:
            for _ in range(len(self)):
                self.popleft().wake()
        except IndexError:
            pass

    discard = discard_waiter


@atomic
def join(task: Task, deadline: float | None = None, on: object = None) -> None:
    """Wait until `task` is done, or until `deadline`. A dump shows `on`, or else the task."""
    if task.state >= DONE or unpatched.is_finalizing():
        return
    host = current_host()
    if task is host.task:
        raise RuntimeError("cannot join current thread")
    waiter = Waiter(host, task if on is None else on)
    task.joiners.append(waiter)
    woken = None
    try:
        if task.state < DONE:
            woken = waiter.wait(deadline)
    finally:
        if not woken:
            waiter.claim()
            discard_waiter(task.joiners, waiter)


@atomic
def take_permit(deadline: float | None) -> None:
    """Use up this thread's permit, waiting for `unpark` to give one, or until `deadline`."""
    host = current_host()
    task = host.task
    if not task.permit:
        waiter = Waiter(host, WaitKind.PARK)
        outer, task.waiter = task.waiter, waiter  # This publishes it, so look once more.
        try:
            if not task.permit:
                waiter.wait(deadline)
        finally:
            task.waiter = outer
    task.permit = False


@atomic
def unpark(task: Task) -> None:
    waiter = task.waiter
    if waiter is not None and waiter.on is WaitKind.PARK and waiter.wake():
        return
    task.permit = True
    waiter = task.waiter
    if waiter is not None and waiter.on is WaitKind.PARK and task.permit:
        waiter.wake()
