"""Running any `threading.Thread` object as a virtual thread; joining and addressing either kind.

A thread that vthreads has started holds its task in `_vthreads_task`, and the stdlib's own
machinery for starting and joining, which differs in every release, is not used for it. Every field
that vthreads keeps on a thread begins with `_vthreads_`, so that a subclass may use any other name.
"""

import contextlib
import contextvars
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from vthreads import _core
from vthreads._core import (
    Pool,
    Shield,
    Task,
    TaskState,
    Waiter,
    atomic,
    bound_carrier,
    current_host,
    next_ident,
    runtime,
)
from vthreads._cpython.thread_state import set_trace
from vthreads._cpython.threads import INHERITS_CONTEXT, given_context, stdlib
from vthreads._errors import Interrupted, Serialized, interruption, is_forced
from vthreads._gates import kernel_state
from vthreads._os.unpatched import monotonic
from vthreads._sync import waits
from vthreads._sync.lock import deadline_of
from vthreads._threads.inheritance import first_context

STARTED = threading.Event()  # It stands in for each started thread's own, which is a kilobyte.
STARTED.set()
_INTERRUPTED = "_vthreads_interrupted"  # This field notes an interrupt from before the start.
_CONTAINERS = tuple, list, dict  # Testing one of these for truth runs no users' code.
_DONE = TaskState.DONE
_LONGEST_START = 1.0  # The carriers may be held by threads that are waiting for the starter.

# Until this is true, a new thread's first wait could hold the carrier that its starter is on.
are_waits_patched = False

_start_platform = threading.Thread.start
_join_platform = threading.Thread.join
_platform_is_alive = threading.Thread.is_alive
_platform_repr = threading.Thread.__repr__
current_thread = threading.current_thread


def enter(context: contextvars.Context | None) -> None:
    """Begin a virtual thread as `threading` begins one."""
    if stdlib._trace_hook:
        set_trace(stdlib._trace_hook)  # A debugger's own `sys.settrace` would print a warning.
    if stdlib._profile_hook:
        sys.setprofile(stdlib._profile_hook)
    if context is not None:
        _core.use_context(context)


def is_daemon(parent: Task) -> bool:
    """Whether the threads that the current one starts are daemons by default."""
    return parent.daemon if parent.carrier is not None else current_thread().daemon


def report(thread: Any, error: BaseException, handler: Callable[..., object] | None = None) -> None:
    """Tell of a thread's uncaught exception, which is being handled. This never raises."""
    if isinstance(error, Interrupted | Serialized):
        return
    try:
        if handler is not None:
            try:
                handler(thread, error)
            except BaseException:
                thread._invoke_excepthook(thread)
        else:
            thread._invoke_excepthook(thread)
    except BaseException:
        with contextlib.suppress(BaseException):
            traceback.print_exc()


def _run(thread: threading.Thread, context: contextvars.Context | None) -> None:
    try:
        if context is not None or stdlib._trace_hook or stdlib._profile_hook:
            enter(context)
        if thread._vthreads_starter is not None:  # type: ignore[attr-defined]
            _wake_starter(thread)
        thread.run()
    except BaseException as error:
        if hasattr(type(thread), "_vthreads_fail"):
            raise
        report(thread, error)


@atomic
def _wake_starter(thread: Any) -> None:
    starter, thread._vthreads_starter = thread._vthreads_starter, None
    starter.wake()


def start_in_order(thread: Any) -> None:
    """Start a thread, and if it was given no arguments, wait until it has begun.

    `threading` always waits, and programs lean on that without knowing it: a thread whose target is
    `lambda: use(i)` reads `i` before its starter's loop has gone on. The wait would cost a server a
    fifth of its speed or more, but servers pass their threads what they need. One that is bound
    from birth is always waited for, so that its `native_id` is known.
    """
    kernel_state.note_settings()
    args, kwargs = getattr(thread, "_args", ()), getattr(thread, "_kwargs", ())
    is_plain = type(args) in _CONTAINERS and type(kwargs) in _CONTAINERS
    if (is_plain and not (args or kwargs)) or bound_carrier.is_in_effect():
        _start_and_wait(thread)
    else:
        start_virtual(thread)


@atomic
def _start_and_wait(thread: Any) -> None:
    host = current_host()
    # A simulation explores this race, like any other that OS threads usually win.
    may_wait = not host.task.no_preemption and _core.current_director() is None
    if not may_wait or not thread._initialized or thread._ident is not None:
        return start_virtual(thread)
    waiter = thread._vthreads_starter = Waiter(host, "a new thread to begin")
    try:
        start_virtual(thread)
        if host.is_carrier and bound_carrier.cause is None:  # This carrier can run it, if no other.
            task = thread._vthreads_task
            task.joiners.append(waiter)  # A hook may end the thread before it wakes its starter.
            if not task.done:
                waiter.wait_regardless()
        else:
            with Shield():
                waiter.wait(monotonic() + _LONGEST_START)
    except BaseException:
        waiter.claim()
        raise


