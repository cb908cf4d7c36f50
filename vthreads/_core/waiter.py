"""A waiter: one thread's single wait, ended by exactly one of wake, timeout or interrupt.

Each wait makes a new waiter, so a late wake-up can never end the next wait. The waiter holds one
ticket, and taking it is one atomic `list.pop`. Wakers compete for it with the owner, who takes it
to time out or to be interrupted. Waking takes no lock, so a signal handler or finalizer may do it.

To wait: make a waiter, publish it, check the condition once more, `wait`, and unpublish it.
"""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from vthreads._core.host import Host
from vthreads._core.task import SHIELDS, Task
from vthreads._errors import Interrupted
from vthreads._os.sections import atomic_step


class Waiter:
    __slots__ = ("deadline", "host", "on", "since", "ticket", "value")

    deadline: float | None
    since: float  # set if this is one of a series that a dump should show as a single wait
    files: Any = None  # see `FileWaiter`

    @atomic_step
    def __init__(self, host: Host, on: object) -> None:
        self.host = host
        self.ticket = [host.task]
        self.on = on  # what a dump shows: a lock, a thread, or a few words
        self.value: Any = None

    @atomic_step
    def wake(self, value: Any = True) -> bool:
        """End the wait with `value`, which is not None. Return False if it had ended already."""
        try:
            task = self.ticket.pop()
        except IndexError:
            return False
        host = self.host
        if host.dead:  # left behind by fork
            return False
        self.value = value
        host.ready.append(task)  # `host.nudge`, inlined: a call is a tenth of a hand-over
        if host.sleeping:
            host.rouse()
        return True

    @atomic_step
    def release(self) -> None:
        """Wake, as `threading.Condition.notify` does it; on an error that tries the next waiter."""
        if not self.wake():
            raise RuntimeError("this wait has ended")

    @atomic_step
    def cancel(self) -> bool:
        """For the owner: withdraw. Return False if a waker came first."""
        try:
            self.ticket.pop()
        except IndexError:
            return False
        return True

    @atomic_step
    def wait(self, deadline: float | None = None) -> Any:
        """Return the waker's value, or None at `deadline`; or raise `Interrupted`.

        After None or `Interrupted`, no waker has succeeded and none will.
        """
        host = self.host
        task = host.task
        outer = task.waiter  # a signal handler or finalizer may wait in the middle of a wait
        self.deadline = deadline
        task.waiter = self
        try:
            while self.value is None:
                limit = deadline
                if task.interrupted or task.alarms:
                    limit = self._heed(task, deadline)
                if limit is not None and monotonic() >= limit:
                    if limit != deadline and self.ticket:
                        continue  # an alarm has just come due
                    if self.cancel():
                        return None
                    limit = None  # the winner is about to nudge
                host.block(self, limit)
            value = self.value
            self.value = None  # a timer may keep the waiter for a while
            return value
        except BaseException:
            self.ticket.clear()
            raise
        finally:
            task.waiter = outer
            self.on = None
            if outer is not None:
                outer.host.nudge(task)  # this wait may have used up a nudge meant for that one

    @atomic_step
    def _heed(self, task: Task, limit: float | None) -> float | None:
        """Deliver an interrupt or alarm that is due. Return when to look again."""
        if task.interrupted and not task.masks & SHIELDS and self.cancel():
            error, task.interrupted = task.interrupted, False
            raise Interrupted if isinstance(error, bool) else error
        for alarm in task.alarms:
            due = alarm.deadline
            if due is not None and not alarm.delivered:
                if due <= monotonic() and self.cancel():
                    raise alarm.deliver()
                if limit is None or due < limit:
                    limit = due
        return limit

    @atomic_step
    def __lt__(self, other: object) -> bool:
        """Breaks ties in the timer heap."""
        return False


class FileWaiter(Waiter):
    """A wait for descriptors."""

    files: Sequence[tuple[int, int]] | None = None  # with their events, for a platform thread
    kept: Any = None  # duplicates of those that are closed meanwhile
