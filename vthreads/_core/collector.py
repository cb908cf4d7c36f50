"""Keeps garbage collection off the carriers.

A switch in the middle of a collection can crash, and not switching deadlocks as soon as a
finalizer needs a lock that a parked thread holds. So while any carrier is awake the interpreter's
first threshold is 0, which turns automatic collection off, and a platform thread collects when
the monitor finds that the user's thresholds ask for it.
"""

import gc
import sys
from collections.abc import Callable
from time import monotonic, process_time
from typing import Any

from vthreads._config import FREE_THREADED
from vthreads._core.host import Pinned
from vthreads._os import native

_BACKLOG = 100_000  # young objects at which carriers pause for a collection in progress
# A collection may be waiting for a paused carrier, so a pause ends once the process has been idle.
_LONGEST_IDLE, _LONGEST_PAUSE = 0.1, 30.0
_FULL_COLLECTION_SHARE = 0.1  # of the time; CPython's own brake, a count of survivors, is hidden

behind = False  # carriers read this
_thresholds: tuple[int, ...] | None = None  # the user's, while the interpreter's are not
_mutex = native.Mutex()  # guards `_thresholds`
_signal = native.Signal()
began: float | None = None  # when the collection in progress did
_next_full = 0.0
_last_busy = (0.0, 0.0)  # the clock and the processor time; the monitor owns it
_grown = _size = 0  # objects that have survived since the last full collection; the heap after it
_backstop = Pinned()


def take_over() -> None:
    global _thresholds
    with _mutex:
        if _thresholds is None:
            enabled = gc.isenabled()
            gc.disable()  # reading the thresholds allocates, which could start a collection
            _thresholds = native.get_threshold()
            native.set_threshold(0)
            if enabled:
                gc.enable()


def hand_back() -> None:
    global _thresholds, behind
    with _mutex:
        behind = False
        if _thresholds is not None:
            native.set_threshold(*_thresholds)
            _thresholds = None


def get_threshold() -> Any:
    with _mutex:
        return _thresholds or native.get_threshold()


def set_threshold(*thresholds: int) -> None:
    global _thresholds
    with _mutex:
        if _thresholds is None or not thresholds or not isinstance(thresholds[0], int):
            native.set_threshold(*thresholds)
        else:
            native.set_threshold(0, *thresholds[1:])
            _thresholds = (thresholds[0], *native.get_threshold()[1:])


def _generation_due(now: float) -> int | None:
    limits = _thresholds
    if limits is None or not limits[0] or not gc.isenabled():
        return None
    young, middle, old = gc.get_count()
    if young <= limits[0]:
        return None
    # Time alone would let garbage run away: the more of it, the longer until the next collection.
    full = now >= _next_full or _grown + young > max(_size // 2, _BACKLOG)
    if FREE_THREADED:  # every collection is a full one
        return 2 if full else None
    if old > limits[2] and full:
        return 2
    return 1 if middle > limits[1] else 0


def tick(now: float) -> None:
    """From the monitor."""
    global behind, _last_busy
    since = began
    if since is None:
        behind = False
        if _generation_due(now) is not None:
            _signal.send()
        return
    used = process_time()
    if used - _last_busy[1] > _LONGEST_IDLE / 10:
        _last_busy = now, used
    waiting = now - _last_busy[0] > _LONGEST_IDLE or now - since > _LONGEST_PAUSE
    behind = not waiting and gc.get_count()[0] > _BACKLOG


def run(collect: Callable[[int], int]) -> None:
    """The collector's thread."""
    global began, _next_full, _grown, _size
    while True:
        _signal.wait()
        since = monotonic()
        generation = _generation_due(since)
        if generation is not None:
            began = since
            _grown += gc.get_count()[0] - collect(generation)
            began = None
            if generation == 2:
                _next_full = since + (monotonic() - since) / _FULL_COLLECTION_SHARE
                _grown, _size = 0, sys.getallocatedblocks()


def on_collection(phase: str, info: object) -> None:
    """A `gc` callback. If C code starts a collection on a carrier after all, never switch."""
    if phase == "start":
        _backstop.__enter__()
    elif hasattr(_backstop, "_host"):
        _backstop.__exit__()


def after_fork() -> None:
    global _mutex, _signal, began
    _mutex, _signal, began = native.Mutex(), native.Signal(), None
    hand_back()
