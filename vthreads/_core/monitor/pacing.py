"""Free-threaded Python only: when garbage is collected, and by whom.

A collection cannot be put off there, so none may begin inside the runtime's code. While any carrier
is awake, the interpreter's first threshold is therefore 0, which turns automatic collection off.
The monitor applies the user's thresholds instead. When a collection is due, it asks the threads
that are running, and the first to reach a safe point makes it. That is usually the thread that has
been allocating. If none answers, as when only platform threads are busy, a new OS thread makes it.
"""

import contextlib
import sys

from vthreads._config import FREE_THREADED
from vthreads._core import lifecycle
from vthreads._core.current import current_task
from vthreads._cpython import gc_state, signals
from vthreads._cpython.patching import original
from vthreads._cpython.sections import atomic, atomic_step
from vthreads._os import unpatched
from vthreads._os.unpatched import gc, monotonic

# Every collection visits the whole heap, so collections get only this share of the time.
_TIME_SHARE = 0.1
# That alone would let garbage run away: the more of it, the longer until the next collection. So
# one is also due when the heap has grown by half, or by a quarter while new objects mostly die.
_GROWTH, _GROWTH_OF_GARBAGE, _SMALLEST_GROWTH = 1 / 2, 1 / 4, 100_000
_UNANSWERED_TICKS = 3

_call_with_hooks = original(sys.call_tracing)

requests: list[None] = []  # It has an item while a collection is due. Whoever pops that makes it.
_thresholds: tuple[int, ...] | None = None  # These are the user's, while ours are in force.
_mutex = unpatched.Mutex()  # It guards `_thresholds`.
_ticks_since_request = 0  # The monitor owns this, and the collecting thread owns the rest.
_next_time = 0.0
_heap_size = 0
_mostly_garbage = False


def take_over() -> None:
    global _thresholds
    with _mutex:
        if FREE_THREADED and _thresholds is None:
            enabled = gc.isenabled()
            gc.disable()  # Reading the thresholds allocates, which could start a collection.
            _thresholds = gc.get_threshold()
            gc.set_threshold(0)
            if enabled:
                gc.enable()


def hand_back() -> None:
    global _thresholds
    with _mutex:
        requests.clear()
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


def _is_due(now: float) -> bool:
    limits = _thresholds
    if limits is None or not limits[0] or not gc.isenabled() or gc_state.in_progress:
        return False
    young = gc.get_count()[0]
    room = max(_heap_size * _GROWTH, _SMALLEST_GROWTH)
    if _mostly_garbage:
        room = _heap_size * _GROWTH_OF_GARBAGE
    return young > limits[0] and (now >= _next_time or young > room)


def tick(now: float) -> None:
    """The monitor calls this at each look. It then stops threads while `requests` is true."""
    global _ticks_since_request
    if not _is_due(now):
        requests.clear()
    elif not requests:
        _ticks_since_request = 0
        requests.append(None)
        signals.ask_main_thread(_answer_unless_waiting)
    else:
        _ticks_since_request += 1
        if _ticks_since_request % _UNANSWERED_TICKS == 0:
            with contextlib.suppress(RuntimeError):
                unpatched.start_thread(answer, ())


def _answer_unless_waiting(frame: object) -> None:
    if current_task().waiter is None:
        answer()


@atomic_step
def answer() -> None:
    """Make the collection that is due, if one still is. Call it outside any section."""
    global _next_time, _heap_size, _mostly_garbage
    try:
        requests.pop()
    except IndexError:
        return
    began, young = monotonic(), gc.get_count()[0]
    if gc.isenabled():
        freed = _call_with_hooks(gc.collect, ())  # A preemption request's caller counts as a hook.
        _next_time = began + (monotonic() - began) / _TIME_SHARE
        _heap_size, _mostly_garbage = sys.getallocatedblocks(), 2 * freed >= young


def _after_fork() -> None:
    global _mutex
    _mutex = unpatched.Mutex()
    hand_back()


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _after_fork)