@atomic
def start_virtual(thread: Any, pool: Pool | None = None, inherit: bool = INHERITS_CONTEXT) -> None:
    if not thread._initialized:
        raise RuntimeError("thread.__init__() not called")
    if thread._ident is not None:
        raise RuntimeError("threads can only be started once")
    context = given_context(thread)
    if context is None:
        context = first_context(inherit)
    target = getattr(thread, "_target", None)
    target = type(thread).run if target is None else target
    task = Task(thread, _run, (thread, context), target, thread._daemonic, next_ident())
    thread._vthreads_task = task
    thread._ident = task.ident
    thread._started = STARTED
    if thread._vthreads_interrupted:
        take_early_interrupt(thread, task)
    try:
        _core.spawn(task, pool)
    except BaseException:
        thread._ident = thread._vthreads_task = None
        thread._started = threading.Event()
        raise


@atomic
def start_platform(thread: threading.Thread) -> None:
    """Call `kernel_state.visit_own_settings` first too, since it binds no thread in a section."""
    kernel_state.visit_own_settings()
    _start_platform(thread)


def take_early_interrupt(thread: threading.Thread, task: Task) -> None:
    if error := vars(thread).pop(_INTERRUPTED, None):
        _interrupt_task(task, error)


def _interrupt_task(task: Task, error: Interrupted | type[Interrupted]) -> None:
    if not is_forced(task.interruption):  # Interrupts merge, and a forced one stays forced.
        task.interrupt(error)


def own_task(thread: threading.Thread) -> Task | None:
    """The task of a thread that vthreads has started."""
    task: Task | None = getattr(thread, "_vthreads_task", None)
    return task


def join(thread: threading.Thread, timeout: float | None = None) -> None:
    # Calls to `own_task` and `done` would double the cost of joining a thread that has ended.
    task: Task | None = getattr(thread, "_vthreads_task", None)
    if task is not None and timeout is None and task.virtual:
        if task.state < _DONE:
            _core.join(task)
        if bound_carrier.cause is not None and task.carrier is not None:
            task.carrier.await_exit()
        return None
    host = current_host()
    if task is None and not host.cooperative:
        return _join_platform(thread, timeout)
    deadline = None if timeout is None else deadline_of(True, max(timeout, 0))
    if task is not None:
        _core.join(task, deadline)
        if task.virtual or not task.done:
            return None
    if task is not None and not host.is_carrier:
        return _join_platform(thread)  # It has only its thread-locals left to free.
    _join_platform(thread, 0)  # This raises the stdlib's errors.
    waits.poll_until(lambda: not _platform_is_alive(thread), thread, deadline)
    return None


def is_alive(thread: threading.Thread) -> bool:
    task = own_task(thread)
    return not task.done if task is not None and task.virtual else _platform_is_alive(thread)


def native_id(thread: threading.Thread) -> int | None:
    """Without gates, a virtual thread has its carrier's."""
    task = own_task(thread)
    if task is None or not task.virtual:
        return thread._native_id  # type: ignore[attr-defined, no-any-return]
    return (
        kernel_state.native_id_of(task)
        or (_core.carrier_of(task) or runtime.carriers()[0]).native_id
    )


def describe(thread: threading.Thread) -> str:
    task = own_task(thread)
    if task is None or not task.virtual:
        return _platform_repr(thread)
    status = ("stopped" if task.done else "started") + (" daemon" if task.daemon else "")
    return f"<{type(thread).__name__}({thread._name}, {status} {task.ident})>"  # type: ignore[attr-defined]


def _task_of(thread: threading.Thread) -> Task | None:
    if not isinstance(thread, threading.Thread):
        raise TypeError(f"expected a Thread, not {thread!r}")
    ident = thread.ident  # This is read first, since `start` gives a thread its task first.
    task = own_task(thread)
    if task is not None or ident is None or not thread.is_alive():
        return task
    return runtime.find(ident) or _core.task_of_platform_thread(thread, ident)


@atomic
def interrupt(thread: threading.Thread, force: bool = False) -> None:
    """Raise `Interrupted` in `thread`, once, from its current or next call that must wait.

    With `force`, a virtual thread's Python computation is stopped too.
    """
    task = _task_of(thread)
    if task is None:
        # Leave a note for `start`. If that is under way, whoever takes the note acts on it.
        if not is_forced(vars(thread).get(_INTERRUPTED)):
            vars(thread)[_INTERRUPTED] = interruption(force)
        if (task := _task_of(thread)) is not None:
            take_early_interrupt(thread, task)
    else:
        _interrupt_task(task, interruption(force))


def unpark(thread: threading.Thread) -> None:
    """Give a started thread its one permit, ending its current or next `park`."""
    task = _task_of(thread)
    if task is not None:
        waits.unpark(task)
