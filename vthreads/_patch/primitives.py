"""Marks on the stdlib's own conditions, events, semaphores, barriers, queues and futures.

They are Python code that changes a value and then wakes a thread, so an exception between the two
steps would strand that thread. A method that never calls users' code becomes an atomic section.
Every other method becomes an atomic step, which keeps signals and preemption out of its own frame.

The algorithms stay the stdlib's. The C fast paths do the common case of queues and semaphores.
"""

import concurrent.futures._base as futures
import queue
import threading
from types import FunctionType, ModuleType
from typing import Any

from vthreads._adapters.late_imports import when_imported
from vthreads._config import FREE_THREADED
from vthreads._core import atomic, atomic_step, yield_if_overrun
from vthreads._cpython.patching import replace, wrap
from vthreads._speedups import fast_paths

_SECTIONS = {
    threading.Event: "set clear wait",
    threading.Semaphore: "acquire __enter__ release __exit__",
    threading.BoundedSemaphore: "release",
    threading.Barrier: "reset abort",
    queue.Queue: "task_done join shutdown",
}
_STEPS = (
    *_SECTIONS,
    threading.Condition,
    queue.LifoQueue,
    queue.PriorityQueue,
    futures.Future,
    futures._AcquireFutures,
    futures._Waiter,
    *futures._Waiter.__subclasses__(),
)
# A subclass's `put` and `get` are no sections, so that its hooks can be traced and preempted.
_STANDARD_QUEUES = (queue.Queue, queue.LifoQueue, queue.PriorityQueue)
_put, _get = queue.Queue.put, queue.Queue.get
_put_atomically, _get_atomically = atomic(_put), atomic(_get)


@atomic_step
def put(self: Any, item: object, block: bool = True, timeout: float | None = None) -> None:
    (_put_atomically if type(self) in _STANDARD_QUEUES else _put)(self, item, block, timeout)


@atomic_step
def get(self: Any, block: bool = True, timeout: float | None = None) -> object:
    return (_get_atomically if type(self) in _STANDARD_QUEUES else _get)(self, block, timeout)


def _patch_executor(module: ModuleType) -> None:
    """Without the GIL a preemption stops every core, so an executor's worker gives way unasked."""
    run = module._WorkItem.run

    def run_job(*args: object) -> None:
        yield_if_overrun(is_between_jobs=True)
        run(*args)

    replace(module._WorkItem, "run", run_job)


def install() -> None:
    if FREE_THREADED:
        when_imported("concurrent.futures.thread", _patch_executor)
    for kind in _STEPS:
        for method in vars(kind).values():
            if isinstance(method, FunctionType):
                atomic_step(method)
    for kind, names in _SECTIONS.items():
        for name in names.split():
            wrap(kind, name, atomic)
    for method in (threading.Semaphore.acquire, threading.Semaphore.__enter__):
        fast_paths.wrapped(method, "semaphore_acquire")
    for release in (threading.Semaphore.release, threading.BoundedSemaphore.release):
        fast_paths.wrapped(release, "semaphore_release")
    replace(queue.Queue, "put", fast_paths.wrapped(put, "queue_put"))
    replace(queue.Queue, "get", fast_paths.wrapped(get, "queue_get"))
