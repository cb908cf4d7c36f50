"""Waits that need no object: sleep, yield and park; and the blocks that bound them."""

import contextlib
import operator
import sys
from collections.abc import Callable
from threading import TIMEOUT_MAX
from typing import Self, TypeVar

from vthreads._core import (
    SLEEP,
    Alarm,
    NoPreemption,
    Shield,
    Waiter,
    atomic,
    current_host,
    take_permit,
)
from vthreads._core import unpark as unpark
from vthreads._cpython import signals
from vthreads._os import unpatched
from vthreads._os.unpatched import monotonic
from vthreads._sync.coroutines import CoroutineAlarm, CoroutineShield, current_coroutine

T = TypeVar("T")
_ZERO = 0


def deadline_after(timeout: float | None, name: str = "timeout") -> float | None:
    """When a public call's `timeout` runs out. A negative one has run out already."""
    if timeout is None:
        return None
    if not isinstance(timeout, (int, float)):
        raise TypeError(f"{name} is {timeout!r}; give a number of seconds, or None.")
    if timeout != timeout:
        raise ValueError(f"{name} is nan; give a number of seconds, or None.")
    return monotonic() + timeout


@atomic
def wait_until(deadline: float, on: object, since: float | None = None) -> None:
    """Wait for nothing but the time. An interrupt that is pending is raised even if it is past."""
    waiter = Waiter(current_host(), on)
    if since is not None:
        waiter.since = since
    waiter.wait(deadline)


def raise_if_interrupted() -> None:
    """Raise what a wait would raise at once."""
    if current_host().task.is_cancellable:
        wait_until(0.0, SLEEP)


def sleep(seconds: float, /) -> None:
    """Pause the current thread, as `time.sleep` does. It can be interrupted."""
    length = seconds
    if not isinstance(seconds, float):
        length = operator.index(seconds) if hasattr(seconds, "__index__") else -1
    if not 0 <= length < TIMEOUT_MAX:
        unpatched.sleep(seconds)  # This raises the stdlib's error.
    elif length:
        wait_until(monotonic() + length, SLEEP)
    else:
        yield_now()


def _may_miss_a_signal(seconds: float) -> bool:
    """C's sleep goes on if another thread takes the signal. The main thread's waits look for it."""
    return type(seconds) in (int, float) and seconds > 1 and signals.is_main_thread()


def patched_sleep(seconds: float, /) -> None:
    """`time.sleep`."""
    if seconds is _ZERO:
        yield_now()  # Going straight there saves a quarter of a switch.
    elif current_host().cooperative or _may_miss_a_signal(seconds):
        sleep(seconds)
    else:
        unpatched.sleep(seconds)


@atomic
def yield_now() -> None:
    """Let other threads run. A pending interrupt is raised here."""
    host = current_host()
    if host.task.is_cancellable:
        wait_until(0.0, SLEEP)
    host.yield_now()


def park(timeout: float | None = None) -> None:
    """Use up this thread's permit, waiting for `unpark` to give one, or for `timeout` seconds."""
    take_permit(deadline_after(timeout))


def poll_until(attempt: Callable[[], T], on: object, deadline: float | None = None) -> T:
    """For what cannot wake us: repeat `attempt` until its result is true, ever less often.

    At `deadline`, return its last result.
    """
    pause, began = 0.0005, monotonic()
    while True:
        result = attempt()
        now = monotonic()
        if result or (deadline is not None and now >= deadline):
            return result
        wait_until(now + pause if deadline is None else min(now + pause, deadline), on, began)
        pause = min(1.5 * pause, 0.025)


class Deadline:
    """What `timeout` and `move_on_after` have in common. Entering one gives the object itself."""

    __slots__ = ("_alarm", "_expired", "_force", "_seconds", "_vacancy")

    def __init__(self, seconds: float | None, force: bool = False) -> None:
        deadline_after(seconds)
        self._seconds = seconds
        self._force = bool(force)
        self._alarm: Alarm | None = None
        self._expired: bool | None = False  # It is None while the block runs.
        self._vacancy = [True]  # Taking this is one step, so only one thread gets in.

    @property
    def expired(self) -> bool:
        """Whether the time has run out. After the block, whether it ran out before the end."""
        return self.remaining() == 0 if self._expired is None else self._expired

    def remaining(self) -> float | None:
        """The seconds that are left, which are never negative; or None if there is no limit."""
        if self._alarm is None:
            return None if self._seconds is None else max(self._seconds, 0.0)
        return self._alarm.remaining()

    @atomic
    def __enter__(self) -> Self:
        try:
            self._vacancy.pop()
        except IndexError:
            message = f"this {type(self).__name__}() is in use; make one for each block"
            raise RuntimeError(message) from None
        deadline = deadline_after(self._seconds)
        coroutine = current_coroutine()
        if deadline is None or coroutine is None:
            self._alarm = Alarm(deadline, self._force).__enter__()
        else:
            self._alarm = CoroutineAlarm(deadline, self._force, coroutine).__enter__()
        self._alarm.note_entry_from(sys._getframe(2))  # Frame 1 is the section's wrapper.
        self._expired = None
        return self

    def _leave(self, error: BaseException | None) -> bool:
        """Return whether `error` is this deadline's own."""
        alarm = self._alarm
        assert alarm is not None
        alarm.__exit__()
        self._expired = alarm.remaining() == 0
        self._vacancy.append(True)
        return alarm.caused(error)


class timeout(Deadline):  # noqa: N801 (It is used like a function.)
    """A block that may last `seconds`; then it raises `TimeoutError`.

    Inside the block that error travels as `Interrupted`, from a call that waits. With `force`, a
    virtual thread's Python computation is stopped too.
    """

    __module__ = "vthreads"
    __slots__ = ()

    @atomic
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._leave(error):
            raise TimeoutError(f"timed out after {self._seconds} s") from error


class move_on_after(Deadline):  # noqa: N801
    """As `timeout`, but the block is left without an error. Afterwards, see `expired`."""

    __module__ = "vthreads"
    __slots__ = ()

    @atomic
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return self._leave(error)


@atomic
def remaining() -> float | None:
    """The seconds until the nearest deadline that can interrupt the caller, or None."""
    alarms = current_host().task.active_scopes()[1]
    left = [each.remaining() for each in alarms if isinstance(each, Alarm) and each.applies()]
    return min((seconds for seconds in left if seconds is not None), default=None)


def uninterruptible() -> contextlib.AbstractContextManager[None]:
    """A block, for clean-up, that interrupts and outer timeouts wait for."""
    coroutine = current_coroutine()
    return Shield() if coroutine is None else CoroutineShield(coroutine)


class no_preemption(NoPreemption, contextlib.ContextDecorator):  # noqa: N801
    """A block in which this thread is switched out only if it waits. It is no lock."""

    __module__ = "vthreads"

    def _recreate_cm(self) -> "no_preemption":
        """Each call has a block of its own, since leaving one that many threads share is slower."""
        return no_preemption()
