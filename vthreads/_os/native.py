"""The blocking calls as they are before patching. The runtime uses these and no others."""

import _thread
import gc
import os
import select as _select
import sys
import time
from _queue import Empty, SimpleQueue
from functools import partial
from typing import Any

from vthreads._os.patching import original
from vthreads._os.sections import atomic_step

get_ident = original(_thread.get_ident)
start_thread = original(_thread.start_new_thread)
allocate_lock = original(_thread.allocate_lock)
sleep = original(time.sleep)
read = original(os.read)
write = original(os.write)
close = original(os.close)
stat = original(os.stat)
fstat = original(os.fstat)
select = original(_select.select)
current_frames = original(sys._current_frames)
collect = original(gc.collect)
get_threshold = original(gc.get_threshold)
set_threshold = original(gc.set_threshold)

LockType: Any = _thread.LockType
RLockType: Any = _thread.RLock
PollType: Any = type(_select.poll())
lock_acquire = LockType.acquire
lock_release = LockType.release
rlock_acquire = RLockType.acquire
rlock_release = RLockType.release
poll = PollType.poll
_queue_get, _queue_put = SimpleQueue.get, SimpleQueue.put


class Mutex:
    """A short critical section between OS threads. Nothing inside one may park.

    It is reentrant, because a signal handler or a finalizer may run inside it.
    """

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = RLockType()

    @atomic_step
    def __enter__(self) -> None:
        rlock_acquire(self._lock)

    @atomic_step
    def __exit__(self, *exc_info: object) -> None:
        rlock_release(self._lock)


class Signal:
    """One OS thread sleeps in `wait`; `send` ends that sleep, or else the next one.

    Two sends at once may end two sleeps. It is a queue and not a lock, because without the GIL a
    wait for a lock first yields the core 40 times, and on a busy machine each takes milliseconds.
    The price is a slower wake-up on an idle machine, where that spinning pays.
    """

    __slots__ = ("_queue", "bare_wait")

    def __init__(self) -> None:
        self._queue: SimpleQueue[None] = SimpleQueue()
        # `wait` with no call that a profiler can see. Its timeout is in range, and raises `Empty`.
        self.bare_wait = partial(_queue_get, self._queue, True)

    def wait(self, timeout: float | None = None) -> bool:
        """Return False if `timeout` seconds passed first."""
        try:
            self.bare_wait(None if timeout is None else min(max(timeout, 0), 86400))
        except Empty:
            return False
        return True

    @atomic_step
    def send(self) -> None:
        if self._queue.empty():
            _queue_put(self._queue, None)
