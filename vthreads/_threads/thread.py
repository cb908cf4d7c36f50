"""`vthreads.Thread`, and the builders and factories that make one."""

import concurrent.futures
import contextvars
import copy
import enum
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from vthreads._core import (
    Pool,
    Shield,
    Task,
    TaskState,
    atomic,
    current_host,
    join,
    number_of,
    thread_exits,
)
from vthreads._cpython.threads import INHERITS_CONTEXT, LAZY_FIELDS, STARTED_EVENT, stdlib
from vthreads._gates import kernel_state
from vthreads._os.unpatched import get_ident
from vthreads._sync import waits
from vthreads._sync.coroutines import wait_for_thread
from vthreads._sync.futures import ParkingFuture
from vthreads._sync.lock import BaseLock
from vthreads._threads import launch, light_init
from vthreads._threads.inheritance import first_context
from vthreads._threads.scheduler import Scheduler

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_DONE = TaskState.DONE
Handler = Callable[["Thread[Any]", BaseException], object]


class ThreadState(enum.Enum):
    """What a thread is doing, in Java's terms."""

    NEW = "new"
    RUNNABLE = "runnable"
    BLOCKED = "blocked"  # It is waiting for a lock.
    WAITING = "waiting"
    TIMED_WAITING = "timed waiting"
    TERMINATED = "terminated"


def state_of(task: Task | None) -> ThreadState:
    if task is None:
        return ThreadState.NEW
    waiter = task.waiter
    if task.done:
        return ThreadState.TERMINATED
    if waiter is None or not waiter.is_pending:
        return ThreadState.RUNNABLE
    if issubclass(type(waiter.on), BaseLock):
        return ThreadState.BLOCKED
    timed = getattr(waiter, "deadline", None) is not None
    return ThreadState.TIMED_WAITING if timed else ThreadState.WAITING


