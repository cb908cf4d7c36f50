"""`VirtualThreadExecutor`: a `concurrent.futures.Executor` with a new thread for each task.

A task that waits for a slot is only a future in a queue. There is no lock: `submit` lists a future
and then reads `_closed`, and `shutdown` sets `_closed` and then reads the list.
"""

import concurrent.futures
import threading
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import ParamSpec, TypeVar

from vthreads._concurrent.futures import Future, Unfinished
from vthreads._concurrent.slots import Slots, check_count
from vthreads._core import Pool, atomic, current_task, pool_for, spawn, sweeping
from vthreads._threads import launch
from vthreads._threads.inheritance import first_context
from vthreads._threads.spawning import prepare

P = ParamSpec("P")
T = TypeVar("T")
ThreadFactory = Callable[[Callable[[], None]], threading.Thread]


class VirtualThreadExecutor(concurrent.futures.Executor):
    """Runs each task on a thread of its own, at most `max_concurrency` of them at once.

    `thread_factory(fn)` returns an unstarted thread; a builder's `factory()` is one.
    """

    __module__ = "vthreads"

    def __init__(
        self, max_concurrency: int | None = None, thread_factory: ThreadFactory | None = None
    ) -> None:
        check_count("max_concurrency", max_concurrency, least=1)
        if thread_factory is not None and not callable(thread_factory):
            raise TypeError(
                f"thread_factory is {thread_factory!r}; give a function that returns an unstarted"
                " thread, such as Thread.of_virtual().factory()."
            )
        self._slots = None if max_concurrency is None else Slots(max_concurrency)
        self._factory = thread_factory
        self._closed = False
        self._unfinished: dict[Unfinished, None] = {}
        self._threads: dict[threading.Thread, None] = {}  # It is swept whenever it has doubled.
        self._sweep_at = sweeping.FIRST_SWEEP

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        """Have `fn` called on a new thread, and return its future. This never waits."""
        future: Future[T] = Future((fn, args, kwargs))
        context = copy_context() if self._factory else first_context() or Context()
        self._accept(future, fn, context)
        return future

    @atomic
    def _accept(self, future: Future[T], fn: object, context: Context) -> None:
        try:
            self._unfinished[future] = None
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            pool = pool_for(current_task())
            if self._slots is None:
                self._start(future, fn, context, pool)
            else:
                self._slots.enqueue(partial(self._start_queued, future, context, pool))
        except BaseException:
            if future.cancel():
                self._unfinished.pop(future, None)
            raise

    def _start(self, future: Future[T], fn: object, context: Context, pool: Pool) -> None:
        if self._factory is not None:
            factory, run = self._factory, partial(self._run, future)
            context.run(lambda: factory(run).start())  # It inherits from the submitter.
            return
        _, task = prepare(self._run, (future,), None, context)
        task.target = fn  # A pin is blamed on this, and not on every executor's tasks.
        task.daemon = False  # Exit waits for it, as for a `ThreadPoolExecutor`'s task.
        spawn(task, None if pool.closed else pool)

    def _start_queued(self, future: Future[T], context: Context, pool: Pool) -> bool:
        for fn, _, _ in future._call.copy():  # It is empty if the future was cancelled.
            try:
                self._start(future, fn, context, pool)
                return True
            except Exception as error:
                if future._take_call() is not None:
                    future.set_exception(error)
        self._unfinished.pop(future, None)
        return False

    def _run(self, future: Future[T]) -> None:
        try:
            self._record_thread(launch.current_thread())
            call = future._take_call()
            if call is not None:
                try:
                    value = call[0](*call[1], **call[2])
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(value)
        finally:
            self._unfinished.pop(future, None)
            del future  # An error's traceback holds this frame, which would make a cycle.
            if self._slots is not None:
                self._slots.release()

    def _record_thread(self, thread: threading.Thread) -> None:
        threads = self._threads
        if len(threads) >= self._sweep_at:
            self._sweep_at = sweeping.sweep(threads, lambda other: not other.is_alive())
        threads[thread] = None

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. With `cancel_futures`, drop those that have not started."""
        self._closed = True
        unfinished = self._unfinished.copy()
        if cancel_futures:
            # Cancel the newest first, so that a slot which comes free starts none of them.
            for future in reversed(unfinished):
                future.cancel()
        if wait:
            if launch.current_thread() in self._threads:
                raise RuntimeError("a task cannot wait for its own executor; pass wait=False.")
            for future in reversed(unfinished):
                future._wait()
            for thread in self._threads.copy():
                thread.join()
                self._threads.pop(thread, None)
