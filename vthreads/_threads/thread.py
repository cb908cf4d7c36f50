"""`vthreads.Thread`, and the calls that make and address threads."""

import contextvars
import enum
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from vthreads._core.compensation import blocking
from vthreads._core.host import Host, current_task, hosts, platform_host
from vthreads._core.pool import Pool
from vthreads._core.runtime import next_ident, number_of, runtime
from vthreads._core.task import Task
from vthreads._os.native import get_ident
from vthreads._sync import waits
from vthreads._sync.lock import Mutex
from vthreads._threads import launch, light_init
from vthreads._threads.launch import INHERITS_CONTEXT, stdlib

if TYPE_CHECKING:
    from vthreads._threads.builder import Builder

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Handler = Callable[["Thread[Any]", BaseException], object]


class ThreadState(enum.Enum):
    """What a thread is doing, in Java's terms."""

    NEW = "new"
    RUNNABLE = "runnable"
    BLOCKED = "blocked"  # waiting for a lock
    WAITING = "waiting"
    TIMED_WAITING = "timed waiting"
    TERMINATED = "terminated"


def state_of(task: Task) -> ThreadState:
    waiter = task.waiter
    if task.done:
        return ThreadState.TERMINATED
    if waiter is None or not waiter.ticket:
        return ThreadState.RUNNABLE
    if isinstance(waiter.on, Mutex):
        return ThreadState.BLOCKED
    timed = getattr(waiter, "deadline", None) is not None
    return ThreadState.TIMED_WAITING if timed else ThreadState.WAITING


class _FromTask:
    """A field of `threading.Thread` that `spawn` leaves out, to be worked out when it is read."""

    def __init__(self, read: Callable[[Task], object]) -> None:
        self._read = read

    def __get__(self, thread: Any, owner: object = None) -> Any:
        return self if thread is None else self._read(thread._vthreads_task)


class _Started:
    """`_started`, for a thread that neither `__init__` nor `start` has given one."""

    def __get__(self, thread: Any, owner: object = None) -> Any:
        if thread is None or thread._ident is not None:
            return launch.STARTED
        return light_init.FIELDS["_started"].__get__(thread)


