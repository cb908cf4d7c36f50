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

# Carriers pause for a collection once the young objects are this many times the first threshold.
# If its finalizers are waiting for something, they pause only at `_BACKLOG` objects.
_OUTRUN, _BACKLOG = 2, 100_000
_PAUSE, _SOON = 0.0005, 0.002
# Under the GIL, collections this close together are watched closely, and carriers pause for each.
_FREQUENT = 0.0 if FREE_THREADED else 0.03
# A collection may be waiting for a paused carrier, so a pause ends once the process has been idle.
_BRIEF_IDLE, _LONGEST_IDLE, _LONGEST_PAUSE = 0.005, 0.1, 30.0
# Full collections get this share of the time. CPython's own brake on them cannot be read.
_FULL_COLLECTION_SHARE = 0.1
# Without the GIL, while most new objects are garbage, they may grow to this fraction of the heap.
_FRUITFUL_SHARE = 1 / 4

behind = False  # While this is set, carriers pause.
_thresholds: tuple[int, ...] | None = None  # These are the user's, while ours are in force.
_mutex = unpatched.Mutex()  # It guards `_thresholds`.
_signal = unpatched.Signal()
began: float | None = None  # The collection in progress began then.
_due_since = math.inf  # A collection has been due, and none has succeeded, since then.
_last_due = -math.inf  # The monitor last found one due then.
_task: Task | None = None  # This is the collector's own thread.
_was_outrun = False  # The carriers had to pause for the latest collection.
_was_fruitful = False  # It freed at least half as many objects as were young.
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
    global behind, _due_since, _last_busy, _last_due, _was_outrun
    since, limits = began, _thresholds
    is_frequent = now - _last_due < _FREQUENT
    if since is None or limits is None:
        due = _generation_due(now) is not None
        is_late = limits is not None and gc.get_count()[0] > _OUTRUN * limits[0]
        # Carriers must not wait long for a collection that cannot be made, as without memory.
        _due_since = min(_due_since, now) if due else math.inf
        behind = (
            due and (_was_outrun or is_late or is_frequent) and now - _due_since < _LONGEST_IDLE
        )
        if due:
            _last_busy, _last_due = (now, time.process_time()), now
            _signal.send()
        return _SOON if due or is_frequent else math.inf
    used = time.process_time()
    if used - _last_busy[1] > (now - _last_busy[0]) / 10:
        _last_busy = now, used
    idle, young = now - _last_busy[0], gc.get_count()[0]
    if idle > _LONGEST_IDLE or now - since > _LONGEST_PAUSE:
        behind = _was_outrun = False
    elif idle > _BRIEF_IDLE or _waits_for_a_thread():
        behind = young > _BACKLOG
    else:
        behind = _was_outrun = behind or young > _OUTRUN * limits[0]
    return _SOON if is_frequent else math.inf


def _waits_for_a_thread() -> bool:
    waiter = _task and _task.waiter
    return bool(waiter and waiter.ticket)


def let_catch_up(carrier: _Pausing) -> None:
    """A carrier calls this when it finds `behind` set."""
    while behind and not (_waits_for_a_thread() and gc.get_count()[0] <= _BACKLOG):
        unpatched.sleep(_PAUSE)
        carrier.answered_at = monotonic()  # Otherwise the pause would be taken for a pin.


def start(collect: Callable[[int], int]) -> None:
    """Start the collector's thread, which calls `collect(generation)` whenever one is due."""
    notices.start_and_wait(partial(notices.keep_running, "collector", partial(_run, collect)))


def _run(collect: Callable[[int], int]) -> None:
    global began, behind, _due_since, _next_full, _grown, _size, _task, _was_fruitful, _was_outrun
    _task = current_task()
    while True:
        _signal.wait()
        since = monotonic()
        generation = _generation_due(since)
        if generation is not None:
            began, _was_outrun = since, False
            try:
                young = gc.get_count()[0]
                freed = collect(generation)
                _grown, _was_fruitful = _grown + young - freed, 2 * freed >= young
                _due_since = math.inf
            finally:
                began, behind = None, False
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
    global _mutex, _signal, began, _task
    _task = None
    _mutex, _signal, began = unpatched.Mutex(), unpatched.Signal(), None
    hand_back()


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _after_fork)
