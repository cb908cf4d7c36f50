"""Takes parked threads off the garbage collector's lists, once there are very many.

A live thread is reachable, and so is all that it refers to, so visiting it finds no garbage. Its
objects are untracked once they have lived to see a collection. The two that can be part of a user's
cycle, the task and its `Thread`, are tracked again when the thread ends. Among 200,000 threads,
untracking saves nearly two thirds of a full collection's time.
"""

from itertools import chain
from threading import Thread
from types import FunctionType

from vthreads._config import FREE_THREADED
from vthreads._core.waiter import FileWaiter, Waiter
from vthreads._cpython import tracking
from vthreads._cpython.sections import atomic
from vthreads._cpython.tracking import is_tracked, track
from vthreads._os.unpatched import gc

MANY_THREADS = 20_000  # Fewer threads than this add little to a collection.

untrack = tracking.untrack  # The compiled part replaces it with a quicker one.


def _is_waiter(each: object) -> bool:
    return type(each) is Waiter or type(each) is FileWaiter


@atomic
def untrack_young_waits() -> None:
    if FREE_THREADED:  # That collector walks the whole heap, whatever is tracked.
        return
    for each in chain(gc.get_objects(0), gc.get_objects(1)):
        kind = type(each)
        if kind is Waiter or kind is FileWaiter:  # Inlined, since all young objects come here.
            _untrack_thread_of(each)
        elif kind is tuple and len(each) == 2 and type(each[0]) is float and _is_waiter(each[1]):
            untrack(each)  # It is a timer.


def _untrack_thread_of(waiter: Waiter) -> None:
    for task in getattr(waiter, "ticket", ())[:]:  # It may be half made.
        thread, carrier, args = task.thread, task.carrier, task.args
        if thread is None or carrier is None or task.waiter is not waiter:
            return
        if not task.virtual or not hasattr(task, "greenlet"):  # It has yet to unmount.
            return
        untrack(waiter, waiter.ticket)
        if not is_tracked(task):
            return
        untrack(task, thread, task.joiners)
        if task.fn is None:  # It is ending, and its carrier may have looked already.
            track(task, thread)
            return
        if (mounted_on := task.greenlet).parent is carrier.hub:  # A user's own is left alone.
            untrack(mounted_on)
        # A `Thread`'s tuple is the runtime's own, and a Python function does not keep it.
        if is_tracked(args) and type(task.fn) is FunctionType and issubclass(type(thread), Thread):
            untrack(args)
