"""The semaphores of `multiprocessing`. They are waited for as file locks are.

C records the OS thread that holds one. We put a virtual thread's ident there.
"""

from typing import Any

from vthreads._core import Host, blocking_unbounded, current_host, current_task
from vthreads._cpython.objects import SemaphoreFields, fields_of
from vthreads._io.calls import Call
from vthreads._os.unpatched import get_ident, monotonic
from vthreads._sync.waits import poll_until

_RECURSIVE = 0  # This is a `SemLock.kind`.


def _owns(host: Host, fields: SemaphoreFields) -> bool:
    return bool(fields.count > 0 and fields.owner == host.task.ident)


def semaphore_acquire(original: Call) -> Call:
    def take(semaphore: Any, block: Any, timeout: Any) -> bool:
        taken: bool = original(semaphore, block, timeout)
        if taken:
            fields_of(semaphore).owner = current_task().ident
        return taken

    def acquire(semaphore: Any, /, block: Any = True, timeout: Any = None) -> bool:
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
        if not host.task.has_alarms:
            return blocking_unbounded(take, semaphore, block, timeout)
        deadline = None if timeout is None else monotonic() + float(timeout)
        return poll_until(lambda: take(semaphore, False, None), "a semaphore", deadline)

    return acquire


def semaphore_enter(original: Call) -> Call:
    return lambda semaphore, /: semaphore.acquire()


def semaphore_release(original: Call) -> Call:
    def release(semaphore: Any, /, *exc_info: object) -> None:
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
