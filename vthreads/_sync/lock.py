"""Lock and RLock, which exclude across virtual and platform threads.

A lock's state is a dict, because `setdefault` takes it and records its holder in one atomic step.
A free lock goes to whoever asks first, which spares a hand-over. But a waiter that was woken and
lost is handed the lock at the next release, so that a thread that relocks in a loop starves no one.

The uncontended paths are single steps, and need no section. Taking a lock goes as deep into the
stack as releasing it does, so `with lock:` cannot meet the recursion limit on its way out.
"""

from typing import ClassVar, NoReturn, cast

from vthreads._core import (
    ParkingLot,
    Shield,
    Task,
    Waiter,
    atomic,
    atomic_step,
    current_host,
    current_task,
    postpone,
    raise_later,
)
from vthreads._cpython.fast_wrappers import copy_of
from vthreads._errors import Interrupted
from vthreads._os import unpatched
from vthreads._os.unpatched import monotonic

# These are the keys of a lock's state. `setdefault` makes racing waiters share one parking lot.
HOLDER, _LOT = 0, 1
# An interrupted waiter goes on waiting in steps of `_GRACE` seconds while the holder is runnable.
_GRACE, _LONGEST_GRACE = 0.05, 1.0
_PATIENCE = 0.001  # A waiter that has been losing for this long is handed the lock.
RECHECK = 0.05  # This is how often to look when a wake-up may never come.
_HANDED = "handed"  # A waiter is woken with this if the lock has been taken for it.


class _StarvingWaiter(Waiter):
    __slots__ = ()

    def hand(self, lock: "BaseLock") -> bool:
        """As `wake`, but take the lock for this waiter once it can no longer leave."""
        task = self.claim()
        if task is None or self.host.gone:
            return False
        self.resume(task, _HANDED if lock._take(task) else True)
        return True


def deadline_of(blocking: bool, timeout: float) -> float | None:
    """Check `acquire`'s arguments as the stdlib does. The deadline is 0 if it must not wait."""
    if blocking is False and timeout == -1:
        return 0.0
    if not (blocking is True and type(timeout) is float and 0 <= timeout < 1e9):
        unpatched.lock_acquire(unpatched.allocate_lock(), blocking, timeout)
    if not blocking:
        return 0.0
    return None if timeout < 0 else monotonic() + float(timeout)


class _AlsoNative(type):
    """It keeps `isinstance(lock, threading.Lock)` true of a lock from before patching."""

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or type(instance) is vars(cls).get("_native")


