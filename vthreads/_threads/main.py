"""`run` and `to_thread` wait for one virtual thread; `on_main` borrows the thread in `run`."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

from vthreads import _core
from vthreads._core import (
    Alarm,
    Shield,
    Task,
    TaskState,
    Waiter,
    WaitKind,
    atomic,
    atomic_step,
    current_host,
    lifecycle,
)
from vthreads._errors import Interrupted, interruption, is_forced
from vthreads._sync.lock import Lock
from vthreads._threads.inheritance import first_context
from vthreads._threads.launch import current_thread
from vthreads._threads.spawning import prepare

P = ParamSpec("P")
T = TypeVar("T", covariant=True)
_main_thread = threading.main_thread


class _Request(Generic[T]):
    """One call that a thread has asked the main thread to make."""

    value: T

    def __init__(self, fn: Callable[[], T]) -> None:
        self._fn = fn
        self._context = contextvars.copy_context()
        self.error: BaseException | None = None
        self.waiter = Waiter(current_host(), WaitKind.MAIN_THREAD)

    @atomic_step
    def serve(self) -> None:
        try:
            self.value = self._context.run(self._fn)
        except KeyboardInterrupt:
            self.error = RuntimeError("Ctrl-C stopped the call on the main thread")
            raise
        except BaseException as error:
            self.error = error
        finally:
            self.waiter.release()


_NOT_WAITING = "on_main() needs the main thread to be waiting in vthreads.run()"
_mutex = Lock()  # It guards the two below.
_requests: deque[_Request[object]] = deque()
# Each `run` in progress on the main thread has an alarm here, which ends its wait for a request.
_doorbells: list[Alarm] = []


@atomic
def _next_request(task: Task) -> _Request[object] | None:
    """Wait for a request, or for the end of `task`."""
    with Alarm(None) as doorbell:
        with _mutex:
            _doorbells[-1] = doorbell
            if _requests:
                return _requests.popleft()
        try:
            _core.join(task)
        except Interrupted as interrupt:
            if not doorbell.caused(interrupt):
                raise
    return None


@atomic_step
def _serve_until_done(task: Task) -> None:
    while not task.done:
        request = _next_request(task)
        if request is not None:
            request.serve()


@atomic
def _open_for_requests() -> None:
    with _mutex:
        _doorbells.append(Alarm(None))


@atomic
def _close_for_requests() -> None:
    with _mutex:
        _doorbells.pop()
        while _requests and not _doorbells:
            request = _requests.pop()
            request.error = RuntimeError(_NOT_WAITING)
            request.waiter.wake()


@atomic_step
def run(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` on a virtual thread, and return or raise what it does.

    Ctrl-C interrupts `fn` and waits for it to unwind; a second one stops waiting.
    """
    if not callable(fn):
        raise TypeError(f"run() needs a function to call, not {fn!r}")
    thread, task = prepare(fn, args, kwargs, first_context())
    thread._vthreads_handler = lambda thread, error: None
    is_main = current_thread() is _main_thread()
    wait = _serve_until_done if is_main else _core.join
    if is_main:
        _open_for_requests()
    try:
        _core.spawn(task)
        wait(task)
    except BaseException as stop:
        if task.state not in (TaskState.QUEUED, TaskState.STARTED):
            raise
        task.interrupt(interruption(is_forced(stop)))
        with Shield():
            wait(task)
        _keep_failure(thread._vthreads_error, stop)
        raise
    finally:
        if is_main:
            _close_for_requests()
    return thread.result()


@atomic_step
def serve_during(task: Task, begin: Callable[[], object]) -> None:
    """Call `begin`, and wait until `task` is done. The main thread answers `on_main` meanwhile."""
    if current_thread() is not _main_thread():
        begin()
        return _core.join(task)
    _open_for_requests()
    try:
        begin()
        _serve_until_done(task)
    finally:
        _close_for_requests()


async def to_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """In asyncio: call `fn` on a virtual thread, with a copy of the context, and await that."""
    if not callable(fn):
        raise TypeError(f"to_thread() needs a function to call, not {fn!r}")
    thread, task = prepare(fn, args, kwargs, contextvars.copy_context())
    thread._vthreads_handler = lambda thread, error: None
    _core.spawn(task)
    try:
        return await thread
    except BaseException as stop:
        _keep_failure(thread._vthreads_error, stop)
        raise


def _keep_failure(failure: BaseException | None, stop: BaseException) -> None:
    """A thread's failure while it unwinds must not vanish behind what has stopped its caller."""
    if isinstance(failure, Exception) and failure is not stop:
        stop.__context__ = failure


@atomic
def _ask(request: _Request[object]) -> None:
    with _mutex:
        if not _doorbells:
            raise RuntimeError(_NOT_WAITING)
        _requests.append(request)
        _doorbells[-1].trigger()
    with Shield():
        request.waiter.wait()


def on_main(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` on the main thread, which must be waiting in `run`. An interrupt waits for it."""
    if current_thread() is _main_thread():
        return fn(*args, **kwargs)
    request = _Request(lambda: fn(*args, **kwargs))
    _ask(request)
    if request.error is not None:
        raise request.error
    return request.value


def _after_fork() -> None:
    _mutex._at_fork_reinit()
    _requests.clear()
    if current_thread() is not _first_main:
        _doorbells.clear()


_first_main = _main_thread()
lifecycle.after_fork_in_child.add(lifecycle.Stage.THREADS, _after_fork)
