"""`parallel_map`: `map` with a window of calls in progress.

It is no `TaskScope`, since a suspended generator must leave no alarm on its consumer. The input is
read on the consumer's thread, so iterators that belong to a thread, such as cursors, work.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import copy_context
from typing import Generic, TypeVar

from vthreads._concurrent.slots import check_count
from vthreads._core import Shield, Task, atomic, current_task, join, spawn
from vthreads._errors import Interrupted, interruption
from vthreads._threads.spawning import prepare
from vthreads._threads.thread import Thread

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_LIMIT = 256


def parallel_map(
    fn: Callable[[T], R], /, items: Iterable[T], limit: int | None = None
) -> Generator[R, None, None]:
    """Yield `fn(item)` for each item, in order, with each call on a virtual thread of its own.

    At most `limit` items (by default 256) are taken ahead of the consumer. An error, from `fn` or
    from `items`, is raised in its turn. Closing or dropping the iterator interrupts the calls in
    progress, and waits for them.
    """
    if not callable(fn):
        raise TypeError(f"parallel_map() needs a function to call, not {fn!r}")
    check_count("limit", limit, least=1)
    return _results(_Window(fn, iter(items), limit or DEFAULT_LIMIT))


def _results(window: "_Window[T, R]") -> Generator[R, None, None]:
    force = False
    try:
        while window.fill():
            yield window.take()
    except Interrupted as interrupt:
        force = interrupt._forced  # Calls that compute would hold the consumer up.
        raise
    finally:
        window.stop(force)


def _keep(thread: object, error: BaseException) -> None:
    """A call's failure is raised to the consumer, and not printed."""


class _Window(Generic[T, R]):
    def __init__(self, fn: Callable[[T], R], items: Iterator[T], limit: int) -> None:
        self._fn = fn
        self._items: Iterator[T] | None = items
        self._input_error: Exception | None = None
        self._limit = limit
        self._calls: deque[tuple[Thread[R], Task]] = deque()
        self._stopped = False

    def fill(self) -> bool:
        """Start more calls. Return whether a result is still to come."""
        calls = self._calls
        while self._items is not None and len(calls) < self._limit:
            try:
                item = next(self._items)
            except StopIteration:
                self._items = None
            except Exception as error:
                self._items, self._input_error = None, error
            else:
                self._start(item)
                if calls[0][1].done:
                    break  # Slow input must not hold up a result that is ready.
        if not calls and self._input_error is not None:
            try:
                raise self._input_error
            finally:
                self._input_error = None  # Its traceback holds this frame.
        return bool(calls)

    @atomic
    def _start(self, item: T) -> None:
        thread, task = prepare(self._call, (item,), None, copy_context())
        task.target = self._fn  # A pin is blamed on this.
        thread._vthreads_handler = _keep
        task.daemon = True  # An iterator that is never finished must not hold up the exit.
        spawn(task)
        self._calls.append((thread, task))

    def _call(self, item: T) -> R:
        if self._stopped:
            raise Interrupted
        return self._fn(item)

    def take(self) -> R:
        join(self._calls[0][1])
        return self._calls.popleft()[0].result()

    @atomic
    def stop(self, force: bool) -> None:
        self._stopped = True
        me = current_task()  # One of the calls may have dropped the iterator, and so be here.
        others = [task for _, task in self._calls if task is not me]
        self._calls.clear()
        for task in others:
            task.interrupt(interruption(force))
        with Shield():
            for task in reversed(others):
                join(task)