class _Derived(Generic[T]):
    """An attribute that is worked out when it is read. Unlike a property, it can be assigned."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read = read

    @overload
    def __get__(self, thread: None, owner: object = None) -> Self: ...

    @overload
    def __get__(self, thread: object, owner: object = None) -> T: ...

    def __get__(self, thread: object, owner: object = None) -> T | Self:
        return self if thread is None else self._read(thread)


def _started_event(thread: threading.Thread) -> object:
    return launch.STARTED if thread.ident is not None else STARTED_EVENT.__get__(thread)


class Thread(threading.Thread, Generic[T_co]):
    """A `threading.Thread` with a result, a state and interrupts. It is virtual by default."""

    __module__ = "vthreads"

    # `spawn` skips `__init__`, which costs more than all the rest of a short thread's life.
    _initialized = _Derived(lambda self: self._vthreads_task is not None)
    _started = _Derived(_started_event)
    _name = _Derived(lambda self: f"VirtualThread-{number_of(self._vthreads_task.ident)}")
    _daemonic = _Derived(lambda self: self._vthreads_task.daemon)
    _ident = _Derived(lambda self: self._vthreads_task.ident)
    _stderr = None
    _target: Callable[..., T_co] | None = None
    _args: Iterable[object] = ()
    _kwargs: Mapping[str, object] = {}

    _vthreads_task: Task | None = None
    _vthreads_interrupted = False
    _vthreads_in_order = False  # A builder's threads need not keep `threading`'s order.
    _vthreads_starter = None
    _vthreads_value: object = None
    _vthreads_error: BaseException | None = None
    _vthreads_handler: Handler | None = None
    _vthreads_virtual = True
    _vthreads_pool: Pool | None = None
    _vthreads_inherit = INHERITS_CONTEXT

    is_virtual: _Derived[bool] = _Derived(lambda self: self._vthreads_virtual)
    state = _Derived(lambda self: state_of(self._vthreads_task))

    def __init__(
        self,
        group: None = None,
        target: Callable[..., T_co] | None = None,
        name: str | None = None,
        args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        daemon: bool | None = None,
        **options: object,
    ) -> None:
        super().__init__(group, target, name, args, kwargs, daemon=daemon, **options)
        self._vthreads_in_order = launch.are_waits_patched

    @staticmethod
    def of_virtual() -> "Builder":
        """A builder of virtual threads."""
        return Builder(True)

    @staticmethod
    def of_platform() -> "Builder":
        """A builder of OS threads that have results and can be interrupted."""
        return Builder(False)

    ofVirtual = of_virtual  # noqa: N815
    ofPlatform = of_platform  # noqa: N815

    def start(self) -> None:
        if self._vthreads_in_order:
            launch.start_in_order(self)
        elif self._vthreads_virtual:
            kernel_state.note_settings()
            launch.start_virtual(self, self._vthreads_pool, self._vthreads_inherit)
        else:
            kernel_state.visit_own_settings()
            _start_platform(self)

    def _bootstrap_inner(self) -> None:
        """The life of a platform thread."""
        task = self._vthreads_task
        assert task is not None
        task.ident = get_ident()
        current_host().run_interruptibly(task)
        run, context = self.run, vars(self).pop("_vthreads_context")

        # `threading` waits for a lock before and after `run`, where an interrupt must not come.
        shield = Shield()
        shield.__enter__()

        def run_and_report() -> None:
            del self.run
            try:
                try:
                    shield.__exit__()
                    context.run(run)
                finally:
                    shield.__enter__()
            except BaseException as error:
                self._vthreads_fail(error)

        self.run = run_and_report  # type: ignore[method-assign]
        try:
            stdlib.Thread._bootstrap_inner(self)
        finally:
            task.finish()
            thread_exits.begin()

    def run(self) -> None:
        target, args, kwargs = self._target, self._args, self._kwargs
        self._args, self._kwargs = Thread._args, Thread._kwargs
        try:
            if target is not None:
                self._vthreads_value = target(*args, **kwargs)
        finally:
            self._target = None

    def _vthreads_fail(self, error: BaseException) -> None:
        self._vthreads_error = error
        launch.report(self, error, self._vthreads_handler)

    join = launch.join
    is_alive = launch.is_alive
    __repr__ = launch.describe
    native_id = property(launch.native_id)

    def result(self, timeout: float | None = None) -> T_co:
        """Wait for the thread to end. Return or raise what its function did."""
        task = self._vthreads_task
        if task is None:
            raise RuntimeError("cannot wait for the result of a thread before it is started")
        if task.state < _DONE:  # Two calls, to `done` and `cast`, would double this method's cost.
            join(task, waits.deadline_after(timeout))
            if not task.done:
                raise TimeoutError(f"{self.name} has not ended after {timeout} s")
        if self._vthreads_error is not None:
            raise self._vthreads_error
        return self._vthreads_value  # type: ignore[return-value]

    def interrupt(self, force: bool = False) -> None:
        """Raise `Interrupted` in the thread, once, from its current or next call that must wait.

        With `force`, a virtual thread's Python computation is stopped too.
        """
        launch.interrupt(self, force)

    def future(self) -> concurrent.futures.Future[T_co]:
        """A future of this thread's outcome. It counts as running, so it cannot be cancelled."""
        return _future_of(self)

    def __await__(self) -> Generator[object, None, T_co]:
        """As `result`, in asyncio. Cancelling the await interrupts the thread, and waits for it."""
        if self._vthreads_task is None or not self._vthreads_task.done:
            interrupt = functools.partial(launch.interrupt, self)
            yield from wait_for_thread(_future_of(self), interrupt).__await__()
        return self.result()


for _field in LAZY_FIELDS.keys() - vars(Thread).keys():
    setattr(Thread, _field, LAZY_FIELDS[_field])


@atomic
def _future_of(thread: Thread[T]) -> concurrent.futures.Future[T]:
    task = thread._vthreads_task
    if task is None:
        raise RuntimeError("cannot wait for the result of a thread before it is started")
    made: ParkingFuture[T] = ParkingFuture()
    made.set_running_or_notify_cancel()
    future: ParkingFuture[T] = vars(thread).setdefault("_vthreads_future", made)
    if future is made and task.done:
        _settle(future, thread, task)
    elif future is made:
        # The future's callbacks are users' code, which needs a thread to run on.
        try:
            helper = Builder(True).name("vthreads-future").daemon(task.daemon)
            helper.start(_settle, future, thread, task)
        except BaseException:
            del vars(thread)["_vthreads_future"]
            raise
    return future


