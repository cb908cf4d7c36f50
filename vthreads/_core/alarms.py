"""Blocks that change how the current thread's waits can end: alarms and shields."""

from typing import Self

from vthreads._core.host import current_host, current_task
from vthreads._core.task import SHIELD, Task
from vthreads._errors import Interrupted
from vthreads._os.sections import atomic_step


class Alarm:
    """A block whose waits are interrupted, once, from `deadline` on or after `trigger`.

    It needs no timer, since every wait looks at its task's alarms. Leaving the block withdraws it.
    """

    __slots__ = ("_task", "deadline", "delivered")

    @atomic_step
    def __init__(self, deadline: float | None) -> None:
        self.deadline = deadline
        self.delivered = False
        self._task: Task | None = None

    @atomic_step
    def __enter__(self) -> Self:
        host = current_host()
        self._task = host.task
        host.task.alarms += (self,)
        host.parks += 1
        return self

    @atomic_step
    def __exit__(self, *exc_info: object) -> None:
        host = current_host()
        host.task.alarms = tuple(alarm for alarm in host.task.alarms if alarm is not self)
        host.parks = max(host.parks - 1, int(host.switches))
        self._task = None

    @atomic_step
    def trigger(self) -> None:
        """From any thread: make the alarm due now."""
        self.deadline = 0.0
        task = self._task
        if task is not None:
            task.nudge()

    @atomic_step
    def deliver(self) -> Interrupted:
        self.delivered = True
        error = Interrupted()
        error._alarm = self
        return error

    @atomic_step
    def caused(self, error: BaseException | None) -> bool:
        return isinstance(error, Interrupted) and error._alarm is self


@atomic_step
def postpone(error: Interrupted) -> None:
    """Take back an interrupt that was just raised, so that the next wait raises it instead."""
    if isinstance(error._alarm, Alarm):
        error._alarm.delivered = False
    else:
        current_task().interrupted = True


class Shield:
    """A block that interrupts, and alarms from outside it, wait for. Alarms set inside it work."""

    __slots__ = ("_alarms", "_task")

    @atomic_step
    def __enter__(self) -> None:
        self._task = task = current_task()
        self._alarms, task.alarms = task.alarms, ()
        task.masks += SHIELD

    @atomic_step
    def __exit__(self, *exc_info: object) -> None:
        self._task.masks -= SHIELD
        self._task.alarms = self._alarms
