"""A task: the runtime's record of one thread, virtual or platform.

    unstarted ──mount──► running ◄──► parked, preempted or compensated
                            └──► done

Fields belong to the task's own thread unless their comment says otherwise.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from vthreads._os.sections import atomic_step

if TYPE_CHECKING:
    from vthreads._core.alarms import Alarm
    from vthreads._core.waiter import Waiter


class Task:
    __slots__ = (
        "alarms",
        "args",
        "carrier",
        "daemon",
        "done",
        "fn",
        "greenlet",
        "ident",
        "interrupted",
        "joiners",
        "masks",
        "permit",
        "roster",
        "since",
        "thread",
        "waiter",
    )

    # Set on a virtual task only: by the pool when it is submitted, or when it first mounts.
    roster: dict[int, "Task"]
    greenlet: Any
    since: float  # on any task: when it last unmounted or blocked

    @atomic_step
    def __init__(
        self,
        thread: Any,
        fn: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        daemon: bool,
        ident: int,
    ) -> None:
        # `thread` receives `fn`'s result as `_value` and its exception through `_fail`.
        self.thread = thread
        self.fn: Any = partial(fn, **kwargs) if kwargs and fn is not None else fn
        self.args: Any = args
        self.daemon = daemon
        self.ident = ident
        self.carrier: Any = None  # where it mounted; None if unstarted or a platform thread
        self.waiter: Waiter | None = None  # read by any thread
        self.done = False  # read by any thread
        self.joiners: list[Waiter] = []  # any thread adds itself, then checks `done`
        self.interrupted: Any = False  # True, or another exception to raise; set by any thread
        self.permit = False  # set by any thread
        self.alarms: tuple[Alarm, ...] = ()  # outermost first
        self.masks = 0  # counts SHIELD and NO_PREEMPTION blocks

    @property
    @atomic_step
    def virtual(self) -> bool:
        return hasattr(self, "roster")

    @atomic_step
    def nudge(self) -> None:
        """From any thread: make the task look again at why it waits."""
        waiter = self.waiter
        if waiter is not None:
            waiter.host.nudge(self)

    @atomic_step
    def interrupt(self, error: object = True) -> None:
        self.interrupted = error
        self.nudge()

    @atomic_step
    def finish(self) -> None:
        self.done = True
        while self.joiners:
            try:
                joiner = self.joiners.pop()
            except IndexError:  # the last one timed out meanwhile
                return
            joiner.wake()


# `Task.masks` holds two counters.
SHIELD = 1
NO_PREEMPTION = 1 << 16
SHIELDS = NO_PREEMPTION - 1
