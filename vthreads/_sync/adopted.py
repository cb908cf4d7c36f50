"""C locks made before patching, or by C code, given virtual behaviour.

The C lock stays the truth: whoever holds an adopted lock holds the C lock too. So a thread that
held it, or was waiting for it inside C, when patching happened still excludes and is excluded.
C code can release one without telling us, so waiters also look again now and then.

The functions here replace the methods of the C types.
"""

import _thread
import contextlib
import weakref

from vthreads._core import Task, atomic, atomic_step, current_host, current_task
from vthreads._cpython import objects
from vthreads._cpython.objects import id_of
from vthreads._os import unpatched
from vthreads._os.unpatched import get_ident, lock_acquire, lock_release
from vthreads._sync.lock import RECHECK, BaseLock, ReentrantLock, deadline_of
from vthreads._sync.side_table import SideTable

_is_owned_in_c = unpatched.RLockType._is_owned
_release_save_in_c = unpatched.RLockType._release_save
_reinit_in_c = unpatched.RLockType._at_fork_reinit


def _recheck(adopted: BaseLock) -> float:
    return RECHECK * max(len(adopted._waiters or ()), 0.2)


class _AdoptedLock(BaseLock):
    """It is made only when a C lock is contended."""

    __slots__ = ("_lock",)
    _recheck = _recheck

    def __init__(self, lock: _thread.LockType) -> None:
        super().__init__()
        self._lock = weakref.ref(lock)

    def _take(self, task: Task) -> bool:
        lock = self._lock()
        if lock is None or not lock_acquire(lock, False):
            return False
        self.forget_holder()
        return super()._take(task)

    def _is_taken(self) -> bool:
        lock = self._lock()
        return lock is not None and lock.locked()

    def forget_holder(self) -> None:
        with contextlib.suppress(RuntimeError):  # It was taken without contention.
            self._drop()


class _AdoptedRLock(ReentrantLock):
    """The C lock belongs to an OS thread, so this one says which thread on it is the holder."""

    __slots__ = ("_lock", "_taken_on")
    _recheck = _recheck

    def __init__(self, lock: object) -> None:
        super().__init__()
        self._lock = weakref.ref(lock)
        self._taken_on = 0  # This OS thread is taking or has taken the C lock for the holder.

    def _take(self, task: Task) -> bool:
        if not super()._take(task):
            return False
        if not _is_owned_in_c(self._lock()):
            self._taken_on = get_ident()
            if unpatched.rlock_acquire(self._lock(), False):
                return True
        self._taken_on = 0
        super()._drop()
        return False

    def _is_taken(self) -> bool:
        in_c = unpatched.RLockType.__repr__(self._lock()).startswith("<locked")
        return super()._is_taken() or in_c

    def _drop(self) -> None:
        if self._taken_on != get_ident():
            objects.set_owner(self._lock(), get_ident())
        _release_save_in_c(self._lock())
        self._taken_on = 0
        super()._drop()

    def is_held_in_c(self) -> bool:
        """Whether the caller took the lock before patching, and so must go on in C."""
        return (
            self._taken_on != get_ident()
            and _is_owned_in_c(self._lock())
            and not current_host().is_carrier
        )


_locks: SideTable[_AdoptedLock] = SideTable()
_rlocks: SideTable[_AdoptedRLock] = SideTable()


@atomic_step
def acquire(lock: _thread.LockType, /, blocking: bool = True, timeout: float = -1) -> bool:
    deadline = None if blocking is True and timeout == -1 else deadline_of(blocking, timeout)
    return lock_acquire(lock, False) or (deadline != 0 and _acquire_slowly(lock, deadline))


@atomic
def _acquire_slowly(lock: _thread.LockType, deadline: float | None) -> bool:
    return _locks.ensure(lock, lambda: _AdoptedLock(lock))._acquire_slowly(deadline)


@atomic
def release(
    lock: _thread.LockType, kind: object = None, error: object = None, traceback: object = None, /
) -> None:
    adopted = _locks.get(id_of(lock))
    if adopted is not None:
        adopted.forget_holder()
    lock_release(lock)
    adopted = _locks.get(id_of(lock))  # A first waiter may have come just now.
    if adopted is not None:
        adopted._wake_next()


def _adopt(lock: object) -> _AdoptedRLock:
    return _rlocks.get(id_of(lock)) or _rlocks.ensure(lock, lambda: _AdoptedRLock(lock))


@atomic
def acquire_reentrant(lock: object, /, blocking: bool = True, timeout: float = -1) -> bool:
    adopted = _adopt(lock)
    if adopted.is_held_in_c():
        return bool(unpatched.rlock_acquire(lock, blocking, timeout))
    return adopted.acquire(blocking, timeout)


@atomic
def release_reentrant(
    lock: object, kind: object = None, error: object = None, traceback: object = None, /
) -> None:
    adopted = _adopt(lock)
    if adopted._holder() is current_task():
        if adopted._depth:
            adopted._depth -= 1
        else:
            adopted._release_slowly()
    elif adopted.is_held_in_c():
        unpatched.rlock_release(lock)
        adopted._wake_next()
    else:
        raise RuntimeError("cannot release un-acquired lock")


@atomic
def is_owned(lock: object, /) -> bool:
    adopted = _adopt(lock)
    return adopted._is_owned() or adopted.is_held_in_c()


def recursion_count(lock: object, /) -> int:
    adopted = _adopt(lock)
    if adopted.is_held_in_c():
        return int(repr(lock).partition("count=")[2].split()[0])
    return adopted._recursion_count()


@atomic
def release_save(lock: object, /) -> tuple[int, int]:
    adopted = _adopt(lock)
    if adopted._is_owned():
        return adopted._release_save()
    saved: tuple[int, int] = _release_save_in_c(lock)
    adopted._wake_next()
    return saved


@atomic
def acquire_restore(lock: object, saved: tuple[int, int], /) -> None:
    _adopt(lock)._acquire_restore(saved)


def reinit_reentrant(lock: object, /) -> None:
    _rlocks.pop(id_of(lock), None)
    _reinit_in_c(lock)
