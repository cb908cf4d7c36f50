"""The end of a virtual thread: letting go of all that it holds, as the end of an OS thread does.

Finalizers and C destructors run here. They run as the thread, and may wait, so it is still mounted
and alive. Nothing that they do can keep it from ending: an error that a C destructor leaves set is
dropped, and what they still store after a few rounds is leaked, as CPython and libc leak it.
"""

from greenlet import greenlet

from vthreads._core.cancellation import Shield
from vthreads._core.task import Task
from vthreads._cpython.interpreter import keep_forever
from vthreads._cpython.sections import atomic_step
from vthreads._cpython.thread_state import NOTHING, MovableState
from vthreads._cpython.tracking import is_tracked, track
from vthreads._os import floating_point

_ROUNDS = range(4)
_SHIELDED = (Shield(),)  # A finalizer would swallow an interrupt, and be cut short by it.


@atomic_step
def let_go(task: Task, worker: greenlet, state: MovableState) -> None:
    """Call it outside any section, on the task's own greenlet. It leaves that as good as new."""
    *_, has_dictionary, has_locals = state.in_use
    task.scopes = _SHIELDED
    if not is_tracked(task):  # It was hidden from the collector while it was parked.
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
