"""What CPython does to every thread, done to the parked ones too. It needs no `patch_all`.

| CPython walks the thread states to | A parked thread |
|---|---|
| forget a dead `threading.local` | is swept when it mounts (`_cpython/dead_locals.py`) |
| set a trace or profile hook on all | sets it when it mounts |
| instrument the code that is running | has its code instrumented here |
| free their locals, at exit and in a forked child | has its own freed here |
| find one for `PyThreadState_SetAsyncExc` | is interrupted with that exception |
| list frames and exceptions | is listed by `_patch/introspection.py` |
| find what frames use, without the GIL | has that held for it (`_cpython/deferred_references.py`) |
| change the recursion limit | needs nothing, since greenlet keeps its depth |
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable

from vthreads._core import (
    Task,
    atomic,
    call_on_mount,
    current_task,
    lifecycle,
    parked_frame,
    runtime,
)
from vthreads._cpython import async_exceptions, patching, preemption_requests, proxy
from vthreads._errors import Interrupted
from vthreads._os.unpatched import is_finalizing, os

_left_behind: list[Task] = []  # A fork has left these, and their locals have yet to be freed.


def _started() -> list[Task]:
    """A thread that is bound from birth has a thread state of its own, and is left out."""
    return [task for task in runtime.tasks() if task.carrier and task.carrier.is_carrier]


def _set_hook_on_all(set_hook: proxy.SetHook) -> None:
    for task in _started():
        if task is not current_task():
            call_on_mount(task, set_hook)
    _instrument_parked_code()


@atomic
def _instrument_parked_code() -> None:
    """Otherwise a frame that is already running would report no events."""
    codes = {}
    for task in _started():
        frame = parked_frame(task)
        while frame is not None:
            codes[id(frame.f_code)] = frame.f_code
            frame = frame.f_back
    preemption_requests.instrument(codes.values())


def _also_for_parked_code(change_events: Callable[..., None]) -> Callable[..., None]:
    def call(*args: object) -> None:
        change_events(*args)
        _instrument_parked_code()

    return call


def _free_locals(tasks: Iterable[Task]) -> None:
    """These threads will never run again. As in CPython, what their frames hold is kept."""
    for task in tasks:
        if task.dictionary is not None:
            with contextlib.suppress(BaseException):  # A C destructor may leave an error set.
                task.dictionary.clear()
        # From 3.13 each local forgets a thread when that thread's sentinel dies.
        for reference in weakref.getweakrefs(task.sentinel):
            reference.__callback__(reference)
        task.drop_context()


def _on_clearing() -> None:
    if is_finalizing():
        _free_locals(_started())


def _free_what_is_left_behind() -> None:
    tasks = [task for task in _left_behind if task is not current_task()]
    _left_behind.clear()
    _free_locals(tasks)


def _set_async_exception(ident: int, error: async_exceptions.Error | None) -> bool:
    """A virtual thread gets the exception at its next wait or preemption."""
    task = runtime.find(ident)
    if task is None:
        return False
    if error is None:
        if task.interruption is not Interrupted:
            task.withdraw_interrupt()
    elif task is current_task():
        raise error
    else:
        task.interrupt(error)
    return True


def _become_proxy() -> None:
    pid = os.getpid()
    proxy.watch_for_clearing(_on_clearing)
    proxy.watch_for_hooks(lambda: is_finalizing() or os.getpid() != pid, _set_hook_on_all)


def install() -> None:
    async_exceptions.intercept(_set_async_exception)
    if sys.version_info >= (3, 12):
        patching.wrap(sys.monitoring, "set_events", _also_for_parked_code)
        patching.wrap(sys.monitoring, "restart_events", _also_for_parked_code)


lifecycle.monitor_start.add(lifecycle.Stage.THREADS, _become_proxy)
lifecycle.reset_in_child.add(lifecycle.Stage.INTERPRETER, lambda: _left_behind.extend(_started()))
lifecycle.after_fork_in_child.add(lifecycle.Stage.THREADS, _free_what_is_left_behind)
