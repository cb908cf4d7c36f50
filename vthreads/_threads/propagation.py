"""Passing one context variable to all work that a thread starts, even on OS threads.

Virtual threads get it through `inheritance`. This adds the stdlib's own threads and its executor.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from vthreads._cpython.patching import rebind
from vthreads._cpython.threads import given_context
from vthreads._threads import inheritance

T = TypeVar("T")


def propagate(variable: ContextVar[Any]) -> None:
    """Call it once for each variable, which must have a default."""
    if not inheritance.always_inherited:
        rebind(threading.Thread, "_bootstrap", _Bootstrap(vars(threading.Thread)["_bootstrap"]))
    inheritance.always_inherited.append(variable)
    rebind(ThreadPoolExecutor, "submit", _passing(variable, ThreadPoolExecutor.submit))


class _Bootstrap:
    """`Thread._bootstrap`, the body of an OS thread, which is looked up by the thread's starter.

    Wrapping `Thread.start` would not do, since `patch_all` may replace that afterwards.
    """

    def __init__(self, original: Callable[..., None]) -> None:
        self._original = original

    def __get__(self, thread: threading.Thread | None, owner: object = None) -> Callable[..., None]:
        if thread is None:
            return self._original
        if (given := given_context(thread)) is not None:  # From 3.14 `run` is called in this.
            inheritance.hand_down(given)
        elif (first := inheritance.first_context(inherit=False)) is not None:
            return functools.partial(first.run, self._original, thread)
        return functools.partial(self._original, thread)


def _passing(
    variable: ContextVar[object], submit: Callable[..., Future[T]]
) -> Callable[..., Future[T]]:
    """An executor's thread outlives the task that started it, so each task brings its own value."""

    def call_with(value: object, fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        token = variable.set(value)
        try:
            return fn(*args, **kwargs)
        finally:
            variable.reset(token)

    @functools.wraps(submit)
    def submit_with_value(
        self: ThreadPoolExecutor, fn: Callable[..., T], /, *args: object, **kwargs: object
    ) -> Future[T]:
        if type(self).__name__ == "InterpreterPoolExecutor":  # It pickles its tasks.
            return submit(self, fn, *args, **kwargs)
        return submit(self, functools.partial(call_with, variable.get(), fn), *args, **kwargs)

    return submit_with_value
