"""Deadlines and shields in asyncio's coroutines, many of which share one thread.

A block that a coroutine has entered stays open while the coroutine is suspended, and the thread
runs the event loop and other coroutines meanwhile. So its alarm interrupts the thread only while
that coroutine runs. While it is suspended, a timer of the loop cancels it.

asyncio is not imported here: if the program has not imported it, no coroutine is running.
"""

import sys
from typing import TYPE_CHECKING, Self

from vthreads._core import Alarm, Shield, atomic

if TYPE_CHECKING:
    import asyncio

_SHIELD_RECHECK = 0.005  # These are the seconds between looks at a coroutine that is shielded.


def current_coroutine() -> "asyncio.Task[object] | None":
    """The asyncio task that is running on this thread."""
    if not hasattr(tasks := sys.modules.get("asyncio"), "current_task"):
        return None
    loop = tasks._get_running_loop()  # type: ignore[union-attr]
    return loop and tasks.current_task(loop)  # type: ignore[union-attr, no-any-return]


class CoroutineShield(Shield):
    __slots__ = ("owner",)

    def __init__(self, owner: "asyncio.Task[object]") -> None:
        self.owner = owner


class CoroutineAlarm(Alarm):
    __slots__ = ("_cancellations", "_has_cancelled", "_owner", "_timer")

    def __init__(self, deadline: float, force: bool, owner: "asyncio.Task[object]") -> None:
        super().__init__(deadline, force)
        self._owner = owner
        self._cancellations = owner.cancelling()  # These were asked for before the block began.
        self._has_cancelled = False

    def applies(self) -> bool:
        return sys.modules["asyncio"].current_task(self._owner.get_loop()) is self._owner

    def due_at(self) -> float | None:
        return super().due_at() if self.applies() else None

    @atomic
    def __enter__(self) -> Self:
        self._cancel_after(self.remaining() or 0.0)
        return super().__enter__()

    @atomic
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        super().__exit__()
        self._timer.cancel()
        if self._has_cancelled and self._owner.uncancel() > self._cancellations:
            self._has_cancelled = False  # Someone else has cancelled it too, and that must go on.

    def caused(self, error: object) -> bool:
        """Ask this after the block has been left."""
        is_cancellation = isinstance(error, sys.modules["asyncio"].CancelledError)
        return (is_cancellation and self._has_cancelled) or super().caused(error)

    def _cancel_after(self, seconds: float) -> None:
        self._timer = self._owner.get_loop().call_later(seconds, self._cancel)

    @atomic
    def _cancel(self) -> None:
        if self.delivered:
            return
        if early := self.remaining():  # uvloop rounds its timers to a millisecond.
            self._cancel_after(max(early, 0.001))
        elif self._is_shielded():
            self._cancel_after(_SHIELD_RECHECK)
        else:
            self.delivered = True
            self._has_cancelled = self._owner.cancel()

    def _is_shielded(self) -> bool:
        inner = self._scopes[self._scopes.index(self) :]
        return any(type(each) is CoroutineShield and each.owner is self._owner for each in inner)
