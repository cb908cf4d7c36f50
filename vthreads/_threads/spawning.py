"""Starting virtual threads at the least cost, without `Thread.__init__`; and `offload`."""

import contextvars
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from vthreads import _core
from vthreads._core import Task, blocking, current_task, next_ident
from vthreads._cpython.threads import INHERITS_CONTEXT, stdlib
from vthreads._threads import launch
from vthreads._threads.inheritance import always_inherited, first_context
from vthreads._threads.thread import Thread

P = ParamSpec("P")
T = TypeVar("T")
_new = object.__new__


def _run_with(
    context: contextvars.Context | None,
    fn: Callable[..., T],
    args: tuple[object, ...],
    kwargs: dict[str, object] | None,
) -> T:
    launch.enter(context)
    return fn(*args, **kwargs) if kwargs else fn(*args)


def prepare(
    fn: Callable[..., T],
    args: tuple[object, ...],
    kwargs: dict[str, object] | None,
    context: contextvars.Context | None,
) -> tuple[Thread[T], Task]:
    """Make a virtual thread. It counts as started, so spawn its task next."""
    thread, target = _new(Thread), fn
    if kwargs or context is not None or stdlib._trace_hook or stdlib._profile_hook:
        fn, args = _run_with, (context, fn, args, kwargs)
    daemon = launch.is_daemon(current_task())
    task = thread._vthreads_task = Task(thread, fn, args, target, daemon, next_ident())
    return thread, task


def spawn(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Thread[T]:
    """Start a virtual thread that calls `fn`."""
    if not callable(fn):
        raise TypeError(f"spawn() needs a function to call, not {fn!r}")
    context = first_context() if INHERITS_CONTEXT or always_inherited else None
    thread, task = prepare(fn, args, kwargs, context)
    _core.spawn(task)
    return thread


def is_virtual() -> bool:
    """Whether the current thread is virtual."""
    return current_task().virtual


def offload(fn: Callable[P, T], /) -> Callable[P, T]:
    """A decorator: each call of `fn` is made through `blocking`."""
    if not callable(fn):
        raise TypeError(f"offload() needs a function to wrap, not {fn!r}")

    @functools.wraps(fn)
    def offloaded(*args: P.args, **kwargs: P.kwargs) -> T:
        return blocking(fn, *args, **kwargs)

    return offloaded
