"""Where threads wait for one thing, in the order of their arrival; and joining a task."""

from collections import deque
from collections.abc import Callable

from vthreads._core.current import current_host
from vthreads._core.task import DONE, Task
from vthreads._core.waiter import Waiter
from vthreads._cpython.sections import atomic
from vthreads._os import unpatched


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
                if not waiter.cancel():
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
    def wake_all(self) -> None:
        try:
            for _ in range(len(self)):
                self.popleft().wake()
        except IndexError:
            pass

    def discard(self, waiter: Waiter) -> None:
        try:  # noqa: SIM105 (`suppress` would double the cost of a timeout.)
            self.remove(waiter)
        except (ValueError, IndexError, RuntimeError):
            pass  # Without the GIL a search can be disturbed. A spent waiter is skipped later.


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
            waiter.cancel()
            try:  # noqa: SIM105
                task.joiners.remove(waiter)
            except ValueError:
                pass
