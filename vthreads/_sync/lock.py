"""Lock and RLock, which exclude across virtual and platform threads.

A lock's state is a dict, because `setdefault` takes it and records its holder in one atomic step.
A free lock goes to whoever asks first, which spares a hand-over. But a waiter that was woken and
lost is handed the lock at the next release, so that a thread that relocks in a loop starves no one.

The uncontended paths are written out in each class: a call would cost a third of their time.
"""

from time import monotonic
from typing import Any

from vthreads._core.alarms import Shield, postpone
from vthreads._core.host import hosts
from vthreads._core.runtime import runtime
from vthreads._core.waiter import Waiter
from vthreads._errors import Interrupted
from vthreads._os import native
from vthreads._os.native import get_ident
from vthreads._os.sections import atomic_step
from vthreads._sync.wait_queue import WaitQueue

HOLDER, QUEUE = 0, 1  # keys of the state; the holder is an ident, or a waiter that was handed it
_GRACE, _LONGEST_GRACE = 0.05, 1.0
_PATIENCE = 0.001  # a waiter that has lost for this long is owed the lock
RECHECK = 0.05  # how often to look when a wake-up may never come


_HANDED = "handed"  # what a waiter is woken with if the lock has been taken for it


class _Owed(Waiter):
    __slots__ = ("ident",)

    @atomic_step
    def offer(self, lock: "Mutex") -> bool:
        """As `wake`; but take the lock for this waiter once it can no longer leave."""
        try:
            task = self.ticket.pop()
        except IndexError:
            return False
        if self.host.dead:
            return False
        self.ident = task.ident
        self.value = _HANDED if lock._take(self) else True
        self.host.nudge(task)
        return True


@atomic_step
def deadline_of(blocking: Any, timeout: Any) -> float | None:
    """Check `acquire`'s arguments as the stdlib does."""
    if not (blocking is True and type(timeout) is float and 0 <= timeout < 1e9):
        native.lock_acquire(native.allocate_lock(), blocking, timeout)
    if not blocking:
        return 0.0
    return None if timeout < 0 else monotonic() + float(timeout)


class _AlsoNative(type):
    """Keeps `isinstance(lock, threading.Lock)` true of a lock from before patching."""

    @atomic_step
    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or type(instance) is vars(cls).get("_native")


class Mutex(metaclass=_AlsoNative):
    """The contended paths."""

    __slots__ = ("__weakref__", "_state", "_waiters")

    @atomic_step
    def __init__(self) -> None:
        self._state: dict[int, Any] = {}
        self._waiters: WaitQueue | None = None

    @atomic_step
    def _at_fork_reinit(self) -> None:
        self._state.clear()
        self._waiters = None

    @atomic_step
    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError(f"cannot pickle '_thread.{type(self).__name__}' object")

    @atomic_step
    def locked(self) -> bool:
        return HOLDER in self._state

    @atomic_step
    def _holder(self) -> int | None:
        """The ident of the thread that took the lock."""
        holder = self._state.get(HOLDER)
        return holder.ident if type(holder) is _Owed else holder

    @atomic_step
    def _take(self, token: object) -> bool:
        return HOLDER not in self._state and self._state.setdefault(HOLDER, token) is token

    @atomic_step
    def _is_taken(self) -> bool:
        return HOLDER in self._state

    @atomic_step
    def _accept(self, ident: int) -> None:
        """After a hand-over. Any thread may have released a plain lock since, so leave it be."""

    @atomic_step
    def _drop(self) -> None:
        del self._state[HOLDER]

    @atomic_step
    def _recheck(self) -> float | None:
        return None

    @atomic_step
    def _wake_next(self) -> None:
        """After a release."""
        waiters = self._waiters
        while waiters:
            try:
                waiter = waiters.popleft()
            except IndexError:
                return
            if waiter.offer(self) if type(waiter) is _Owed else waiter.wake():
                return

    @atomic_step
    def _acquire_slowly(self, deadline: float | None) -> bool:
        try:
            return self._contend(deadline)
        except Interrupted as interrupt:
            # Library code does not expect an interrupt at a mutex that is held for a moment.
            if not self._contend_briefly():
                raise
            postpone(interrupt)
            return True

    @atomic_step
    def _contend_briefly(self) -> bool:
        last_chance = monotonic() + _LONGEST_GRACE
        with Shield():
            while not self._contend(monotonic() + _GRACE):
                holder = runtime.find(self._holder() or 0)
                waiter = holder and holder.waiter
                stuck = holder in (None, hosts[get_ident()].task) or (waiter and waiter.ticket)
                if stuck or monotonic() > last_chance:
                    return False  # the holder is not just waiting for its turn to run
        return True

    @atomic_step
    def _contend(self, deadline: float | None) -> bool:
        host = hosts[get_ident()]
        ident, outer = host.task.ident, host.task.waiter
        state = self._state
        waiters = self._waiters = state.setdefault(QUEUE, WaitQueue())
        began = monotonic()
        kind, enqueue = Waiter, waiters.append
        while deadline is None or monotonic() < deadline:
            # A signal handler may be waiting in the middle of its own thread's wait for this lock.
            recheck = self._recheck() if outer is None else RECHECK
            waiter = kind(host, self)
            waiter.since = began
            enqueue(waiter)
            woken = None
            try:
                limit = (
                    deadline if recheck is None else min(monotonic() + recheck, deadline or 1e99)
                )
                # Withdraw before taking the lock, or its next release could be spent on us.
                if self._is_taken() or not waiter.cancel():
                    woken = waiter.wait(limit)
            except BaseException:
                self._abandon(waiter)
                raise
            finally:
                if not woken:
                    waiters.discard(waiter)
            held = None if outer is None else state.get(HOLDER)
            if type(held) is _Owed and held.ident == ident and held.value is _HANDED:
                held.value, woken = True, _HANDED  # to a wait that this one is in the middle of
            if woken is _HANDED:
                self._accept(ident)
                return True
            if self._take(ident):
                return True
            if woken:
                enqueue = waiters.appendleft
                kind = _Owed if monotonic() - began > _PATIENCE else Waiter
        return self._take(ident)

    @atomic_step
    def _abandon(self, waiter: Waiter) -> None:
        """Pass on a wake-up that an exception, such as Ctrl-C, has made useless."""
        if not waiter.cancel() and waiter.value is not None:
            if self._state.get(HOLDER) is waiter:
                self._drop()
            self._wake_next()

    @atomic_step
    def _acquire_shielded(self) -> None:
        if not self._take(hosts[get_ident()].task.ident):
            with Shield():
                self._contend(None)


