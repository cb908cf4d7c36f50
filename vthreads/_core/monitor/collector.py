"""Keeps garbage collection off the carriers.

A switch in the middle of a collection can crash, and not switching deadlocks as soon as a
finalizer needs a lock that a parked thread holds. So while any carrier is awake the interpreter's
first threshold is 0, which turns automatic collection off, and a platform thread collects when
the monitor finds that the user's thresholds ask for it.
"""

import sys
from collections.abc import Callable
from functools import partial

from vthreads._config import FREE_THREADED
from vthreads._core import lifecycle, notices
from vthreads._core.current import Pinned
from vthreads._cpython.sections import atomic
from vthreads._os import unpatched
from vthreads._os.unpatched import gc, monotonic, time

_BACKLOG = 100_000  # With so many young objects, carriers pause for a collection in progress.
# A collection may be waiting for a paused carrier, so a pause ends once the process has been idle.
_LONGEST_IDLE, _LONGEST_PAUSE = 0.1, 30.0
# Full collections get this share of the time. CPython's own brake on them cannot be read.
_FULL_COLLECTION_SHARE = 0.1

behind = False  # While this is set, carriers pause.
_thresholds: tuple[int, ...] | None = None  # These are the user's, while ours are in force.
_mutex = unpatched.Mutex()  # It guards `_thresholds`.
_signal = unpatched.Signal()
began: float | None = None  # The collection in progress began then.
_next_full = 0.0
_last_busy = (0.0, 0.0)  # The monitor last saw the process work at this clock and processor time.
# So many objects have survived since the last full collection, which left a heap of this size.
_grown = _size = 0
_backstop = Pinned()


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
        return 2 if full else None
    if old > limits[2] and full:
        return 2
    return 1 if middle > limits[1] else 0


def tick(now: float) -> None:
    """The monitor calls this at each look."""
    global behind, _last_busy
    since = began
    if since is None:
        behind = False
        if _generation_due(now) is not None:
            _signal.send()
        return
    used = time.process_time()
    if used - _last_busy[1] > _LONGEST_IDLE / 10:
        _last_busy = now, used
    waiting = now - _last_busy[0] > _LONGEST_IDLE or now - since > _LONGEST_PAUSE
    behind = not waiting and gc.get_count()[0] > _BACKLOG


def start(collect: Callable[[int], int]) -> None:
    """Start the collector's thread, which calls `collect(generation)` whenever one is due."""
    unpatched.start_thread(notices.keep_running, ("collector", partial(_run, collect)))


def _run(collect: Callable[[int], int]) -> None:
    global began, _next_full, _grown, _size
    while True:
        _signal.wait()
        since = monotonic()
        generation = _generation_due(since)
        if generation is not None:
            began = since
            try:
                _grown += gc.get_count()[0] - collect(generation)
            finally:
                began = None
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
    global _mutex, _signal, began
    _mutex, _signal, began = unpatched.Mutex(), unpatched.Signal(), None
    hand_back()


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _after_fork)