def _settle(future: concurrent.futures.Future[T], thread: Thread[T], task: Task) -> None:
    with Shield():
        join(task)
    try:
        value = thread.result()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(value)


@atomic
def _start_platform(thread: Thread[object]) -> None:
    if thread._vthreads_task is not None:
        raise RuntimeError("threads can only be started once")
    task = thread._vthreads_task = Task.of_platform(0, thread, thread.daemon)
    launch.take_early_interrupt(thread, task)
    context = first_context(thread._vthreads_inherit) or contextvars.Context()
    vars(thread)["_vthreads_context"] = context
    try:
        launch.start_platform(thread)
    except BaseException:
        # An exception may also come while `threading` waits for a thread that has begun.
        if thread not in stdlib._limbo and thread.ident is None:
            del thread._vthreads_task
        raise


class Factory(Protocol):
    def __call__(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Thread[T]:
        """Make an unstarted thread."""


def _require(valid: bool, what: str, value: object) -> None:
    if not valid:
        raise TypeError(f"{what}, not {value!r}")


class Builder:
    """From `Thread.of_virtual()` or `of_platform()`. Each setting changes it and returns it."""

    def __init__(self, virtual: bool) -> None:
        self._virtual = virtual
        self._name: str | None = None
        self._numbers: Iterator[int] | None = None
        self._daemon: bool | None = None
        self._handler: Handler | None = None
        self._inherit = INHERITS_CONTEXT
        self._scheduler: Scheduler | None = None

    def name(self, name: str, start: int | None = None) -> Self:
        """Name each thread `name`; with `start`, followed by a number that counts from there."""
        _require(isinstance(name, str), "a thread's name must be a str", name)
        _require(start is None or isinstance(start, int), "start must be a whole number", start)
        if start is not None and start < 0:
            raise ValueError(f"start is {start}; it must not be negative")
        self._name = name
        self._numbers = None if start is None else itertools.count(start)
        return self

    def daemon(self, daemon: bool = True) -> Self:
        self._daemon = bool(daemon)
        return self

    def uncaught_exception_handler(self, handler: Handler) -> Self:
        """Call `handler(thread, exception)` in place of `threading.excepthook`."""
        _require(callable(handler), "the handler must be callable", handler)
        self._handler = handler
        return self

    def inherit_context(self, inherit: bool = True) -> Self:
        """Whether a thread begins with a copy of its starter's context variables."""
        self._inherit = bool(inherit)
        return self

    def scheduler(self, scheduler: Scheduler) -> Self:
        _require(isinstance(scheduler, Scheduler), "expected a vthreads.Scheduler", scheduler)
        if not self._virtual:
            raise ValueError("a platform thread has no scheduler; use Thread.of_virtual()")
        self._scheduler = scheduler
        return self

    def unstarted(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Thread[T]:
        _require(callable(fn), "a thread needs a function to call", fn)
        name = self._name if self._numbers is None else f"{self._name}{next(self._numbers)}"
        thread: Thread[T] = object.__new__(Thread)
        light_init.init(thread, None, fn, name, args, kwargs, daemon=self._daemon)
        thread._vthreads_virtual = self._virtual
        thread._vthreads_handler = self._handler
        thread._vthreads_inherit = self._inherit
        if self._scheduler is not None:
            thread._vthreads_pool = self._scheduler._pool
        return thread

    def start(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Thread[T]:
        thread = self.unstarted(fn, *args, **kwargs)
        thread.start()
        return thread

    def factory(self) -> Factory:
        """A snapshot of this builder, with its own counter, that any thread may call."""
        snapshot = copy.copy(self)
        if self._numbers is not None:
            number = next(self._numbers)
            self._numbers, snapshot._numbers = itertools.count(number), itertools.count(number)
        return snapshot.unstarted
