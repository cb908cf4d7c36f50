"""Free-threaded Python only: when garbage is collected, and by whom.

A collection cannot be put off there, so none may begin inside the runtime's code. While any carrier
is awake, the interpreter's first threshold is therefore 0, which turns automatic collection off.
The monitor applies the user's thresholds instead. When a collection is due, the first of the
program's threads to reach a safe point makes it. The monitor asks the carriers first, and all
OS threads from its next tick on. If none of them is running, the collection waits for one.
"""

import sys
from types import FrameType

from vthreads._config import FREE_THREADED
from vthreads._core import lifecycle
from vthreads._core.current import host_if_known
from vthreads._core.monitor import collector
from vthreads._cpython import gc_state
from vthreads._cpython.broadcast_request import BroadcastRequest
from vthreads._cpython.patching import original
from vthreads._cpython.sections import atomic, atomic_step
from vthreads._cpython.thread_state import MovableState
from vthreads._os import unpatched
from vthreads._os.unpatched import gc

# Every collection visits the whole heap. As in CPython, one is therefore due only when the number
# of objects has grown by this fraction, which keeps the total cost linear.
_GROWTH = 1 / 4

_call_with_hooks = original(sys.call_tracing)

requests: list[None] = []  # It has an item while a collection is due. Whoever pops that makes it.
_thresholds: tuple[int, ...] | None = None  # These are the user's, while ours are in force.
_mutex = unpatched.Mutex()  # It guards `_thresholds`.
_broadcast: BroadcastRequest | None = None  # The monitor sets this while it asks all OS threads.
_asked_at_count = 0  # This was the count of new objects when it last did.


def take_over() -> None:
    """Turn automatic collection off, as the monitor wakes."""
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
    """Turn automatic collection on again, as the monitor falls asleep."""
    global _thresholds
    with _mutex:
        _withdraw_request()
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


def _is_due() -> bool:
    limits = _thresholds
    if limits is None or not limits[0] or not gc.isenabled() or gc_state.in_progress:
        return False
    return gc.get_count()[0] > max(limits[0], gc_state.survivors() * _GROWTH)


def tick() -> None:
    """The monitor calls this at each look. It then stops carriers while `requests` is true."""
    global _broadcast, _asked_at_count
    if not _is_due():
        _withdraw_request()
    elif not requests:
        requests.append(None)
    elif (count := gc.get_count()[0]) != _asked_at_count:  # Some thread is still allocating.
        _asked_at_count = count
        if _broadcast is None:
            _broadcast = BroadcastRequest(MovableState(), _on_broadcast)
        _broadcast.arm_everywhere()


def _withdraw_request() -> None:
    global _broadcast
    requests.clear()
    if _broadcast is not None:
        _broadcast.disarm()
        _broadcast = None


@atomic_step
def _on_broadcast(frame: FrameType) -> None:
    """A carrier answers through its own request, which knows where its task can wait."""
    host = host_if_known()
    if host is None or not (host.is_carrier or collector.is_unfit(host, frame)):
        if (broadcast := _broadcast) is not None:
            broadcast.disarm()
        answer()


@atomic_step
def answer() -> None:
    """Make the collection that is due, if one still is. Call it outside any section."""
    try:
        requests.pop()
    except IndexError:
        return
    if gc.isenabled():
        _call_with_hooks(gc.collect, ())  # A preemption request runs as a hook.


def _after_fork() -> None:
    global _mutex
    _mutex = unpatched.Mutex()
    if _broadcast is not None:
        _broadcast._mutex = unpatched.Mutex()
    hand_back()


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _after_fork)
