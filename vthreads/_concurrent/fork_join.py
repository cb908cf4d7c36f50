"""Fork/join tasks: recursion that spreads over the carriers without a thread a task.

A task's state has class-level defaults and prefixed names, so that a subclass need not call
`__init__` and may use any name of its own.
"""

import contextlib
from collections.abc import Callable, Iterable
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Generic, Self, TypeVar, overload

from vthreads import _config
from vthreads._concurrent.stealing import Crew, Lane, Worker
from vthreads._concurrent.unseen import Unseen
from vthreads._core import ParkingLot, atomic, atomic_step, current_task
from vthreads._errors import Interrupted
from vthreads._os.unpatched import os
from vthreads._sync.waits import deadline_after

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_common: dict[int, Crew] = {}  # This is by process id. A lock could be left held by `os.fork`.

# A profile hook is not told of this call, so it cannot raise between the pop and its result.
_pop: Callable[[list[Context]], Context] = partial(list.pop)


def _common_crew() -> Crew:
    """For tasks that are forked outside any pool."""
    pid = os.getpid()
    if pid not in _common:
        crew = Crew(_config.pool_settings(time_slice=0), False, True, None)
        if _common.setdefault(pid, crew) is not crew:
            crew.close_when_idle()
    return _common[pid]


def _compute(task: "ForkJoinTask[object]") -> object:
    """This makes no bound method, whose function's reference count all cores would contend for."""
    return task.compute()