class Lock(Mutex):
    __module__ = "_thread"
    __slots__ = ()
    _native = native.LockType

    @atomic_step
    def __init_subclass__(cls) -> None:
        raise TypeError("type '_thread.lock' is not an acceptable base type")

    @atomic_step
    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        deadline = None
        if timeout != -1 or blocking is not True:
            deadline = (
                0.0 if blocking is False and timeout == -1 else deadline_of(blocking, timeout)
            )
        state, ident = self._state, hosts[get_ident()].task.ident
        if 0 not in state and state.setdefault(0, ident) is ident:
            return True
        return deadline != 0 and self._acquire_slowly(deadline)

    @atomic_step
    def __enter__(self) -> bool:
        state, ident = self._state, hosts[get_ident()].task.ident
        if 0 not in state and state.setdefault(0, ident) is ident:
            return True
        return self._acquire_slowly(None)

    @atomic_step
    def release(self) -> None:
        try:
            del self._state[0]
        except KeyError:
            raise RuntimeError("release unlocked lock") from None
        if self._waiters:
            self._wake_next()

    @atomic_step
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        try:
            del self._state[0]
        except KeyError:
            raise RuntimeError("release unlocked lock") from None
        if self._waiters:
            self._wake_next()

    acquire_lock, release_lock, locked_lock = acquire, release, Mutex.locked

    # What `threading.Condition` looks for.

    _is_owned = Mutex.locked
    _release_save = release

    @atomic_step
    def _acquire_restore(self, saved: None) -> None:
        self._acquire_shielded()

    @atomic_step
    def __repr__(self) -> str:
        return f"<{'locked' if self.locked() else 'unlocked'} _thread.lock object at {id(self):#x}>"


class RLock(Mutex):
    __module__ = "_thread"
    __slots__ = ("_depth",)
    _native = native.RLockType

    @atomic_step
    def __init__(self, *ignored: object, **also_ignored: object) -> None:  # as in C
        self._state = {}
        self._waiters = None
        self._depth = 0  # acquisitions beyond the first; the holder's

    @atomic_step
    def __init_subclass__(cls) -> None:
        cls.__new__ = staticmethod(_ready_made) if cls.__new__ is object.__new__ else cls.__new__  # type: ignore[assignment]

    @atomic_step
    def _accept(self, ident: int) -> None:
        self._state[HOLDER] = ident

    @atomic_step
    def _at_fork_reinit(self) -> None:
        super()._at_fork_reinit()
        self._depth = 0

    @atomic_step
    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        deadline = None
        if timeout != -1 or blocking is not True:
            deadline = deadline_of(blocking, timeout)
        state, ident = self._state, hosts[get_ident()].task.ident
        if 0 in state:
            if state.get(0) == ident:
                self._depth += 1
                return True
        elif state.setdefault(0, ident) is ident:
            return True
        return deadline != 0 and self._acquire_slowly(deadline)

    __enter__ = acquire

    @atomic_step
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if self._state.get(0) != hosts[get_ident()].task.ident:
            raise RuntimeError("cannot release un-acquired lock")
        if self._depth:
            self._depth -= 1
        else:
            del self._state[0]
            if self._waiters:
                self._wake_next()

    @atomic_step
    def release(self) -> None:
        RLock.__exit__(self)

    @atomic_step
    def _recursion_count(self) -> int:
        return self._depth + 1 if self._is_owned() else 0

    # What `threading.Condition` looks for.

    @atomic_step
    def _is_owned(self) -> bool:
        return bool(self._state.get(HOLDER) == hosts[get_ident()].task.ident)

    @atomic_step
    def _release_save(self) -> tuple[int, int]:
        if HOLDER not in self._state:
            raise RuntimeError("cannot release un-acquired lock")
        saved = self._depth + 1, self._state[HOLDER]
        self._depth = 0
        self._drop()
        self._wake_next()
        return saved

    @atomic_step
    def _acquire_restore(self, saved: tuple[int, int]) -> None:
        self._acquire_shielded()
        self._depth = saved[0] - 1

    @atomic_step
    def __repr__(self) -> str:
        count = self._depth + 1 if HOLDER in self._state else 0
        return (
            f"<{'locked' if count else 'unlocked'} _thread.RLock object"
            f" owner={self._holder() or 0} count={count} at {id(self):#x}>"
        )


@atomic_step
def _ready_made(cls: type[RLock], /, *args: object, **kwargs: object) -> RLock:
    """A subclass of the C type need not call its `__init__`."""
    lock = object.__new__(cls)
    RLock.__init__(lock)
    return lock


Lock.__name__ = "lock"  # as error messages name it
