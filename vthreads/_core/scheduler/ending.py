"""The end of a virtual thread: releasing all that it holds, as the end of an OS thread does.

Finalizers and C destructors run here. They run as the thread, and may wait, so it is still mounted
and alive. Nothing that they do can keep it from ending: an error that a C destructor leaves set is
dropped, and what they still store after a few rounds is leaked, as CPython and libc leak it.
"""

import contextlib
from typing import NoReturn

from greenlet import greenlet

from vthreads._core import lifecycle
from vthreads._core.cancellation import Shield
from vthreads._core.task import GONE, Host, Task
from vthreads._cpython.interpreter import keep_forever
from vthreads._cpython.sections import INSIDE, atomic_step, call_out
from vthreads._cpython.thread_state import NOTHING, MovableState
from vthreads._cpython.tracking import is_tracked, track
from vthreads._os import floating_point
from vthreads._os.unpatched import os

_ROUNDS = range(4)
_SHIELDED = (Shield(),)  # A finalizer would swallow an interrupt, and be cut short by it.


def report_failure(task: Task, error: BaseException) -> None:
    with contextlib.suppress(BaseException):  # A hook has raised, and nobody is left to tell.
        if task.thread is not None:
            call_out(task.thread._vthreads_fail, error)


@atomic_step
def release_all(task: Task, carrier: Host, worker: greenlet, state: MovableState) -> None:
    """Call it inside a section, on the task's own greenlet. It leaves that as good as new."""
    profiled, traced, has_generator_hooks, has_dictionary, _ = state.in_use
    if profiled or traced or has_generator_hooks or has_dictionary:
        state.clear_hooks()
    state.section[0] = 0
    _run_finalizers(task, worker, state)
    if carrier.state is GONE:
        _end_forked_process(task)
    if profiled or traced:  # A finalizer has set a hook.
        state.suspend_hooks()
    state.section[0] = INSIDE
    if profiled or traced or has_generator_hooks:
        state.clear_hooks()


def exit_if_forked(carrier: Host, task: Task) -> None:
    """Call it after users' code has run for `task` on another OS thread than its carrier."""
    if carrier.state is GONE:
        call_out(_end_forked_process, task)


def _end_forked_process(task: Task) -> NoReturn:
    """The thread that forked has ended in the child, which ends with its other threads."""
    task.finish()
    lifecycle.forked_thread_end.run()
    os._exit(0)


@atomic_step
def _run_finalizers(task: Task, worker: greenlet, state: MovableState) -> None:
    _, _, _, has_dictionary, has_locals = state.in_use
    task.scopes = _SHIELDED
    if not is_tracked(task):  # It was untracked while it was parked.
        track(task, task if task.thread is None else task.thread)
    for _ in _ROUNDS:
        try:
            task.fn = task.target = None
            task.args = ()
            if has_dictionary or has_locals:
                task.sentinel = None
                state.release_locals()
            worker.gr_context = None
            task.thread = None  # This may free the thread's result.
            next(NOTHING, None)
        except BaseException:
            continue
        has_more = (has_dictionary or has_locals) and state.has_locals()
        if not has_more and worker.gr_context is None:
            break
    else:
        keep_forever((worker.gr_context, task.thread))
        worker.gr_context = task.thread = None
    if has_dictionary or has_locals:
        state.release_shadow()
        if state.has_locals():  # A C destructor has stored more, or a finalizer that ran meanwhile.
            state.release_locals()
        task.dictionary = task.sentinel = None
        state.blank()
    if floating_point.mode() != floating_point.USUAL:
        floating_point.restore_usual()