class ForkJoinTask(Generic[T_co]):
    """What the three kinds of task share. A task runs once."""

    # It is None until the task is started. Then it holds the context, which whoever runs it pops.
    _fj_ticket: list[Context] | None = None
    _fj_lane: Lane | None = None
    _fj_depth = 0
    _fj_done = False
    _fj_value: object = None
    _fj_error: BaseException | None = None
    _fj_unseen: Unseen | None = None
    _fj_waiters: ParkingLot | None = None

    def __init_subclass__(cls, **options: object) -> None:
        # A class keeps room only for the attributes that its first instances set. Any later name
        # costs each instance a dict, and without the GIL a turn at a lock that all cores share.
        super().__init_subclass__(**options)
        with contextlib.suppress(TypeError):  # A built-in base class refuses this.
            if not hasattr(cls, "__del__"):
                first = object.__new__(cls)
                for name in ("_fj_ticket", "_fj_lane", "_fj_depth", "_fj_done", "_fj_value"):
                    object.__setattr__(first, name, None)

    def compute(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define compute()")

    def fork(self) -> Self:
        """Queue this task in the current pool, or outside any in a common one. Return it."""
        worker = getattr(current_task().thread, "_vthreads_worker", None)
        if worker is None:
            self._fj_submit(_common_crew())
            return self
        if self._fj_ticket is not None:
            raise self._fj_used()
        lane = self._fj_lane = worker.lane
        self._fj_depth = worker.depth
        self._fj_ticket = [copy_context()]
        lane.queue.append(self)
        if lane.uncovered:
            lane.cover()
        return self

    def join(self, timeout: float | None = None) -> T_co:
        """Return or raise what this task did.

        If it has not begun, a worker of its pool runs it in place, unless there is a `timeout`.
        """
        if timeout is not None:
            self._fj_wait_for(timeout)
        elif not self._fj_done:
            worker = getattr(current_task().thread, "_vthreads_worker", None)
            lane = self._fj_lane
            if worker is not None and lane is worker.lane and worker.depth < worker.ceiling:
                self._fj_execute(worker)
                lane.trim()
            elif self._fj_ticket is None:
                self._fj_ticket = [copy_context()]
                self._fj_help(worker)
            # A task with no lane has not been queued, so nobody else is going to run it.
            elif self._fj_ticket and (not lane or (worker and lane.crew is worker.lane.crew)):
                self._fj_help(worker)
            if not self._fj_done:
                self._fj_wait(None)
        if self._fj_error is not None:
            self._fj_dismiss()
            raise self._fj_error
        return self._fj_value  # type: ignore[return-value]

    def invoke(self) -> T_co:
        """Run this task on the current thread, and return or raise what it does."""
        return ForkJoinTask.join(self)

    def done(self) -> bool:
        return self._fj_done

    def _fj_used(self) -> RuntimeError:
        return RuntimeError(f"this {type(self).__name__} has been started; a task runs only once.")

    @atomic
    def _fj_submit(self, crew: Crew) -> None:
        ticket = [copy_context()]
        if vars(self).setdefault("_fj_ticket", ticket) is not ticket:
            raise self._fj_used()
        self._fj_lane = crew.submissions
        crew.submissions.queue.append(self)
        try:
            crew.post_standby()
        except BaseException as error:
            self._fj_withdraw(error)
            raise

    @atomic
    def _fj_withdraw(self, error: BaseException) -> None:
        """End the task with `error` if nobody has begun it."""
        with contextlib.suppress(IndexError):
            (self._fj_ticket or []).pop()
            self._fj_fail(error, None)
            self._fj_dismiss()

    def _fj_help(self, worker: Worker | None) -> None:
        if worker is None or worker.depth < worker.ceiling:
            self._fj_execute(worker)
        else:
            worker.lane.crew.hand_over(self, worker.depth)

    @atomic_step
    def _fj_execute(self, worker: Worker | None) -> None:
        """Run the task, unless somebody else has begun it."""
        context = None
        current_task()  # Recording a failure goes this deep, so meet the recursion limit first.
        depth = 0 if worker is None else worker.depth
        try:
            context = _pop(self._fj_ticket or [])
            if worker is not None:
                worker.depth = depth + 1
            self._fj_returned(context.run(_compute, self))
        except BaseException as error:
            if context is None and isinstance(error, IndexError):
                return
            if context is None or (self._fj_done and not isinstance(self, CountedCompleter)):
                self._fj_wake()
                raise  # It has come from a hook, before or after the task's own code.
            self._fj_fail(error, worker.lane.crew if worker else None)
        finally:
            if worker is not None:
                worker.depth = depth

    @atomic_step
    def _fj_returned(self, value: object) -> None:
        self._fj_value = value
        self._fj_done = True
        if self._fj_waiters:
            self._fj_wake()

    @atomic
    def _fj_fail(self, error: BaseException, crew: Crew | None) -> None:
        self._fj_end_with(error, self._fj_keep(error, crew))

    def _fj_keep(self, error: BaseException, crew: Crew | None) -> Unseen | None:
        if isinstance(error, Interrupted):
            return None
        if crew is None or crew.handler is None:
            return Unseen(type(self).__name__, error)
        unseen = Unseen(type(self).__name__, error, partial(crew.handler, self))
        with crew.mutex:
            crew.unseen.add(unseen)
        return unseen

    def _fj_end_with(self, error: BaseException, unseen: Unseen | None) -> None:
        self._fj_unseen, self._fj_error = unseen, error
        self._fj_done = True
        self._fj_wake()

    def _fj_dismiss(self) -> None:
        if self._fj_unseen is not None:
            self._fj_unseen.dismiss()

    @atomic_step
    def _fj_wake(self) -> None:
        if self._fj_waiters:
            self._fj_waiters.wake_all()

    def _fj_wait_for(self, timeout: float) -> None:
        deadline = deadline_after(timeout)
        if self._fj_ticket is None:
            ForkJoinTask.fork(self)
        if not self._fj_done:
            self._fj_wait(deadline)
        if not self._fj_done:
            raise TimeoutError(f"{type(self).__name__} has not ended after {timeout} s")

    def _fj_wait(self, deadline: float | None) -> None:
        waiters: ParkingLot = vars(self).setdefault("_fj_waiters", ParkingLot())
        waiters.wait(self, lambda: self._fj_done, deadline)


class RecursiveTask(ForkJoinTask[T_co]):
    """A task whose `compute` returns its result."""

    __module__ = "vthreads"


class RecursiveAction(ForkJoinTask[None]):
    """A task whose `compute` works by its effects."""

    __module__ = "vthreads"


class CountedCompleter(ForkJoinTask[T_co]):
    """A task that ends when its count of pending subtasks says so, and not when `compute` returns.

    Nothing waits on the way: whichever subtask ends last completes its parent, the `completer`.
    A failure ends the task and all of its completers.
    """

    __module__ = "vthreads"

    completer: "CountedCompleter[Any] | None" = None
    # These are lists, so that each step is one atomic pop.
    _fj_pending: list[None]  # Its length is the pending count.
    _fj_open: list[None]  # Whoever ends the task empties it.

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        task = super().__new__(cls)
        task._fj_pending, task._fj_open = [], [None]
        return task

    def __init__(
        self, completer: "CountedCompleter[object] | None" = None, pending_count: int = 0
    ) -> None:
        if completer is not None and not isinstance(completer, CountedCompleter):
            raise TypeError(f"a completer must be a CountedCompleter or None, not {completer!r}")
        self.completer = completer
        self.add_to_pending_count(pending_count)

    @property
    def pending_count(self) -> int:
        return len(self._fj_pending)

    @pending_count.setter
    def pending_count(self, count: int) -> None:
        self._fj_pending[:] = _entries(count)

    def add_to_pending_count(self, count: int) -> None:
        """Expect `count` more calls of `try_complete`. Do this before forking the subtasks."""
        self._fj_pending.extend(_entries(count))

    def on_completion(self, caller: "CountedCompleter[Any]") -> T_co | None:
        """Return the result, as the task completes. `caller` is its last subtask, or itself."""
        return None

    def try_complete(self) -> None:
        """Take one off the pending count. If that is zero, complete, and try the completer."""
        self._fj_climb(self)

    def complete(self, value: object = None) -> None:
        """Complete now with `value`, whatever the pending count, and try the completer."""
        if self._fj_close():
            ForkJoinTask._fj_returned(self, value)
            if self.completer is not None:
                self.completer._fj_climb(self)

    def _fj_climb(self, caller: "CountedCompleter[object]") -> None:
        task: CountedCompleter[object] | None = self
        while task is not None:
            try:
                task._fj_pending.pop()
                return
            except IndexError:
                if not task._fj_close():
                    return
            try:
                value = task.on_completion(caller)
            except BaseException as error:
                task._fj_open.append(None)
                task._fj_fail(error, task._fj_lane.crew if task._fj_lane else None)
                return
            ForkJoinTask._fj_returned(task, value)
            caller, task = task, task.completer

    def _fj_close(self) -> bool:
        """Win the right to end this task."""
        try:
            self._fj_open.pop()
        except IndexError:
            return False
        return True

    def _fj_returned(self, value: object) -> None:
        """The return of `compute` ends nothing."""

    @atomic
    def _fj_fail(self, error: BaseException, crew: Crew | None) -> None:
        ended: list[CountedCompleter[object]] = []
        task: CountedCompleter[object] | None = self
        while task is not None and task._fj_close():
            ended.append(task)
            task = task.completer
        unseen = self._fj_keep(error, crew)  # They share it, so joining any of them counts.
        if not ended:
            self._fj_unseen = self._fj_unseen or unseen
        for task in ended:
            task._fj_end_with(error, unseen)


def _entries(count: int) -> list[None]:
    if count < 0:
        raise ValueError(f"a pending count must not be negative, as {count} is")
    return [None] * count


def check_task(task: object) -> None:
    if not isinstance(task, ForkJoinTask):
        raise TypeError(
            f"expected a RecursiveTask, RecursiveAction or CountedCompleter, not {task!r}"
        )


@overload
def invoke_all(*tasks: ForkJoinTask[T]) -> list[T]: ...


@overload
def invoke_all(tasks: Iterable[ForkJoinTask[T]], /) -> list[T]: ...


def invoke_all(*tasks: Any) -> list[Any]:
    """Run the tasks, the first in place and the rest forked. Return their results, in order.

    The first failure in that order is raised, and tasks that have not begun are then dropped.
    """
    if len(tasks) == 1 and not isinstance(tasks[0], ForkJoinTask):
        tasks = tuple(tasks[0]) if isinstance(tasks[0], Iterable) else tasks
    for task in tasks:
        check_task(task)
    try:
        for task in tasks[:0:-1]:  # Go backwards, so that the next to be joined is the newest.
            task.fork()
        results = []
        for task in tasks:  # On 3.11 a comprehension's frame would count as recursion.
            results.append(task.join())
    except BaseException:
        for task in tasks:
            task._fj_withdraw(Interrupted())
        raise
    return results
