"""Deadlines, shields and waiting for a thread, in asyncio's coroutines.

A block that a coroutine has entered stays open while the coroutine is suspended, and its thread
runs the event loop and other coroutines meanwhile. So its alarm interrupts the thread only while
that coroutine runs. While it is suspended, a timer of the loop cancels it.

asyncio is not imported here: if the program has not imported it, no coroutine is running.
"""

import concurrent.futures
import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TypeVar

from vthreads._core import Alarm, Shield, atomic, current_task

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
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
        super().__init__()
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

    def is_forcing(self) -> bool:
        """Whether it has cancelled the running coroutine, with `force`."""
        return self.force and self._has_cancelled and self.applies()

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


async def wait_for_thread(
    future: concurrent.futures.Future[T], interrupt: Callable[[bool], None]
) -> None:
    """Wait for a thread's future. If cancelled, interrupt the thread and still wait for it."""
    coroutine = current_coroutine()
    if coroutine is None:
        raise RuntimeError("a thread can be awaited only in an asyncio task; use its result().")
    loop, ended = coroutine.get_loop(), sys.modules["asyncio"].Event()

    def announce(future: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(ended.set)

    future.add_done_callback(announce)
    cancellation = sys.modules["asyncio"].CancelledError
    try:
        await ended.wait()
    except cancellation:
        scopes = current_task().scopes
        interrupt(any(isinstance(each, CoroutineAlarm) and each.is_forcing() for each in scopes))
        while not ended.is_set():
            with contextlib.suppress(cancellation):
                await ended.wait()
        raise
