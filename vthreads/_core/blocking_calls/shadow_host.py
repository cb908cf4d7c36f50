"""The host of a callback, and what the thread that made the C call does meanwhile.

A shadow is an OS thread to Python too. Its callbacks therefore wait as a platform thread does,
though as the caller's own task, and first hand the call off. From then on the caller is parked, and
a callback runs beside the carrier's other threads.

That will not do inside `no_preemption()`, or with no time slice. There the caller stays mounted and
*holds* its carrier for as long as the callback runs, and lets go whenever that waits.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

from vthreads._core.platform_host import PlatformHost
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.task import Host, Task, Wait
from vthreads._core.waiter import Waiter
from vthreads._cpython.sections import atomic
from vthreads._os import unpatched
from vthreads._os.unpatched import monotonic

T = TypeVar("T")

_RECHECK = 0.002  # A callback tells nobody that it has returned, or left `no_preemption()`.


class ShadowHost(PlatformHost):
    """A shadow, for the length of one call. It is made when something first needs it."""

    __slots__ = (
        "_caller",
        "_compiled",
        "_ident",
        "_is_held",
        "_turn",
        "_waits",
        "finished",
        "in_section",
        "recalled",
        "since",
    )

    def __init__(self, task: Task, compiled: ModuleType, ident: int) -> None:
        super().__init__(task)
        self.cooperative = 1
        self._compiled, self._ident = compiled, ident
        # The shadow writes these, and then wakes the caller.
        self.finished = self.recalled = False
        self._waits = 0  # It counts the callback's waits that are in progress.
        # The caller writes these, and then reads the others.
        self._caller: Waiter | None = None
        self._is_held = self.in_section = False
        self._turn: unpatched.Signal | None = None  # This tells the callback that it is held.
        self.since: float | None = None  # This is when the call was handed off.

    def kernel_id(self) -> int:
        """The id of the shadow's kernel thread, or 0 if that has ended."""
        return int((self._compiled.whereabouts(self._ident) or (0,))[0])

    def _must_hold(self) -> bool:
        if self._waits or self.finished:
            return False
        if self.in_section or self.task.no_preemption:
            return True
        carrier = self.task.carrier
        is_sliced = not isinstance(carrier, Carrier) or carrier.pool.settings.time_slice
        return not is_sliced and bool(self._compiled.demand_turns(self._ident))

    # The caller calls this.

    def block_caller(self, carrier: Host, timeout: float | None) -> None:
        """Return at `timeout`, or when there is something to look at."""
        self._is_held = False
        holds = self._is_held = self._must_hold()
        host = PlatformHost(self.task) if holds else carrier
        if holds and self._turn is not None:
            self._turn.send()
        # This is not `waiter.wait`, because a callback may be waiting too, as this very task.
        self._caller = waiter = Waiter(host, self)
        waiter.deadline = monotonic() + (timeout or _RECHECK) if holds or timeout else None
        if timeout or not (self.finished or self.recalled or holds != self._must_hold()):
            host.block(waiter, waiter.deadline)
        waiter.claim()
        waiter.on = None  # The two would otherwise be left to the collector.

    # The shadow calls the rest.

    def wake_caller(self) -> None:
        if self._caller is not None:
            self._caller.wake()

    @atomic
    def keep_carrier(self) -> None:
        while self._compiled.is_handed_off() and self._must_hold() and not self._is_held:
            self._turn = self._turn or unpatched.Signal()
            self.wake_caller()
            self._turn.wait(_RECHECK)

    @atomic
    def _begin_wait(self) -> None:
        self._waits += 1
        if self._is_held:
            self.wake_caller()

    @atomic
    def _end_wait(self) -> None:
        self._waits -= 1
        self.keep_carrier()

    def block(self, waiter: Wait | None, deadline: float | None) -> None:
        self._begin_wait()
        try:
            self._compiled.hand_off()
            super().block(waiter, deadline)
        finally:
            self._end_wait()

    def yield_now(self) -> None:
        self._begin_wait()
        try:
            self._compiled.hand_off()
            super().yield_now()
        finally:
            self._end_wait()

    def call_in_place(
        self, fn: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> T:
        self._begin_wait()
        try:
            return fn(*args, **kwargs)
        finally:
            self._end_wait()
