"""Waits that need no object: sleep, yield and park; and the blocks that bound them."""

import contextlib
import operator
from collections.abc import Callable
from threading import TIMEOUT_MAX
from typing import TypeVar

from vthreads._core import Alarm, NoPreemption, Shield, Task, Waiter, atomic, current_host
from vthreads._cpython import signals
from vthreads._os import unpatched
from vthreads._os.unpatched import monotonic

T = TypeVar("T")
_PARKED = "park"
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


def sleep(seconds: float, /) -> None:
    """Pause the current thread, as `time.sleep` does. It can be interrupted."""
    length = seconds
    if not isinstance(seconds, float):
        length = operator.index(seconds) if hasattr(seconds, "__index__") else -1
    if not 0 <= length < TIMEOUT_MAX:
        unpatched.sleep(seconds)  # This raises the stdlib's error.
    elif length:
        wait_until(monotonic() + length, "sleep")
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
    if host.task.interruption is not None or host.task.scopes:
        wait_until(0.0, "sleep")
    host.yield_now()


@atomic
def park(timeout: float | None = None) -> None:
    """Use up this thread's permit, waiting for `unpark` to give one, or for `timeout` seconds."""
    deadline = deadline_after(timeout)
    host = current_host()
    task = host.task
    if not task.permit:
        waiter = Waiter(host, _PARKED)
        outer, task.waiter = task.waiter, waiter  # This publishes it, so look once more.
        try:
            if not task.permit:
                waiter.wait(deadline)
        finally:
            task.waiter = outer
    task.permit = False


@atomic
def unpark(task: Task) -> None:
    waiter = task.waiter
    if waiter is not None and waiter.on is _PARKED and waiter.wake():
        return
    task.permit = True
    waiter = task.waiter
    if waiter is not None and waiter.on is _PARKED and task.permit:
        waiter.wake()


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


class timeout:  # noqa: N801 (It is used like a function.)
    """A block whose waits may last `seconds` in all; then it raises `TimeoutError`.

    Inside the block that error travels as `Interrupted`. Pure computation is not stopped.
    """

    __module__ = "vthreads"
    __slots__ = ("_alarm", "_seconds")

    def __init__(self, seconds: float | None) -> None:
        deadline_after(seconds)
        self._seconds = seconds
        self._alarm: Alarm | None = None

    @atomic
    def __enter__(self) -> None:
        if self._alarm is not None:
            raise RuntimeError("this timeout() is in use; make one for each block")
        self._alarm = Alarm(deadline_after(self._seconds)).__enter__()

    @atomic
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        alarm, self._alarm = self._alarm, None
        assert alarm is not None
        alarm.__exit__()
        if alarm.caused(error):
            raise TimeoutError(f"timed out after {self._seconds} s") from error


def uninterruptible() -> contextlib.AbstractContextManager[None]:
    """A block, for clean-up, that interrupts and outer timeouts wait for."""
    return Shield()


class no_preemption(NoPreemption, contextlib.ContextDecorator):  # noqa: N801
    """A block in which this thread is switched out only if it waits. It is no lock."""

    __module__ = "vthreads"

    def _recreate_cm(self) -> "no_preemption":
        """Each call of a decorated function has a block of its own."""
        return no_preemption()
