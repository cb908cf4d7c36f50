"""The system's calls as they were before patching. The runtime uses these and no others.

Each is a private copy, so neither `patch_all` nor a program's own `mock.patch` or freezegun reaches
it. `os`, `select`, `gc` and `time` here hold copies of all the built-in functions of those modules.
"""

import _thread
import gc as _gc
import importlib.machinery
import importlib.util
import os as _os
import posix as _posix
import select as _select
import sys as _sys
from _queue import Empty, SimpleQueue
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vthreads._cpython import exit_flag
from vthreads._cpython.patching import built_in, original
from vthreads._cpython.sections import Mutex, get_ident, muted
from vthreads._os import own_threads

__all__ = ["Mutex", "gc", "get_ident", "os", "select", "time"]


def _copy_of(*modules: ModuleType) -> ModuleType:
    copy = ModuleType(modules[0].__name__)
    for module in modules:
        public = {name: value for name, value in vars(module).items() if name[:2] != "__"}
        vars(copy).update({name: original(value) for name, value in public.items()})
    return copy


def _new_instance(name: str) -> ModuleType:
    """A built-in module made afresh, since the clock may be frozen while vthreads is imported."""
    importer = importlib.machinery.BuiltinImporter
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, importer))  # type: ignore[arg-type]
    importer.exec_module(module)
    return module


if TYPE_CHECKING:
    import gc
    import os
    import select
    import time
else:
    gc, os, select = _copy_of(_gc), _copy_of(_os, _posix), _copy_of(_select)
    time = _new_instance("time")

monotonic, sleep = time.monotonic, time.sleep
get_native_id = original(_thread.get_native_id)
start_thread = built_in(_thread, "start_new_thread")  # A debugger wraps it, to list the threads.
allocate_lock = original(_thread.allocate_lock)
current_frames = original(_sys._current_frames)
is_finalizing = original(_sys.is_finalizing)

LockType = _thread.LockType
RLockType: Any = _thread.RLock
PollType = type(select.poll())
lock_acquire, lock_release = LockType.acquire, LockType.release
rlock_acquire, rlock_release = RLockType.acquire, RLockType.release
poll = PollType.poll
_queue_get, _queue_put, _queue_is_empty = SimpleQueue.get, SimpleQueue.put, SimpleQueue.empty


class _QueueSignal:
    """One OS thread sleeps in `wait`; `send` ends that sleep, or else the next one.

    Two sends at once may end two sleeps. It is a queue and not a lock, because without the GIL a
    wait for a lock first yields the core 40 times, and on a busy machine each takes milliseconds.
    The price is a slower wake-up on an idle machine, where that spinning pays.
    """

    __slots__ = ("_queue", "bare_wait")

    def __init__(self) -> None:
        self._queue: SimpleQueue[None] = SimpleQueue()
        # This waits with no call that a profiler can see, and raises `Empty` at its timeout.
        self.bare_wait: Callable[[float | None], None] = partial(_queue_get, self._queue, True)

    def wait(self, timeout: float | None = None) -> bool:
        """Return False if `timeout` seconds passed first."""
        try:
            self.bare_wait(None if timeout is None else min(max(timeout, 0), 86400))
        except Empty:
            return False
        return True

    def send(self) -> None:
        if _queue_is_empty(self._queue):
            _queue_put(self._queue, None)


class _LockSignal:
    """The same, on a lock that is free while a send is pending.

    Before Python 3.13, `SimpleQueue.get` sleeps for ever if its timeout runs out between two of its
    inner waits, which a signal or a busy machine can bring about.
    """

    __slots__ = ("_lock", "bare_wait")

    def __init__(self) -> None:
        self._lock = allocate_lock()
        lock_acquire(self._lock)
        # This one gives False at its timeout.
        self.bare_wait: Callable[[float], bool] = partial(lock_acquire, self._lock, True)

    def wait(self, timeout: float | None = None) -> bool:
        return self.bare_wait(-1 if timeout is None else min(max(timeout, 0), 86400))

    def send(self) -> None:
        try:  # noqa: SIM105 (`suppress` would double the cost of a wake-up)
            lock_release(self._lock)
        except RuntimeError:
            pass


if TYPE_CHECKING or _sys.version_info >= (3, 13):
    Signal = _QueueSignal
else:
    Signal = _LockSignal


def sleep_until(condition: Callable[[], object], pause: float = 0.001) -> None:
    """Give another OS thread about a second to make `condition` true.

    The limit counts pauses and not time, since a large collection stops every thread.
    """
    for _ in range(round(1 / pause)):
        if condition():
            return
        sleep(pause)


def start_muted_thread(function: Callable[..., object], args: tuple[object, ...]) -> None:
    """Start one of the runtime's own threads, which no trace, profile or monitoring hook sees."""
    own_threads.start(_start_muted, partial(function, *args))


def start_and_wait(function: Callable[[Signal], object], timeout: float) -> None:
    """As `start_muted_thread`, and wait until the thread sends the signal that it is given.

    A thread that finds no memory for its first frame ends unseen, and the program may be about to
    use up all that it is allowed.
    """
    start_muted_thread(function, (begun := Signal(),))
    begun.wait(timeout)


def _start_muted(run: Callable[[], object]) -> None:
    try:
        start_thread(muted(run), ())
    except RuntimeError:
        if not exit_flag.clear():
            raise
        start_thread(muted(run), ())
