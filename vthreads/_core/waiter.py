"""A waiter: one thread's single wait, ended by exactly one of wake, timeout or exception.

Each wait makes a new waiter, so a late wake-up can never end the next wait. The waiter holds one
ticket, and taking it is one atomic `list.pop`. Wakers compete for it with the owner, who takes it
to time out or to raise. Waking takes no lock, so a signal handler or finalizer may do it.

To wait: make a waiter, publish it, check the condition once more, `wait`, and unpublish it. All of
that, and every `wake`, must be inside an atomic section.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from vthreads._core.clean_up import is_in_finalizer
from vthreads._core.task import GONE, CancelScope, Host, Task
from vthreads._cpython import signals
from vthreads._cpython.sections import atomic
from vthreads._os.unpatched import monotonic


class Waiter:
    __slots__ = ("deadline", "host", "on", "since", "ticket", "value")

    deadline: float | None
    since: float  # It is set if this is one of a series that a dump should show as a single wait.

    def __init__(self, host: Host, on: object) -> None:
        self.host = host
        self.ticket = [host.task]
        self.on = on  # This is what a dump shows: a lock, a thread, or a few words.
        self.value: object = None

    def wake(self, value: object = True) -> bool:
        """End the wait with `value`, which is not None. Return False if it had ended already."""
        try:
            task = self.ticket.pop()
        except IndexError:
            return False
        host = self.host
        if host.state is GONE:  # A fork has left its thread behind.
            return False
        self.value = value
        host.ready.append(task)  # Inlining `claim` and `resume` saves a tenth of a hand-over.
        if host.sleeping:
            host.wake()
        return True

    @atomic
    def release(self) -> None:
        """Wake, as `threading.Condition.notify` does it. On an error that tries the next waiter."""
        if not self.wake():
            raise RuntimeError("this wait has ended")

    @property
    def is_pending(self) -> bool:
        """Whether nothing has ended the wait yet."""
        return bool(self.ticket)

    def waiting_task(self) -> Task | None:
        """None if the wait has ended."""
        return next(iter(self.ticket), None)

    def claim(self) -> Task | None:
        """Take the ticket, and return the waiting task; or None if the wait has ended already.

        The owner claims in order to withdraw. Any other thread that claims must then `resume`.
        """
        try:
            return self.ticket.pop()
        except IndexError:
            return None

    def resume(self, task: Task, value: object) -> None:
        """The second half of `wake`, for a waker that has claimed `task`."""
        self.value = value
        self.host.notify(task)

    def wait(self, deadline: float | None = None) -> object:
        """Return the waker's value, or None at `deadline`; or raise, as for an interrupt.

        After None or an exception, no waker has succeeded and none will.
        """
        host = self.host
        task = host.task
        outer = task.waiter  # A signal handler or finalizer may wait in the middle of a wait.
        self.deadline = deadline
        task.waiter = self
        late: tuple[BaseException, ...] = ()
        try:
            while self.value is None:
                limit = deadline
                if task.interruption is not None or task.scopes:
                    limit = raise_if_due(task, self._give_up_for, deadline)
                if limit is not None and monotonic() >= limit:
                    if limit != deadline and self.ticket:
                        continue  # An alarm has just come due.
                    if self.claim():
                        return None
                    limit = None  # The winner is about to notify.
                try:
                    host.block(self, limit)
                except BaseException as error:
                    if self.claim():
                        raise
                    late += (error,)  # What the winner is handing over must not be lost.
            for postponed in late:
                raise_later(task, postponed)
            value = self.value
            self.value = None  # A timer may keep the waiter for a while.
            return value
        finally:
            task.waiter = outer
            self.on = None
            if outer is not None:
                outer.host.notify(task)  # This wait may have used up that one's notification.

    def wait_regardless(self) -> None:
        """On a carrier: wait for the wake-up alone, and leave any interrupt for a later wait."""
        host = self.host
        task, self.deadline = host.task, None
        outer, task.waiter = task.waiter, self
        try:
            while self.value is None:
                host.block(self, None)
        finally:
            task.waiter, self.on = outer, None

    def _give_up_for(self, alarm: CancelScope | None) -> bool:
        return self.claim() is not None

    def __lt__(self, other: object) -> bool:
        """This breaks ties in the timer heap."""
        return False


class Replacement(Protocol):
    """What a call goes on with after another thread has closed its descriptor."""

    closed: int
    fd: int

    def release(self) -> None: ...


class FileWaiter(Waiter):
    """A wait for descriptors."""

    files: Sequence[tuple[int, int]] = ()  # A platform thread polls these, with their events.
    replacements: list[Replacement] | None = None

    def end_own_wait(self) -> None:
        """As `wake`, for a platform thread that has seen the event itself and needs no notice."""
        if self.claim():
            self.value = True


def raise_if_due(
    task: Task, claim: Callable[[CancelScope | None], bool], limit: float | None = None
) -> float | None:
    """Raise the task's interrupt or alarm, if one is due and unshielded, and `claim` agrees.

    `claim` is given the alarm, or None for an interrupt. Return when to look again, which is
    `limit` at the latest. Call it inside an atomic section. A `__del__` method counts as a shield.
    """
    shielded, alarms = task.active_scopes()
    error = task.interruption
    if error is not None and not shielded and not is_in_finalizer(None) and claim(None):
        task.interruption = None
        raise error
    for alarm in alarms:
        due = alarm.due_at()
        if due is None:
            continue
        if due <= monotonic():
            if alarm.place is not None and is_in_finalizer(alarm.place):
                continue
            if claim(alarm):
                raise alarm.deliver()
        if limit is None or due < limit:
            limit = due
    return limit


def raise_later(task: Task, error: BaseException) -> None:
    """Keep an exception of the current task that has come when its section cannot be left.

    The main thread raises it as the section ends, and any other at its next wait or preemption.
    """
    if signals.is_main_thread():
        signals.raise_after_section(error)
    else:
        task.interruption = error
