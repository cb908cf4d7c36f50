"""The `gc` module as users see it. How collections run is in `_core/monitor/collector.py`."""

import gc

from vthreads._config import FREE_THREADED
from vthreads._core import collector, hold_parked_references, lifecycle, pacing, runtime
from vthreads._cpython import deferred_references, patching


def _prepare(generation: int) -> None:
    if deferred_references.HIDDEN_WHEN_PARKED:
        hold_parked_references()
    elif generation > 0:
        runtime.untrack_parked_threads()


def install() -> None:
    patching.replace(gc, "collect", collector.collect)
    if FREE_THREADED:
        patching.replace(gc, "get_threshold", pacing.get_threshold)
        patching.replace(gc, "set_threshold", pacing.set_threshold)


# Until there are carriers and parked threads to protect, the callback would only cost time.
lifecycle.first_thread.add(lifecycle.Stage.TOOLS, lambda: collector.install(_prepare))
