"""Blocks that change how a thread can be stopped: alarms, shields and `NoPreemption`.

Each remembers the thread that entered it, because a generator's block may be left on another.
An alarm serves one block. Any number of threads may share one of the others.

Without `force`, an interrupt is raised by the next call that waits or leaves the carrier. A wait
asks `raise_if_due`. A call that leaves the carrier cannot be ended once it has begun, so it passes
a `checkpoint` first, unless it is a clean-up or a part of one.
"""

import functools
import re
import sys
from types import FrameType
from typing import Self

from vthreads._core import clean_up
from vthreads._core.current import current_host, current_task
from vthreads._core.task import CancelScope, Host, Task
from vthreads._core.waiter import raise_if_due
from vthreads._cpython.sections import atomic, atomic_step
from vthreads._errors import Interrupted, interruption
from vthreads._os.unpatched import monotonic

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# C joins words with no separator, as in `fclose` and `freeaddrinfo`, so these count anywhere.
_CLEAN_UP_STEM = re.compile(
    "close(?!st)|free(?!ze|type)|unlock|unmap|unlink|rmdir|rmtree|remove|delete|destroy|dealloc"
    "|release|dispose|discard|clean_?up|tear_?down|shut_?down|roll_?back|abort|cancel|terminate"
    "|finalize|finish|disconnect|detach|unregister|unsubscribe|unref|decref|putconn|sem_post"
)
# These are also parts of other words, so they count only when they stand alone.
_CLEAN_UP_WORDS = {"clear", "del", "deinit", "exit", "fini", "kill", "quit", "stop", "term"}


@functools.lru_cache(maxsize=1024)
def is_clean_up(name: str) -> bool:
    """Whether a call of this name gives something back, and so is made despite an interrupt."""
    words = {word.lower() for word in _WORD.findall(name.replace("PQ", "pq_"))}
    return bool(words & _CLEAN_UP_WORDS or _CLEAN_UP_STEM.search(name.lower()))


@atomic
def checkpoint(task: Task) -> None:
    """On the task's own thread: raise its interrupt or alarm, if one is due and not shielded.

    In the middle of a clean-up, such as a `finally` block, it is left for a later call.
    """
    if task.is_cancellable:
        raise_if_due(task, _is_outside_clean_up)


def _is_outside_clean_up(alarm: CancelScope | None) -> bool:
    return not clean_up.is_under_way(sys._getframe(), None if alarm is None else alarm.place)


@atomic_step
def _enter(task: Task, scope: CancelScope) -> list[CancelScope]:
    """Return the list that the scope must be removed from. Most tasks never need one."""
    scopes = task.scopes
    if not isinstance(scopes, list):
        scopes = task.scopes = list(scopes)
    scopes.append(scope)
    return scopes


class Alarm(CancelScope):
    """A block whose waits are interrupted, once, from `deadline` on or after `trigger`.

    It needs no timer, since every wait looks at its task's alarms. Leaving the block withdraws it.
    With `force` the monitor looks at it too, and has the thread's computation interrupted.
    """

    __slots__ = ("_host", "_scopes", "_task", "deadline", "delivered", "force", "place")

    def __init__(self, deadline: float | None, force: bool = False) -> None:
        self.deadline = deadline
        self.force = force
        self.delivered = False
        self.place = None
        self._task: Task | None = None

    @atomic
    def __enter__(self) -> Self:
        self._host: Host = current_host()
        self._task = self._host.task
        self._scopes = _enter(self._task, self)
        self._host.cooperative += 1
        if self.force:
            self._host.expect_force()
        return self

    @atomic
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self._scopes.remove(self)
        self._host.cooperative -= 1
        self._task = None

    def cover(self, task: Task) -> None:
        """Apply to a task that has yet to start, for when it is asked whether it can be stopped."""
        task.scopes, self.place = (self,), clean_up.WHOLE_THREAD

    @atomic
    def trigger(self) -> None:
        """From any thread: make the alarm due now."""
        self.deadline = 0.0
        task = self._task
        if task is not None:
            task.notify()

    def due_at(self) -> float | None:
        return None if self.delivered else self.deadline

    def applies(self) -> bool:
        """Whether the code that its thread is running now is inside the block."""
        return True

    def note_entry_from(self, frame: FrameType) -> None:
        self.place = clean_up.place_of_block(frame)

    def remaining(self) -> float | None:
        """The seconds until the deadline, which are never negative."""
        deadline = self.deadline
        return None if deadline is None else max(deadline - monotonic(), 0.0)

    def make_error(self) -> Interrupted:
        return Interrupted()

    def deliver(self) -> Interrupted:
        self.delivered = True
        error = self.make_error()
        error._alarm, error._forced = self, self.force
        return error

    def caused(self, error: object) -> bool:
        return isinstance(error, Interrupted) and error._alarm is self


def postpone(error: Interrupted) -> None:
    """Take back an interrupt that was just raised, so that the next wait raises it instead."""
    if isinstance(error._alarm, Alarm):
        error._alarm.delivered = False
    else:
        current_task().interruption = interruption(error._forced)


class Shield(CancelScope):
    """A block that interrupts, and alarms from outside it, wait for. Alarms set inside it work."""

    __slots__ = ("_entrants",)

    shields = True

    def __init__(self) -> None:
        self._entrants: list[Task] = []

    @atomic_step
    def __enter__(self) -> None:
        task = current_task()
        _enter(task, self)
        self._entrants.append(task)

    @atomic  # Leaving must succeed at any depth of recursion at which entering has.
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        scopes = _leaver(self._entrants).scopes
        assert isinstance(scopes, list)
        if scopes[-1] is self and scopes.count(self) > 1:  # There may be an alarm in between.
            scopes.pop()
        else:
            scopes.remove(self)


class NoPreemption:
    """A block in which the thread is switched out only if it waits."""

    __slots__ = ("_entrants",)

    def __init__(self) -> None:
        self._entrants: list[Task] = []

    @atomic_step
    def __enter__(self) -> None:
        host = current_host()
        host.task.no_preemption += 1
        self._entrants.append(host.task)
        host.keep_carrier()

    @atomic  # Leaving must succeed at any depth of recursion at which entering has.
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        _leaver(self._entrants).no_preemption -= 1


def _leaver(entrants: list[Task]) -> Task:
    """Take out the task whose block ends: the current one, unless a generator has moved."""
    task = current_task()
    if task not in entrants:
        return entrants.pop()
    entrants.remove(task)
    return task
