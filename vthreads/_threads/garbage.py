"""The `gc` module as users see it. How collections run is in `_core/monitor/collector.py`."""

import gc

from vthreads._config import FREE_THREADED
from vthreads._core import (
    Task,
    collector,
    finalizers,
    lifecycle,
    pacing,
    prepare_collection,
    runtime,
)
from vthreads._cpython import patching
from vthreads._threads.thread import Thread


def _prepare(generation: int) -> None:
    if FREE_THREADED:
        prepare_collection()
    elif generation > 0:
        runtime.untrack_parked_threads()


def _finalizing_thread(task: Task) -> Thread[None]:
    thread: Thread[None] = object.__new__(Thread)
    thread._vthreads_task = task
    vars(thread)["_name"] = "Finalizer"
    return thread


def install() -> None:
    patching.replace(gc, "collect", collector.collect)
    if FREE_THREADED:
        patching.replace(gc, "get_threshold", pacing.get_threshold)
        patching.replace(gc, "set_threshold", pacing.set_threshold)


finalizers.make_thread = _finalizing_thread
# Until there are carriers and parked threads to protect, the callback would only cost time.
lifecycle.first_thread.add(lifecycle.Stage.TOOLS, lambda: collector.install(_prepare))
