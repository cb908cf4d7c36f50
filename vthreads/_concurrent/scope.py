"""`TaskScope`: a block that no thread forked in it outlives.

Each child runs under an alarm of its own, which carries the scope's deadline and which `cancel`
triggers. So a child is interrupted at most once, and on time even while the owner is busy. The
owner has an alarm too, which comes due only when the block is going to raise: an error cuts the
block short, but nothing skips a part of it silently.

There is no lock. `fork` lists a child and then reads the flags;
cancelling and closing set a flag and then read the list.
"""

import enum
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from vthreads._concurrent import outcomes
from vthreads._concurrent.slots import Slots, check_count
from vthreads._concurrent.unseen import Unseen
from vthreads._core import (
    Alarm,
    Host,
    Pool,
    Shield,
    Task,
    TaskState,
    Waiter,
    atomic,
    current_host,
    join,
    next_ident,
    number_of,
    pool_for,
    runtime,
    spawn,
    sweeping,
)
from vthreads._cpython.threads import stdlib
from vthreads._errors import Interrupted, is_forced
from vthreads._os.unpatched import monotonic
from vthreads._sync.waits import deadline_after, remaining
from vthreads._threads import launch
from vthreads._threads.thread import Thread

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _Policy(enum.StrEnum):
    ALL = "all must succeed"
    FIRST_SUCCESS = "first success"
    SUPERVISED = "supervised"


class _State(enum.StrEnum):
    """NEW ──enter──► OPEN ──no children are left──► CLOSING ──► ENDED"""

    NEW = "new"
    OPEN = "open"
    CLOSING = "closing"
    ENDED = "ended"


_ALL, _FIRST_SUCCESS, _SUPERVISED = _Policy
_NEW, _OPEN, _CLOSING, _ENDED = _State
_new = object.__new__


class Child(Thread[T_co]):
    """A thread of a scope. Its failure goes to the scope, and not to `threading.excepthook`."""

    _vthreads_scope: "TaskScope"
    _vthreads_unseen: Unseen | None = None

    def _vthreads_fail(self, error: BaseException) -> None:
        self._vthreads_error = error
        if self._vthreads_scope._policy is _SUPERVISED and not isinstance(error, Interrupted):
            self._vthreads_unseen = Unseen(f"{self.name!r}, in a supervised scope,", error)

    def result(self, timeout: float | None = None) -> T_co:
        """Return or raise what the function did. This waits only if it is given a `timeout`."""
        if self._vthreads_task.done and self._vthreads_error is None:  # type: ignore[union-attr]
            return self._vthreads_value  # type: ignore[return-value]
        if timeout is None and self.is_alive():
            raise RuntimeError(
                f"{self.name} has not ended; ask for its result after the scope's block,"
                " or join() it first."
            )
        try:
            return super().result(timeout)
        except BaseException as error:
            if self._vthreads_unseen is not None and error is self._vthreads_error:
                self._vthreads_unseen.dismiss()
            raise


class _NestedAlarm(Alarm):
    """A child's alarm, which also knows of a deadline that will reach it through the owner."""

    __slots__ = ("_outer",)

    def __init__(self, deadline: float | None, force: bool, outer: float) -> None:
        super().__init__(deadline, force)
        self._outer = outer

    def remaining(self) -> float:
        own, outer = super().remaining(), max(self._outer - monotonic(), 0.0)
        return outer if own is None else min(own, outer)


