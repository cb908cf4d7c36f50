"""Cancelling a PostgreSQL statement at the server, when its thread is interrupted.

A request to cancel goes over a connection of its own, and is ignored if it arrives before the
statement does. So it is repeated until the server answers. A connection that has no answer after
`GRACE` seconds is given up.
"""

import contextlib
import math
from collections.abc import Callable

from vthreads._core import Alarm, ParkingLot, Shield, Task, current_task, join, next_ident, spawn
from vthreads._os.unpatched import monotonic
from vthreads._sync.waits import move_on_after, raise_if_interrupted

GRACE = 2.0
_REPEAT_AFTER = 0.2
_WATCH_INTERVAL = 0.05


def start_helper(fn: Callable[[], None]) -> Task:
    task = Task(None, fn, (), fn, True, next_ident())
    spawn(task)
    return task


def cancel(send_request: Callable[[], object], await_answer: Callable[[], object]) -> bool:
    """Return whether the server has answered, with no request still on its way.

    A late request could cancel the connection's next statement.
    """
    with contextlib.suppress(Exception), Shield(), move_on_after(GRACE):
        while True:
            send_request()
            with move_on_after(_REPEAT_AFTER):
                await_answer()
                return True
    return False


class Watch:
    """A block round a call that waits in C, where no interrupt can reach it.

    A helper thread looks out for an interrupt or a deadline of the caller, and cancels for it.
    `give_up` must make the call fail, and is used if the server does not answer.
    """

    def __init__(self, send_request: Callable[[], object], give_up: Callable[[], object]) -> None:
        self._send_request, self._give_up = send_request, give_up
        self._caller = current_task()
        self._shielded, scopes = self._caller.active_scopes()
        self._alarms = [each for each in scopes if isinstance(each, Alarm) and each.applies()]
        self._ended = self._cancelling = False
        self._end = ParkingLot()
        self._helper: Task | None = None

    def __enter__(self) -> None:
        with contextlib.suppress(RuntimeError):  # At the limit on threads, the call goes unwatched.
            self._helper = start_helper(self._watch)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._ended = True
        self._end.wake_all()
        if self._cancelling and self._helper is not None:
            with Shield():
                join(self._helper)
            if error is not None:
                raise_if_interrupted()

    def _due_at(self) -> float:
        if self._caller.interruption is not None and not self._shielded:
            return 0.0
        times = [alarm.deadline for alarm in self._alarms if not alarm.delivered]
        return min((time for time in times if time is not None), default=math.inf)

    def _await_end(self, deadline: float | None = None) -> None:
        self._end.wait("a PostgreSQL call to end", lambda: self._ended, deadline)

    def _watch(self) -> None:
        while not self._ended and (due := self._due_at()) > (now := monotonic()):
            self._await_end(min(due, now + _WATCH_INTERVAL))
        self._cancelling = True  # This comes first, so that the caller sees it or has been seen.
        if not self._ended and not cancel(self._send_request, self._await_end):
            self._give_up()