class BaseLock(metaclass=_AlsoNative):
    """A lock that any thread may release."""

    __slots__ = ("__weakref__", "_state", "_waiters")

    def __init__(self) -> None:
        self._state: dict[int, Task] = {}
        self._waiters: ParkingLot | None = None  # It is made by the first thread that must wait.

    def _at_fork_reinit(self) -> None:
        self._state = {}  # Without the GIL, a fork can leave the old dict's own mutex locked.
        self._waiters = None

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(f"cannot pickle '_thread.{type(self).__name__}' object")

    @atomic_step
    def locked(self) -> bool:
        return HOLDER in self._state

    def _holder(self) -> Task | None:
        """The thread that took the lock."""
        return self._state.get(HOLDER)

    @atomic_step
    def _take(self, task: Task) -> bool:
        state = self._state
        return HOLDER not in state and state.setdefault(HOLDER, task) is task

    def _drop(self) -> None:
        try:
            del self._state[HOLDER]
        except KeyError:
            raise RuntimeError("release unlocked lock") from None

    @atomic_step
    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        deadline = None if timeout == -1 and blocking is True else deadline_of(blocking, timeout)
        return self._take(current_task()) or (deadline != 0 and self._acquire_slowly(deadline))

    @atomic_step
    def release(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        """It is `__exit__` too, and ignores that method's arguments."""
        if self._waiters:
            return self._release_slowly()
        try:
            del self._state[HOLDER]
            if self._waiters:  # A waiter has arrived since the check above.
                self._wake_next()
        except KeyError:
            raise RuntimeError("release unlocked lock") from None
        except BaseException:  # A trace hook has raised between those two steps.
            self._wake_next()
            raise

    __enter__, __exit__ = acquire, release

    # These are the contended paths.

    def _is_taken(self) -> bool:
        return HOLDER in self._state

    def _recheck(self) -> float | None:
        """How often a waiter must look for itself, if a release may come without a wake-up."""
        return None

    @atomic
    def _release_slowly(self) -> None:
        self._drop()
        self._wake_next()

    @atomic
    def _wake_next(self) -> None:
        waiters = self._waiters
        while waiters:
            try:
                waiter = waiters.popleft()
            except IndexError:
                return
            if waiter.hand(self) if type(waiter) is _StarvingWaiter else waiter.wake():
                return

    @atomic
    def _acquire_slowly(self, deadline: float | None) -> bool:
        try:
            return self._contend(deadline)
        except Interrupted as interrupt:
            # Library code does not expect an interrupt at a mutex that is held for a moment.
            if not self._contend_briefly():
                raise
            postpone(interrupt)
            return True

    @atomic
    def _acquire_regardless(self) -> None:
        """Take the lock back after a wait. Only a second exception, such as Ctrl-C, stops that."""
        task = current_task()
        if not self._take(task):
            with Shield():
                try:
                    self._contend(None)
                except BaseException as error:
                    self._contend(None)
                    raise_later(task, error)

    def _contend_briefly(self) -> bool:
        """Go on waiting while the holder is runnable, since it will probably release soon."""
        last_chance = monotonic() + _LONGEST_GRACE
        with Shield():
            while not self._contend(monotonic() + _GRACE):
                holder = self._holder()
                if holder is None or holder is current_task() or holder.done or not holder.virtual:
                    return False
                if holder.is_parked or monotonic() > last_chance:
                    return False
        return True

    def _contend(self, deadline: float | None) -> bool:
        host = current_host()
        task, outer = host.task, host.task.waiter
        waiters = self._waiters = cast(ParkingLot, self._state.setdefault(_LOT, ParkingLot()))  # type: ignore[arg-type]
        began = monotonic()
        kind, enqueue = Waiter, waiters.append
        while deadline is None or monotonic() < deadline:
            # A signal handler may be waiting in the middle of its own thread's wait for this lock.
            recheck = self._recheck() if outer is None else RECHECK
            limit = deadline if recheck is None else min(monotonic() + recheck, deadline or 1e99)
            waiter = kind(host, self)
            waiter.since = began
            enqueue(waiter)
            if (holder := self._holder()) is not None:
                holder.boost()
            woken = None
            try:
                # Withdraw before taking the lock, or its next release could be spent on us.
                if self._is_taken() or not waiter.claim():
                    woken = waiter.wait(limit)
            finally:
                if not woken:
                    waiters.discard(waiter)
            if outer is not None and outer.on is self and outer.value is _HANDED:
                outer.value, woken = True, _HANDED  # That wait will have to queue again.
            if woken is _HANDED or self._take(task):
                return True
            if woken:
                enqueue = waiters.appendleft
                kind = _StarvingWaiter if monotonic() - began > _PATIENCE else Waiter
        return self._take(task)


# The method's fast-path wrapper would make a release go deeper than an acquisition.
_release_once = copy_of(BaseLock.release)


class Lock(BaseLock):
    __module__ = "_thread"
    __slots__ = ()
    _native: ClassVar[type] = unpatched.LockType

    def __init_subclass__(cls) -> None:
        raise TypeError("type '_thread.lock' is not an acceptable base type")

    acquire_lock, release_lock, locked_lock = BaseLock.acquire, BaseLock.release, BaseLock.locked

    # `threading.Condition` looks for these.

    _is_owned = BaseLock.locked
    _release_save = BaseLock.release

    @atomic_step
    def _acquire_restore(self, saved: None) -> None:
        if not self._take(current_task()):
            self._acquire_regardless()

    def __repr__(self) -> str:
        return f"<{'locked' if self.locked() else 'unlocked'} _thread.lock object at {id(self):#x}>"


class ReentrantLock(BaseLock):
    """A lock that its holder may take again, and that only its holder may release."""

    __slots__ = ("_depth",)

    def __init__(self) -> None:
        self._state = {}
        self._waiters = None
        self._depth = 0  # The holder counts its acquisitions beyond the first here.

    def _at_fork_reinit(self) -> None:
        super()._at_fork_reinit()
        self._depth = 0

    @atomic_step
    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        deadline = None if timeout == -1 and blocking is True else deadline_of(blocking, timeout)
        task = current_task()
        if self._take(task):
            return True
        if self._state.get(HOLDER) is task:
            self._depth += 1
            return True
        return deadline != 0 and self._acquire_slowly(deadline)

    @atomic_step
    def release(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if self._state.get(HOLDER) is not current_task():
            raise RuntimeError("cannot release un-acquired lock")
        if self._depth:
            self._depth -= 1
        elif self._waiters:
            self._release_slowly()
        else:
            _release_once(self)

    __enter__, __exit__ = acquire, release

    def _recursion_count(self) -> int:
        return self._depth + 1 if self._is_owned() else 0

    # `threading.Condition` looks for these.

    @atomic_step
    def _is_owned(self) -> bool:
        return self._state.get(HOLDER) is current_task()

    @atomic
    def _release_save(self) -> tuple[int, int]:
        holder = self._holder()
        if holder is None:
            raise RuntimeError("cannot release un-acquired lock")
        count, self._depth = self._depth + 1, 0
        self._drop()
        if self._waiters:
            self._wake_next()
        return count, holder.ident

    @atomic
    def _acquire_restore(self, saved: tuple[int, int]) -> None:
        if not self._take(current_task()):
            self._acquire_regardless()
        self._depth = saved[0] - 1


class RLock(ReentrantLock):
    __module__ = "_thread"
    __slots__ = ()
    _native: ClassVar[type] = unpatched.RLockType

    def __init__(self, *ignored: object, **also_ignored: object) -> None:  # C ignores them too.
        ReentrantLock.__init__(self)

    def __init_subclass__(cls) -> None:
        if cls.__new__ is object.__new__:
            cls.__new__ = staticmethod(_ready_made)  # type: ignore[assignment]

    def __repr__(self) -> str:
        holder = self._holder()
        owner, count = (0, 0) if holder is None else (holder.ident, self._depth + 1)
        return (
            f"<{'locked' if count else 'unlocked'} _thread.RLock object"
            f" owner={owner} count={count} at {id(self):#x}>"
        )


def _ready_made(cls: type[RLock], /, *args: object, **kwargs: object) -> RLock:
    """A subclass of the C type need not call its `__init__`."""
    lock = object.__new__(cls)
    RLock.__init__(lock)
    return lock


Lock.__name__ = "lock"  # Error messages name it so.
