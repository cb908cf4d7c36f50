"""Free-threaded Python only: finalizing what a carrier has made and another OS thread has dropped.

Those objects wait on the carrier's merge queue (see `_cpython/merge_queues.py`). The hub starts a
virtual thread to free them, so their finalizers can wait as any code does. It is a thread of its
own because a borrowed one might hold a lock that they need. No list or count of threads shows it.
"""

from typing import Any

from vthreads._core import lifecycle
from vthreads._core.current import current_host, known_hosts
from vthreads._core.idents import Idents
from vthreads._core.task import QUEUED, Owner, Task
from vthreads._cpython import merge_queues
from vthreads._cpython.sections import atomic_step
from vthreads._os import unpatched

registry: dict[int, Task] = {}  # This lists the finalizing threads of all carriers.
_idents = Idents(registry.copy, bits=10)


def make_thread(task: Task) -> Owner | None:
    """`_threads/garbage.py` replaces this."""
    return None


@atomic_step
def _drain() -> None:
    """A task may be stolen before it starts, so it drains the carrier that it finds itself on."""
    if (queue := getattr(current_host(), "merge_queue", None)) is not None:
        queue.drain()


def new_task() -> Task:
    task = Task(None, _drain, (), _drain, True, _idents.next())
    task.thread, task.registry, task.state = make_thread(task), registry, QUEUED
    registry[task.ident] = task
    return task


def _await_drain(carrier: Any) -> None:
    due, queue = carrier.finalizers_due, carrier.merge_queue
    unpatched.sleep_until(lambda: not queue.has_objects() or carrier.finalizers_due != due)


def let_finish() -> None:
    """At exit: wait for the finalizers of what has been dropped so far.

    One that was cut short as its carrier halts would keep its locks from those that run later.
    """
    for host in known_hosts().values():
        if getattr(host, "merge_queue", None) is not None:
            _await_drain(host)
    running = list(registry.values())
    unpatched.sleep_until(lambda: all(task.done for task in running))


def _after_fork() -> None:
    registry.clear()
    _idents.after_fork()


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _after_fork)
lifecycle.last_step.add(lifecycle.Stage.THREADS, let_finish)
lifecycle.last_step.add(lifecycle.Stage.INTERPRETER, merge_queues.at_exit)