def _live(
    scope: "TaskScope",
    alarm: Alarm,
    context: Context,
    fn: Callable[..., T],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> T:
    """The life of a child."""
    try:
        if context or stdlib._trace_hook or stdlib._profile_hook:
            launch.enter(context)
        value = fn(*args, **kwargs) if kwargs else fn(*args)
    except BaseException as error:
        if alarm.delivered:
            scope._expire()
        scope._on_failure(error)
        raise
    else:
        if alarm.delivered:
            scope._expire()
        elif scope._policy is _FIRST_SUCCESS:
            scope._on_success(value)
        return value
    finally:
        if scope._slots is not None:
            scope._slots.release()


def _end_unstarted(task: Task, error: BaseException) -> None:
    if task.thread is not None:
        task.thread._vthreads_fail(error)
    task.finish()


class TaskScope:
    """A block that waits for the threads forked in it.

    The first failure interrupts the other children and the block, and all failures come out as an
    `ExceptionGroup`. After `timeout` seconds everything is interrupted, and the block raises
    `TimeoutError`. At most `limit` children run at once. With `force`, those interrupts stop Python
    computation too.
    """

    __module__ = "vthreads"

    def __init__(
        self, timeout: float | None = None, limit: int | None = None, force: bool = False
    ) -> None:
        if timeout is not None or limit is not None:
            deadline_after(timeout)
            check_count("limit", limit, least=1)
        self._timeout = timeout
        self._slots = None if limit is None else Slots(limit)
        self._policy = _ALL
        # The owner writes these.
        self._state = _NEW
        self._owner: Task | None = None
        self._deadline: float | None = None
        self._outer_deadline: float | None = None  # This is the nearest one around the block.
        self._force = bool(force)
        self._alarm = Alarm(None, self._force)
        # Any thread writes these.
        self._children: dict[Task, Alarm] = {}  # It is swept whenever it has doubled.
        self._sweep_at = sweeping.FIRST_SWEEP
        self._cancelled = self._timed_out = False
        self._failures: list[BaseException] = []
        self._winner: dict[None, object] = {}

    @classmethod
    def first_success(
        cls, timeout: float | None = None, limit: int | None = None, force: bool = False
    ) -> Self:
        """A scope in which the first child to return cancels the rest; see `result`."""
        scope = cls(timeout, limit, force)
        scope._policy = _FIRST_SUCCESS
        return scope

    @classmethod
    def supervised(
        cls, timeout: float | None = None, limit: int | None = None, force: bool = False
    ) -> Self:
        """A scope in which a failure cancels nobody, and comes out of that child's `result`."""
        scope = cls(timeout, limit, force)
        scope._policy = _SUPERVISED
        return scope

    def __repr__(self) -> str:
        state = "cancelled" if self._cancelled and self._state is not _ENDED else self._state
        owner = "" if self._owner is None else f", owned by thread {number_of(self._owner.ident)}"
        return f"<TaskScope ({self._policy}, {state}{owner}) at {id(self):#x}>"

    # Forking.

    def fork(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Thread[T]:
        """Call `fn` on a new virtual thread, with a copy of the caller's context variables.

        At the scope's limit this waits. A child's own fork is queued instead, since children that
        waited for each other's slots would deadlock.
        """
        if self._state is not _OPEN:
            raise self._not_open()
        if not callable(fn):
            raise TypeError(f"fork() needs a function to call, not {fn!r}")
        return self._fork(fn, args, kwargs)

    @atomic
    def _fork(
        self, fn: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Thread[T]:
        host = current_host()
        slots = self._slots
        has_slot = slots is None or self._take_slot(slots, host)

        child: Child[T] = _new(Child)  # This is how `prepare` makes a thread, with our own class.
        child._vthreads_scope = self
        if self._outer_deadline is None:
            alarm = Alarm(self._deadline, self._force)
        else:
            alarm = _NestedAlarm(self._deadline, self._force, self._outer_deadline)
        life = (self, alarm, copy_context(), fn, args, kwargs)
        task = Task(child, _live, life, fn, launch.is_daemon(host.task), next_ident())
        child._vthreads_task = task
        alarm.cover(task)
        pool = pool_for(host.task)
        if len(self._children) >= self._sweep_at:
            self._sweep_at = sweeping.sweep(self._children, lambda child: child.done)
        try:
            self._children[task] = alarm
            if self._state is not _OPEN:
                raise self._not_open()
            if self._cancelled:
                alarm.trigger()
            if slots is None or (has_slot and not self._cancelled):
                pool.submit(task, host)
            else:
                slots.enqueue(partial(self._start_queued, task, pool))
        except BaseException:
            if task.state is TaskState.NEW:  # The block must not wait for a child that cannot run.
                runtime.idents.note_unused()
                _end_unstarted(task, Interrupted())
                if has_slot and slots is not None:
                    slots.release()
            raise
        return child

    def _not_open(self) -> RuntimeError:
        when = "has not been entered" if self._state is _NEW else "has ended"
        return RuntimeError(f"this TaskScope {when}; call fork() inside its with block.")

    def _take_slot(self, slots: Slots, host: Host) -> bool:
        if not self._cancelled:
            if slots.take():
                return True
            if self._encloses(host.task):
                return False
            waiter = Waiter(host, self)
            slots.enqueue(waiter.wake)
            waiter.wait()
        if self._cancelled:
            Waiter(host, self).wait(0.0)  # A pending interrupt ends a loop of forks here.
        return True

    def _encloses(self, task: Task | None) -> bool:
        while task is not None and isinstance(thread := task.thread, Child):
            if thread._vthreads_scope is self:
                return True
            task = thread._vthreads_scope._owner
        return False

    def _start_queued(self, task: Task, pool: Pool) -> bool:
        if self._cancelled:
            runtime.idents.note_unused()
            _end_unstarted(task, Interrupted())
            return False
        try:
            spawn(task, pool)
        except RuntimeError as error:
            self._on_failure(error)
            _end_unstarted(task, error)
            return False
        return True

    # Cancelling.

    @property
    def cancelled(self) -> bool:
        """Whether the children have been told to stop, for whatever reason."""
        return self._cancelled

    def cancel(self) -> None:
        """Interrupt every child, and any that is forked later. The block itself goes on."""
        if not self._cancelled:
            self._interrupt_children()

    @atomic
    def _interrupt_children(self) -> None:
        self._cancelled = True
        for task, alarm in self._children.copy().items():
            alarm.force = self._force
            alarm.trigger()
            task.notify()
        if self._slots is not None:
            self._slots.lift()

    def _expire(self) -> None:
        """An alarm has gone off. Unless the scope triggered it, that was the deadline."""
        if not self._cancelled:
            self._timed_out = True
            self.cancel()

    def _on_failure(self, error: BaseException) -> None:
        if not isinstance(error, Interrupted) and self._policy is not _SUPERVISED:
            self._failures.append(error)
            if self._policy is _ALL or not isinstance(error, Exception):
                self._alarm.trigger()
                self.cancel()

    def _on_success(self, value: object) -> None:
        self._winner.setdefault(None, value)
        self.cancel()

    # The block.

    @atomic
    def __enter__(self) -> Self:
        if self._state is not _NEW:
            raise RuntimeError("this TaskScope has been used; make one for each block.")
        self._owner = current_host().task
        if self._owner.scopes:
            self._outer_deadline = deadline_after(remaining())
        self._alarm.deadline = self._deadline = deadline_after(self._timeout)
        self._alarm.__enter__()
        self._state = _OPEN
        return self

    @atomic
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        stop = error
        try:
            if stop is None:
                try:
                    self._join()
                except BaseException as raised:
                    stop = raised
            if stop is not None:
                if self._alarm.caused(stop):
                    self._expire_block(error is not None)
                self._force |= is_forced(stop)  # Children that compute would hold the owner up.
                self._interrupt_children()
                with Shield():  # A second Ctrl-C still gets through.
                    self._join()
        finally:
            self._state = _ENDED
            self._alarm.__exit__()
        if stop is None and not self._failures and not self._timed_out:
            return
        outcome = self._outcome(stop)
        try:
            if outcome is not error:
                assert outcome is not None
                raise outcome
        finally:
            stop = outcome = None  # Their tracebacks hold this frame.

    def _expire_block(self, cut_short: bool) -> None:
        if self._alarm.deadline == self._deadline and (cut_short or not self._cancelled):
            self._timed_out = True

    def _join(self) -> None:
        children = self._children
        while True:
            if not children:
                self._state = _CLOSING
                if not children:  # Another thread may have forked just now.
                    return
            # The newest tends to end last, so that most of the others need no wait.
            for task in reversed(children.copy()):
                if not task.done:
                    join(task, None, self)
                children.pop(task, None)

    def _outcome(self, stop: BaseException | None) -> BaseException | None:
        """What the block raises, given what stopped the owner."""
        if self._alarm.caused(stop):
            stop = None
        late = None
        if self._timed_out:
            late = TimeoutError(f"the scope timed out after {self._timeout} s")
        if self._policy is _FIRST_SUCCESS:
            return outcomes.of_first_success(stop, self._failures, late, self._cancelled)
        return outcomes.of_all(stop, self._failures, late)

    def result(self) -> Any:
        """After a `first_success` block: what the first child to succeed returned."""
        if self._policy is not _FIRST_SUCCESS:
            raise RuntimeError(
                "only TaskScope.first_success() has a result; ask the threads that fork() returned."
            )
        if self._state is not _ENDED:
            raise RuntimeError("this TaskScope has not ended; call result() after its with block.")
        if self._winner:
            return self._winner[None]
        raise outcomes.group(self._failures) or RuntimeError("no child of this TaskScope succeeded")
