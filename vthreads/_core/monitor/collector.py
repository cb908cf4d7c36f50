"""Keeps garbage collection off the carriers.

A switch in the middle of a collection can crash, and not switching deadlocks as soon as a
finalizer needs a lock that a parked thread holds. So while any carrier is awake the interpreter's
first threshold is 0, which turns automatic collection off, and a platform thread collects when
the monitor finds that the user's thresholds ask for it.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Protocol

from vthreads._config import FREE_THREADED
from vthreads._core import lifecycle, notices
from vthreads._core.current import Pinned, current_task
from vthreads._core.task import Task
from vthreads._cpython.sections import atomic
from vthreads._os import unpatched
from vthreads._os.unpatched import gc, monotonic, time

# Carriers pause for a collection once the young objects, with those that it is working through, are
# this many times the first threshold. If its finalizers are waiting, they pause only at `_BACKLOG`.
_OUTRUN, _BACKLOG = 2, 100_000
_PAUSE, _SOON = 0.0005, 0.002
# Under the GIL they also pause for this much of every collection. A finalizer that gave the GIL to
# a busy carrier would wait 5 ms to get it back, and what it frees would hide that one's litter.
_HEAD_START = 0.0 if FREE_THREADED else 0.01
# Under the GIL the monitor looks every `_SOON` during a collection, and for this long afterwards.
_CLOSE_WATCH = 0.0 if FREE_THREADED else 0.03
# A collection may be waiting for a paused carrier, so a pause ends once the process has been idle.
_BRIEF_IDLE, _LONGEST_IDLE, _LONGEST_PAUSE = 0.005, 0.1, 30.0
# Full collections get this share of the time. CPython's own brake on them cannot be read.
_FULL_COLLECTION_SHARE = 0.1
# Without the GIL, while most new objects are garbage, they may grow to this fraction of the heap.
_FRUITFUL_SHARE = 1 / 4

behind = False  # While this is set, carriers pause.
_thresholds: tuple[int, ...] | None = None  # These are the user's, while ours are in force.
_mutex = unpatched.Mutex()  # It guards `_thresholds`.
_signal = unpatched.Signal()  # The collector's thread sleeps on this.
_caught_up = unpatched.Signal()  # Paused carriers sleep on this.
began: float | None = None  # The collection in progress began then.
_due_since = math.inf  # A collection has been due, and none has succeeded, since then.
_watch_until = -math.inf  # The close watch ends then.
_task: Task | None = None  # This is the collector's own thread.
_taken = 0  # So many objects were young when the latest collection began.
_was_fruitful = False  # It freed at least half as many.
_next_full = 0.0
_last_busy = (0.0, 0.0)  # The monitor last saw the process work at this clock and processor time.
# So many objects have survived since the last full collection, which left a heap of this size.
_grown = _size = 0
_backstop = Pinned()


class _Pausing(Protocol):
    answered_at: float


def take_over() -> None:
    global _thresholds
    with _mutex:
        if _thresholds is None:
            enabled = gc.isenabled()
            gc.disable()  # Reading the thresholds allocates, which could start a collection.
            _thresholds = gc.get_threshold()
            gc.set_threshold(0)
            if enabled:
                gc.enable()


def hand_back() -> None:
    global _thresholds, behind
    with _mutex:
        behind = False
        if _thresholds is not None:
            gc.set_threshold(*_thresholds)
            _thresholds = None


@atomic
def get_threshold() -> tuple[int, ...]:
    with _mutex:
        return _thresholds or gc.get_threshold()


def set_threshold(*thresholds: int) -> None:
    _set_thresholds(thresholds)


@atomic
def _set_thresholds(thresholds: tuple[int, ...]) -> None:
    global _thresholds
    with _mutex:
        if _thresholds is None or not thresholds or not isinstance(thresholds[0], int):
            gc.set_threshold(*thresholds)
        else:
            gc.set_threshold(0, *thresholds[1:])
            _thresholds = (thresholds[0], *gc.get_threshold()[1:])


def _generation_due(now: float) -> int | None:
    limits = _thresholds
    if limits is None or not limits[0] or not gc.isenabled():
        return None
    young, middle, old = gc.get_count()
    if young <= limits[0]:
        return None
    # Time alone would let garbage run away: the more of it, the longer until the next collection.
    full = now >= _next_full or _grown + young > max(_size // 2, _BACKLOG)
    if FREE_THREADED:  # Every collection there is a full one.
        return 2 if full or (_was_fruitful and young > _size * _FRUITFUL_SHARE) else None
    if old > limits[2] and full:
        return 2
    return 1 if middle > limits[1] else 0


def tick(now: float) -> float:
    """The monitor calls this at each look. Return how soon it should look again."""
    global behind, _due_since, _last_busy, _watch_until
    since, limits = began, _thresholds
    if since is not None and limits is not None:
        behind = _must_pause_during(since, now, limits[0])
    elif limits is not None and _generation_due(now) is not None:
        # Carriers must not wait long for a collection that cannot be made, as without memory.
        _due_since = min(_due_since, now)
        behind = now - _due_since < _LONGEST_IDLE and _is_urgent(0, gc.get_count()[0], limits[0])
        _last_busy = now, time.process_time()
        _signal.send()
    else:
        behind, _due_since = False, math.inf
        return _SOON if now < _watch_until else math.inf
    _watch_until = now + _CLOSE_WATCH
    return _SOON


def _must_pause_during(since: float, now: float, threshold: int) -> bool:
    """Whether the carriers are to wait for the collection that began at `since`."""
    global _last_busy
    used = time.process_time()
    if used - _last_busy[1] > (now - _last_busy[0]) / 10:
        _last_busy = now, used
    idle, young = now - _last_busy[0], gc.get_count()[0]
    if idle > _LONGEST_IDLE or now - since > _LONGEST_PAUSE:
        return False
    if idle > _BRIEF_IDLE or _waits_for_a_thread():
        return young > _BACKLOG
    return _is_urgent(now - since, _taken + young, threshold)


def _is_urgent(lasted: float, objects: int, threshold: int) -> bool:
    return lasted < _HEAD_START or objects > _OUTRUN * threshold


def _waits_for_a_thread() -> bool:
    waiter = _task and _task.waiter
    return bool(waiter and waiter.ticket)


def let_catch_up(carrier: _Pausing) -> None:
    """A carrier calls this when it finds `behind` set."""
    while behind and not (_waits_for_a_thread() and gc.get_count()[0] <= _BACKLOG):
        _caught_up.wait(_PAUSE)
        carrier.answered_at = monotonic()  # Otherwise the pause would be taken for a pin.


def start(collect: Callable[[int], int]) -> None:
    """Start the collector's thread, which calls `collect(generation)` whenever one is due."""
    notices.start_and_wait(partial(notices.keep_running, "collector", partial(_run, collect)))


def _run(collect: Callable[[int], int]) -> None:
    global began, behind, _due_since, _next_full, _grown, _size, _taken, _task, _was_fruitful
    _task = current_task()
    while True:
        _signal.wait()
        since = monotonic()
        generation = _generation_due(since)
        if generation is not None:
            try:
                _taken, began = gc.get_count()[0], since
                freed = collect(generation)
                _grown, _was_fruitful = _grown + _taken - freed, 2 * freed >= _taken
                _due_since = math.inf
            finally:
                began, behind = None, False
                _caught_up.send()
            if generation == 2:
                _next_full = since + (monotonic() - since) / _FULL_COLLECTION_SHARE
                _grown, _size = 0, sys.getallocatedblocks()


@atomic
def on_collection(phase: str, info: object) -> None:
    """A `gc` callback. If C code starts a collection on a carrier after all, never switch."""
    if phase == "start":
        _backstop.__enter__()
    else:
        _backstop.__exit__()


def _after_fork() -> None:
    global _mutex, _signal, _caught_up, began, _task
    _task = began = None
    _mutex, _signal, _caught_up = unpatched.Mutex(), unpatched.Signal(), unpatched.Signal()
    hand_back()


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _after_fork)
