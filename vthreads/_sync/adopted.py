"""C locks made before patching, or by C code, given virtual behaviour.

The C lock stays the truth: whoever holds an adopted lock holds the C lock too. So a thread that
held it, or was waiting for it inside C, when patching happened still excludes and is excluded.
C code can release one without telling us, so waiters also look again now and then.

The functions here replace the methods of the C types.
"""

import weakref
from typing import Any

from vthreads._core.host import hosts
from vthreads._os import capi, native
from vthreads._os.native import get_ident, lock_acquire, lock_release
from vthreads._os.sections import atomic_step
from vthreads._sync.lock import HOLDER, RECHECK, Mutex, RLock, deadline_of
from vthreads._sync.wait_queue import SideTable

_native_is_owned = native.RLockType._is_owned
_native_release_save = native.RLockType._release_save
_native_reinit = native.RLockType._at_fork_reinit


class _AdoptedLock(Mutex):
    """Made only when a C lock is contended."""

    __slots__ = ("_lock",)

    @atomic_step
    def __init__(self, lock: Any) -> None:
        super().__init__()
        self._lock = weakref.ref(lock)

    @atomic_step
    def _take(self, token: object) -> bool:
        if not lock_acquire(self._lock(), False):
            return False
        self._state[HOLDER] = token
        return True

    @atomic_step
    def _is_taken(self) -> bool:
        return bool(self._lock().locked())  # type: ignore[union-attr]

    @atomic_step
    def _drop(self) -> None:
        self._state.pop(HOLDER, None)
        lock_release(self._lock())

    @atomic_step
    def _recheck(self) -> float:
        return RECHECK * max(len(self._waiters or ()), 0.2)


class _AdoptedRLock(RLock):
    """The C lock belongs to an OS thread, so this one says which thread on it is the holder."""

    __slots__ = ("_lock", "_taken_on")
    _recheck: Any = _AdoptedLock._recheck

    @atomic_step
    def __init__(self, lock: Any) -> None:
        super().__init__()
        self._lock = weakref.ref(lock)
        self._taken_on = 0  # the OS thread that is taking or has taken the C lock for this object

    @atomic_step
    def _take(self, token: object) -> bool:
        if not super()._take(token):
            return False
        if not _native_is_owned(self._lock()):
            self._taken_on = get_ident()
            if native.rlock_acquire(self._lock(), False):
                return True
        self._taken_on = 0
        super()._drop()
        return False

    @atomic_step
    def _is_taken(self) -> bool:
        return super()._is_taken() or native.RLockType.__repr__(self._lock()).startswith("<locked")

    @atomic_step
    def _drop(self) -> None:
        # Only its owner may release the C lock, and it may have been taken on another OS thread.
        capi.words(id(self._lock()) + capi.HEADER, 2)[1] = get_ident()
        _native_release_save(self._lock())
        self._taken_on = 0
        super()._drop()


_locks: SideTable[_AdoptedLock] = SideTable()
_rlocks: SideTable[_AdoptedRLock] = SideTable()


@atomic_step
def acquire(lock: Any, /, blocking: bool = True, timeout: float = -1) -> bool:
    deadline = None if blocking is True and timeout == -1 else deadline_of(blocking, timeout)
    if lock_acquire(lock, False):
        return True
    return deadline != 0 and _locks.ensure(lock, lambda: _AdoptedLock(lock))._acquire_slowly(
        deadline
    )


@atomic_step
def release(lock: Any, /, *exc_info: object) -> None:
    adopted = _locks.get(id(lock))
    if adopted is not None:
        adopted._state.pop(HOLDER, None)
    lock_release(lock)
    adopted = _locks.get(id(lock))  # a first waiter may have come just now
    if adopted is not None:
        adopted._wake_next()


@atomic_step
def _adopt(lock: Any) -> _AdoptedRLock:
    return _rlocks.get(id(lock)) or _rlocks.ensure(lock, lambda: _AdoptedRLock(lock))


@atomic_step
def _held_natively(lock: Any, adopted: _AdoptedRLock) -> bool:
    """Whether the caller took the lock before patching, and so must go on in C."""
    ident = get_ident()
    return adopted._taken_on != ident and _native_is_owned(lock) and not hosts[ident].switches


@atomic_step
def acquire_reentrant(lock: Any, /, blocking: bool = True, timeout: float = -1) -> bool:
    deadline = None if blocking is True and timeout == -1 else deadline_of(blocking, timeout)
    adopted = _adopt(lock)
    if adopted._is_owned():
        adopted._depth += 1
        return True
    if _held_natively(lock, adopted):
        return bool(native.rlock_acquire(lock))
    if adopted._take(hosts[get_ident()].task.ident):
        return True
    return deadline != 0 and adopted._acquire_slowly(deadline)


@atomic_step
def release_reentrant(lock: Any, /, *exc_info: object) -> None:
    adopted = _adopt(lock)
    if adopted._is_owned():
        if adopted._depth:
            adopted._depth -= 1
            return
        adopted._drop()
    elif _held_natively(lock, adopted):
        native.rlock_release(lock)
    else:
        raise RuntimeError("cannot release un-acquired lock")
    adopted._wake_next()


@atomic_step
def is_owned(lock: Any, /) -> bool:
    adopted = _adopt(lock)
    return adopted._is_owned() or _held_natively(lock, adopted)


@atomic_step
def recursion_count(lock: Any, /) -> int:
    adopted = _adopt(lock)
    if _held_natively(lock, adopted):
        return int(repr(lock).partition("count=")[2].split()[0])
    return adopted._recursion_count()


@atomic_step
def release_save(lock: Any, /) -> Any:
    adopted = _adopt(lock)
    if adopted._is_owned():
        return adopted._release_save()
    saved = _native_release_save(lock)
    adopted._wake_next()
    return saved


@atomic_step
def acquire_restore(lock: Any, saved: tuple[int, int], /) -> None:
    _adopt(lock)._acquire_restore(saved)


@atomic_step
def reinit_reentrant(lock: Any, /) -> None:
    _rlocks.pop(id(lock), None)
    _native_reinit(lock)
