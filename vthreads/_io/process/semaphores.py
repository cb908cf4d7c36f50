"""The semaphores of `multiprocessing`. They are waited for as file locks are.

Of the virtual threads that wait for one semaphore, only the first takes an OS thread. The others
queue behind it here.

C records the OS thread that holds one. We put a virtual thread's ident there.
"""

from typing import Protocol
from weakref import WeakValueDictionary

from vthreads._core import (
    Host,
    WaitKind,
    atomic,
    blocking_unbounded,
    current_host,
    current_task,
    lifecycle,
)
from vthreads._cpython.objects import SemaphoreFields, fields_of, id_of
from vthreads._io.calls import Call
from vthreads._os.unpatched import get_ident, monotonic
from vthreads._sync.lock import Lock
from vthreads._sync.waits import poll_until

_RECURSIVE = 0  # This is a `SemLock.kind`.
_LONGEST_TIMEOUT = 1e8

# By a semaphore's id, this holds the lock of its first waiter, for as long as any thread waits.
_turns: WeakValueDictionary[int, Lock] = WeakValueDictionary()
lifecycle.reset_in_child.add(lifecycle.Stage.IO, _turns.clear)


class _SemLock(Protocol):
    kind: int


@atomic
def _turn_at(semaphore: object) -> Lock:
    return _turns.setdefault(id_of(semaphore), Lock())


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else min(max(deadline - monotonic(), 0.0), _LONGEST_TIMEOUT)


def _owns(host: Host, fields: SemaphoreFields) -> bool:
    return bool(fields.count > 0 and fields.owner == host.task.ident)


def semaphore_acquire(original: Call) -> Call:
    def take(semaphore: object, block: bool, timeout: float | None) -> bool:
        taken: bool = original(semaphore, block, timeout)
        if taken:
            fields_of(semaphore).owner = current_task().ident
        return taken

    def poll(semaphore: object, deadline: float | None) -> bool:
        return poll_until(lambda: take(semaphore, False, None), WaitKind.SEMAPHORE, deadline)

    def wait(semaphore: object, deadline: float | None) -> bool:
        if current_host().is_carrier:  # No OS thread could be started.
            return poll(semaphore, deadline)
        return take(semaphore, True, _left(deadline))

    wait.__qualname__ = original.__qualname__  # A dump shows this.

    def acquire(semaphore: _SemLock, /, block: bool = True, timeout: float | None = None) -> bool:
        host = current_host()
        if host.task.ident != get_ident() and semaphore.kind == _RECURSIVE:
            fields = fields_of(semaphore)
            if _owns(host, fields):
                fields.count += 1
                return True
        if not host.cooperative or not block:
            return take(semaphore, block, timeout)
        if take(semaphore, False, timeout):
            return True
        deadline = None if timeout is None else monotonic() + float(timeout)
        if not host.is_carrier:
            return (poll if host.task.has_alarms else wait)(semaphore, deadline)
        turn, left = _turn_at(semaphore), _left(deadline)
        if not turn.acquire(timeout=-1 if left is None else left):
            return take(semaphore, False, None)
        try:
            if host.task.has_alarms:
                return poll(semaphore, deadline)
            return take(semaphore, False, None) or blocking_unbounded(wait, semaphore, deadline)
        finally:
            turn.release()

    return acquire


def semaphore_enter(original: Call) -> Call:
    return lambda semaphore, /: semaphore.acquire()


def semaphore_release(original: Call) -> Call:
    def release(semaphore: _SemLock, /, *exc_info: object) -> None:
        host = current_host()
        if host.task.ident != get_ident() and semaphore.kind == _RECURSIVE:
            fields = fields_of(semaphore)
            if _owns(host, fields):
                if fields.count > 1:
                    fields.count -= 1
                    return
                fields.owner = get_ident()
        original(semaphore, *exc_info)

    return release


def semaphore_is_mine(original: Call) -> Call:
    return lambda semaphore, /: _owns(current_host(), fields_of(semaphore))
