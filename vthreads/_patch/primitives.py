"""Marks on the stdlib's own conditions, events, semaphores, barriers, queues and futures.

They are Python code that changes a value and then wakes a thread, so an exception between the two
steps would strand that thread. A method that never calls users' code becomes an atomic section.
Every other method becomes an atomic step, which keeps signals and preemption out of its own frame.
"""

import concurrent.futures._base as futures
import queue
import threading
from types import FunctionType

from vthreads._core import atomic, atomic_step
from vthreads._cpython.patching import wrap

_SECTIONS = {
    threading.Condition: "notify_all",
    threading.Event: "wait",
    threading.Semaphore: "acquire __enter__ release __exit__",
    threading.BoundedSemaphore: "release",
    threading.Barrier: "reset abort",
    queue.Queue: "task_done join shutdown",
}
_STEPS = (
    *_SECTIONS,
    queue.LifoQueue,
    queue.PriorityQueue,
    futures.Future,
    futures._AcquireFutures,
    futures._Waiter,
    *futures._Waiter.__subclasses__(),
)


def install() -> None:
    for kind in _STEPS:
        for method in vars(kind).values():
            if isinstance(method, FunctionType):
                atomic_step(method)
    for kind, names in _SECTIONS.items():
        for name in names.split():
            wrap(kind, name, atomic)