class Thread(threading.Thread, Generic[T_co]):
    """A `threading.Thread` with a result, a state and interrupts. It is virtual by default."""

    __module__ = "vthreads"

    # `spawn` skips `__init__`, which costs more than all the rest of a short thread's life.
    _initialized = _FromTask(lambda task: task is not None)
    _started = _Started()
    _name = _FromTask(lambda task: f"VirtualThread-{number_of(task.ident)}")
    _daemonic = _FromTask(lambda task: task.daemon)
    _ident = _FromTask(lambda task: task.ident)
    _stderr = _target = None
    _args: Any = ()
    _kwargs: Any = None

    _vthreads_task: Task | None = None
    _vthreads_interrupted = False
    _vthreads_reports = True
    _value: Any = None
    _error: BaseException | None = None
    _handler: Handler | None = None
    _virtual = True
    _pool: Pool | None = None
    _inherit = INHERITS_CONTEXT
    _builder: Any  # the class, which is defined after this one

    def __init__(
        self,
        group: None = None,
        target: Callable[..., T_co] | None = None,
        name: str | None = None,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(group, target, name, args, kwargs, **options)

    @staticmethod
    def of_virtual() -> "Builder":
        """A builder of virtual threads."""
        return Thread._builder(True)  # type: ignore[no-any-return]

    @staticmethod
    def of_platform() -> "Builder":
        """A builder of OS threads that have results and can be interrupted."""
        return Thread._builder(False)  # type: ignore[no-any-return]

    ofVirtual = of_virtual  # noqa: N815
    ofPlatform = of_platform  # noqa: N815

    def start(self) -> None:
        if self._virtual:
            launch.start_virtual(self, self._pool, self._inherit)
            return
        if self._started.is_set():
            raise RuntimeError("threads can only be started once")
        task = self._vthreads_task = Task(self, None, (), None, self.daemon, 0)
        launch.take_note(self, task)
        self._start_context = contextvars.copy_context() if self._inherit else contextvars.Context()
        try:
            launch.start_platform(self)
        except Exception:
            del self._vthreads_task
            raise

    def _bootstrap_inner(self) -> None:
        """The life of a platform thread."""
        task = self._vthreads_task
        assert task is not None
        task.ident = get_ident()
        host = hosts[task.ident]
        host.task, host.parks = task, 1
        run, context = self.run, vars(self).pop("_start_context")

        def run_and_report() -> None:
            del self.run
            try:
                context.run(run)
            except BaseException as error:
                self._fail(error)

        self.run = run_and_report  # type: ignore[method-assign]
        try:
            stdlib.Thread._bootstrap_inner(self)
        finally:
            task.thread = None
            task.finish()

    def run(self) -> None:
        target, args, kwargs = self._target, self._args, self._kwargs
        self._args = self._kwargs = None
        try:
            if target is not None:
                self._value = target(*args, **kwargs)
        finally:
            self._target = None

    def _fail(self, error: BaseException) -> None:
        self._error = error
        launch.report(self, error, self._handler)

    join = launch.join
    is_alive = launch.is_alive
    __repr__ = launch.describe
    native_id = property(launch.native_id)

    def result(self, timeout: float | None = None) -> T_co:
        """Wait for the thread to end. Return or raise what its function did."""
        task = self._vthreads_task
        if task is None:
            raise RuntimeError("cannot wait for the result of a thread before it is started")
        if not task.done:
            waits.join(task, waits.deadline_after(timeout))
            if not task.done:
                raise TimeoutError(f"{self.name} has not ended after {timeout} s")
        if self._error is not None:
            raise self._error
        value: T_co = self._value
        return value

    def interrupt(self) -> None:
        """Raise `Interrupted` in the thread, once, from its current or next call that must wait."""
        interrupt(self)

    @property
    def is_virtual(self) -> bool:
        return self._virtual

    @property
    def state(self) -> ThreadState:
        task = self._vthreads_task
        return ThreadState.NEW if task is None else state_of(task)


for _field in light_init.FIELDS.keys() - vars(Thread).keys():
    setattr(Thread, _field, light_init.FIELDS[_field])
_new = object.__new__


def _run_hooked(context: contextvars.Context | None, fn: Any, args: Any, kwargs: Any) -> Any:
    launch.enter(context)
    return fn(*args, **kwargs)


def prepare(
    host: Host, fn: Callable[..., T], args: Any, kwargs: Any, context: contextvars.Context | None
) -> tuple[Thread[T], Task]:
    """Make a virtual thread at the least cost. It counts as started, so submit its task next."""
    parent = host.task
    daemon = parent.daemon if parent.carrier is not None else threading.current_thread().daemon
    thread = _new(Thread)
    if context is not None or stdlib._trace_hook or stdlib._profile_hook:
        thread._target = fn  # type: ignore[assignment]
        fn, args, kwargs = _run_hooked, (context, fn, args, kwargs or {}), None
    task = thread._vthreads_task = Task(thread, fn, args, kwargs, daemon, next_ident())
    return thread, task


_run_hooked.runs_thread = True  # type: ignore[attr-defined]


def spawn(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Thread[T]:
    """Start a virtual thread that calls `fn`."""
    if not callable(fn):
        raise TypeError(f"spawn() needs a function to call, not {fn!r}")
    host = hosts[get_ident()]
    context = contextvars.copy_context() if INHERITS_CONTEXT else None
    thread, task = prepare(host, fn, args, kwargs, context)
    launch.pool_for(host).submit(task, host)
    return thread


def is_virtual() -> bool:
    """Whether the current thread is virtual."""
    return current_task().virtual


def _task_of(thread: threading.Thread) -> Task | None:
    if not isinstance(thread, threading.Thread):
        raise TypeError(f"expected a Thread, not {thread!r}")
    ident = thread.ident  # first, since `start` gives a thread its task before its ident
    task: Task | None = getattr(thread, "_vthreads_task", None)
    if task is not None or ident is None or not thread.is_alive():
        return task
    return runtime.find(ident) or hosts.setdefault(ident, platform_host(ident)).task


def interrupt(thread: threading.Thread) -> None:
    """Raise `Interrupted` in `thread`, once, from its current or next call that must wait."""
    task = _task_of(thread)
    if task is None:
        # Leave a note for `start`. If that is under way, whoever takes the note acts on it.
        vars(thread)["_vthreads_interrupted"] = True
        if (task := _task_of(thread)) is not None:
            launch.take_note(thread, task)
    else:
        task.interrupt()


def unpark(thread: threading.Thread) -> None:
    """Give a started thread its one permit, ending its current or next `park`."""
    task = _task_of(thread)
    if task is not None:
        waits.unpark(task)


def offload(fn: Callable[P, T], /) -> Callable[P, T]:
    """A decorator: each call of `fn` is made through `blocking`."""
    if not callable(fn):
        raise TypeError(f"offload() needs a function to wrap, not {fn!r}")

    @functools.wraps(fn)
    def offloaded(*args: P.args, **kwargs: P.kwargs) -> T:
        return blocking(fn, *args, **kwargs)

    return offloaded
