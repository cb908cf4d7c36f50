"""Whether the world outside a run could end one of its waits. Then time must pass for real.

A wait may plainly be for the outside: a call on another OS thread, a foreign socket, a thread or
lock out there. Or the run may have set something going, a child process or an outside thread, that
could end any wait. An object that was made before the run may be shared, which nothing can show, so
waits for it get a little real time once.
"""

import math
import threading

import psutil

from vthreads._core import (
    SLEEP,
    BlockingCall,
    FileWaiter,
    Host,
    SteppedCarrier,
    Task,
    Wait,
    WaitKind,
    task_of_platform_thread,
    unstepped_tasks,
)
from vthreads._cpython.threads import platform_threads, stdlib
from vthreads._os.unpatched import os
from vthreads._simulation.clock import Clock
from vthreads._simulation.endpoints import Endpoints
from vthreads._sync.lock import BaseLock

GRACE = 1.0  # Seconds of real time for an outside that may or may not be involved.
GRACE_LEFT = "_vthreads_grace_left"  # A condition's attribute. It is 0 if a simulation made it.
_ENDED_OUTSIDE = WaitKind.CHILD_PROCESS, WaitKind.SEMAPHORE, WaitKind.MAIN_THREAD


def is_call(waiter: Wait | None) -> bool:
    """Whether it is for a call on another OS thread: a compensating carrier, or a shadow."""
    return waiter is not None and issubclass(type(waiter.on), (BlockingCall, Host))


def _is_idle(task: Task) -> bool:
    """Whether it has ended, or waits for something that only another thread can provide."""
    waiter = task.waiter
    return task.done or (
        waiter is not None
        and waiter.is_pending
        and getattr(waiter, "deadline", None) is None
        and not isinstance(waiter, FileWaiter)
        and not is_call(waiter)
        and not task.has_alarms
    )


def _is_running(pid: int) -> bool:
    """It leaves the child's exit status for the program to collect."""
    try:
        if hasattr(os, "waitid"):
            return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


def _awaited_by(task: Task) -> object:
    waiter = task.waiter
    return waiter.on if waiter is not None and waiter.is_pending else None


class _OutsideThreads:
    """The program's threads that are in no simulation, but for the one that waits for this run.

    One that was waiting for something when the run began, as a worker waits for its queue, is taken
    to be working for the run whenever it has left that wait. So is a new one. The rest were already
    computing or sleeping, and are taken to be about their own business.
    """

    def __init__(self, carrier: SteppedCarrier, caller: Task) -> None:
        self._carrier, self.caller = carrier, caller
        self._census = self._count()
        self._at_start = {task: _awaited_by(task) for task in self._list()}
        self._watched = self._to_watch()

    def _count(self) -> tuple[int, int]:
        return self._carrier.count_threads_elsewhere(), dict.__len__(stdlib._active)

    def _list(self) -> list[Task]:
        tasks = unstepped_tasks()
        for ident, thread in platform_threads().items():
            if not isinstance(thread, stdlib._DummyThread):
                tasks.append(task_of_platform_thread(thread, ident))
        return [task for task in tasks if task is not self.caller]

    def _to_watch(self) -> list[Task]:
        def was_busy(task: Task) -> bool:
            on = self._at_start.get(task, "nothing")
            return on is None or on is SLEEP or isinstance(on, BlockingCall)

        return [task for task in self._list() if not was_busy(task)]

    def _is_resting(self, task: Task) -> bool:
        on = _awaited_by(task)
        return (on is not None and on is self._at_start.get(task)) or _is_idle(task)

    def any_works_for_the_run(self) -> bool:
        if stdlib._limbo:  # An OS thread is starting.
            return True
        census = self._count()
        if census != self._census or (self._watched and any(t.done for t in self._watched)):
            self._census, self._watched = census, self._to_watch()
        # These look twice, because one thread may wake another and rest between two looks.
        return bool(self._watched) and not all(map(self._is_resting, self._watched * 2))

    def any_is_at_work(self) -> bool:
        return not all(map(_is_idle, self._list() * 2))


class Outside:
    def __init__(self, carrier: SteppedCarrier, caller: Task, clock: Clock) -> None:
        self._carrier, self._clock = carrier, clock
        self._threads = _OutsideThreads(carrier, caller)
        self.endpoints = Endpoints()
        self.children: set[int] = set()  # The run has started these, or has asked after them.
        self.waits: dict[Task, Wait] = {}  # These are not yet known to be inside.
        self.was_awaited = False  # The run has taken real time, so it may not repeat exactly.
        self._shared: set[threading.Condition] = set()

    def add(self, task: Task, waiter: Wait) -> None:
        """A thread is about to wait. The commonest kind of wait is told from the rest at once."""
        on = waiter.on
        if type(on) is not threading.Condition or getattr(on, GRACE_LEFT, GRACE) > 0:
            self.waits[task] = waiter

    def patience(self, grace: float) -> float:
        """With every thread waiting: for how long in all to wait for the outside, in real time.

        `grace` is for a deadlock. The answer may change, so ask again while waiting.
        """
        self._shared.clear()
        if self.waits and self._is_awaited():
            return math.inf
        clock = self._clock
        if self.children:
            self.children = set(filter(_is_running, self.children))
        if self.children and self._carrier.awaits_descriptors:
            return math.inf
        is_helped = self._threads.any_works_for_the_run()
        if clock.next_deadline() is None:
            if is_helped:
                return math.inf
            # Another process may yet connect to a socket here.
            return (
                grace if self._carrier.awaits_descriptors or self._threads.any_is_at_work() else 0
            )
        if is_helped or self.children:
            return GRACE if clock.has_only_sleepers() else math.inf
        return math.inf if self._shared and self._threads.any_is_at_work() else 0

    def spend(self, seconds: float) -> None:
        """So much real time has gone by with no news."""
        self.was_awaited = True
        for condition in self._shared:
            vars(condition)[GRACE_LEFT] = max(vars(condition).get(GRACE_LEFT, GRACE) - seconds, 0)

    def _is_awaited(self) -> bool:
        found = False
        files = self._carrier.awaited_descriptors()
        for task, waiter in list(self.waits.items()):
            on = waiter.on
            if not waiter.is_pending:
                del self.waits[task]
            elif isinstance(on, threading.Condition) and vars(on).get(GRACE_LEFT, GRACE):
                self._shared.add(on)
            elif self._is_for_outside(on, files.get(waiter)):
                found = True
            else:
                del self.waits[task]
        return found

    def _is_for_outside(self, on: object, files: list[tuple[int, int]] | None) -> bool:
        if files:
            return not all(self.endpoints.is_inside(*each) for each in files)
        if isinstance(on, BaseLock):
            holder = on._holder()
            return holder is not None and self._is_at_work_outside(holder)
        if isinstance(on, Task):
            return self._is_at_work_outside(on)
        if isinstance(on, WaitKind):
            return on in _ENDED_OUTSIDE
        return isinstance(on, (BlockingCall, Host, threading.Thread))

    def _is_at_work_outside(self, task: Task) -> bool:
        return not (self._carrier.owns(task) or task is self._threads.caller or _is_idle(task))
