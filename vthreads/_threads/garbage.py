"""The `gc` module as users see it: their own settings, and a `collect` that leaves the carrier."""

import gc as users_gc

from vthreads._core import (
    BlockingCall,
    Shield,
    blocking_unbounded,
    collector,
    hold_parked_references,
    lifecycle,
    runtime,
)
from vthreads._cpython import frames, patching
from vthreads._cpython.sections import call_unmuted
from vthreads._os.unpatched import gc, monotonic
from vthreads._sync.lock import ReentrantLock

_LONGEST_WAIT_OF_A_FINALIZER, _LONGEST_COLLECTION = 1, 30

_collecting = ReentrantLock()
_CALLBACKS = [collector.on_collection, *[hold_parked_references] * frames.HIDDEN_WHEN_PARKED]


def collect_alone(generation: int, automatic: bool = True) -> int:
    with Shield():
        alone = _await_turn()
    try:
        if automatic and not gc.isenabled():  # It has been turned off since this came due.
            return 0
        runtime.hide_from_collector()
        return call_unmuted(gc.collect, generation) if automatic else gc.collect(generation)
    finally:
        if alone:
            _collecting.release()


def _await_turn() -> bool:
    """The interpreter skips a collection while another runs, which no caller expects of ours.

    But that one's finalizers may be waiting for the caller, so give up if they wait for long.
    """
    began = monotonic()
    while not _collecting.acquire(timeout=0.05):
        holder = _collecting._holder()
        waiter = holder and holder.waiter
        if holder and waiter and not isinstance(waiter.on, BlockingCall):
            if monotonic() - getattr(holder, "since", began) > _LONGEST_WAIT_OF_A_FINALIZER:
                return False
        elif monotonic() - began > _LONGEST_COLLECTION:
            return False
    return True


def _collect(generation: int = 2) -> int:
    return blocking_unbounded(collect_alone, generation, False)


def _remove_callbacks() -> None:
    gc.callbacks[:] = [each for each in gc.callbacks if each not in _CALLBACKS]


def install() -> None:
    patching.replace(users_gc, "collect", _collect)
    patching.replace(users_gc, "get_threshold", collector.get_threshold)
    patching.replace(users_gc, "set_threshold", collector.set_threshold)
    patching.on_restore(_remove_callbacks)


def _start_collector() -> None:
    """The callbacks protect carriers and parked threads, so until now they would only cost time."""
    gc.callbacks.extend([each for each in _CALLBACKS if each not in gc.callbacks])
    collector.start(collect_alone)


lifecycle.first_thread.add(lifecycle.Stage.THREADS, _start_collector)
lifecycle.reset_in_child.add(lifecycle.Stage.LOCKS, _collecting._at_fork_reinit)
