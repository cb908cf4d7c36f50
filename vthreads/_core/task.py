"""A task, which is the runtime's record of one thread; and a host, the OS thread that runs it.

A task's fields belong to its own thread unless their comment says otherwise.
"""

import contextlib
import enum
import functools
from collections import deque
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Protocol, TypeVar

from greenlet import greenlet

from vthreads._core.clean_up import Place
from vthreads._cpython.async_exceptions import Error
from vthreads._cpython.sections import atomic, atomic_step
from vthreads._errors import Interrupted
from vthreads._os.thread_settings import Settings

T = TypeVar("T")


class TaskState(enum.IntEnum):
    """NEW ──spawn──► QUEUED ──first mount──► STARTED ──its function ends──► DONE

    A platform thread begins as STARTED. A NEW task that will never run goes straight to DONE. In a
    forked child, every task but the one that forked becomes LEFT_BEHIND.
    """

    NEW = 0
    QUEUED = 1
    STARTED = 2
    DONE = 3
    LEFT_BEHIND = 4


NEW, QUEUED, STARTED, DONE, LEFT_BEHIND = TaskState  # Reading a global is faster than a member.


class HostState(enum.Enum):
    """ACTIVE ◄──► DOZING; ACTIVE ──at exit──► HALTED; any ──retire, or fork──► GONE

    Only a carrier dozes or halts. It dozes when it has been idle long enough for the monitor to
    sleep too.
    """

    ACTIVE = "active"
    DOZING = "dozing"
    HALTED = "halted"
    GONE = "gone"


ACTIVE, DOZING, HALTED, GONE = HostState


class Owner(Protocol):
    """The object that stands for a thread, and receives its outcome."""

    _vthreads_value: object

    def _vthreads_fail(self, error: BaseException) -> None: ...


class WaitKind(enum.Enum):
    """What a waiter can be on when no object stands for it. The value is what a dump shows."""

    SLEEP = "sleep"  # It waits for nothing but the time.
    PARK = "park"
    CHILD_PROCESS = "a child process"
    SEMAPHORE = "a semaphore"  # This is one that processes share.
    MAIN_THREAD = "the main thread"


SLEEP = WaitKind.SLEEP


class Wait(Protocol):
    """What a task, its host and other threads see of a `Waiter`."""

    host: "Host"
    ticket: list["Task"]
    on: object
    value: object
    deadline: float | None

    @property
    def is_pending(self) -> bool: ...

    def waiting_task(self) -> "Task | None": ...

    def wake(self, value: object = True) -> bool: ...


class Binding(Protocol):
    """A thread's own shadow, whose kernel thread runs no other thread's code."""

    native_id: int

    def mount(self) -> None: ...

    def unmount(self, successor: "Task | None") -> None: ...

    def reside(self) -> None:
        """From now on, run all of the thread's code on that kernel thread, and not only calls."""


class CancelScope:
    """A block that changes how its thread's waits can end: an `Alarm` or a `Shield`."""

    __slots__ = ()

    shields = False
    place: Place | None = None  # This is where its `with` statement is, if that is known.

    def due_at(self) -> float | None:
        """When it will interrupt a wait, if it ever will."""
        return None

    def deliver(self) -> Interrupted:
        raise NotImplementedError


class Task:
    __slots__ = (
        "args",
        "carrier",
        "daemon",
        "dictionary",
        "fn",
        "greenlet",
        "ident",
        "interruption",
        "joiners",
        "kernel_settings",
        "last_child",
        "no_preemption",
        "permit",
        "registry",
        "scopes",
        "sentinel",
        "shadow",
        "since",
        "state",
        "target",
        "thread",
        "virtual",
        "waiter",
    )

    # These have no value until they are first needed.
    registry: dict[int, "Task"]  # The table that lists it from its spawn until it is done.
    greenlet: greenlet  # Where it goes on when it is next mounted.
    since: float  # When it last unmounted or blocked.

    def __init__(
        self,
        thread: Owner | None,
        fn: Callable[..., object] | None,
        args: tuple[object, ...],
        target: object,
        daemon: bool,
        ident: int,
    ) -> None:
        self.thread = thread
        self.fn = fn
        self.args = args
        self.target = target  # This is the user's function, which `fn` may only lead to.
        self.daemon = daemon
        self.ident = ident
        self.virtual = True
        self.scopes: Sequence[CancelScope] = ()  # They are outermost first. Any thread may remove.
        self.no_preemption = 0  # It counts the blocks that the thread is in.
        self.last_child: tuple[int, Host] | None = None  # Its ident, and the carrier that it got.
        # Once it has parked with locals, these lead to them, so that a fork or exit can free them.
        self.dictionary: dict[object, object] | None = None
        self.sentinel: object = None
        # Any thread may read these.
        self.state = NEW
        self.carrier: Host | None = None  # It is set when a virtual thread first mounts.
        self.waiter: Wait | None = None
        self.shadow: Binding | None = None  # It is set when the thread is bound.
        self.kernel_settings: Settings | None = None  # None stands for the usual ones.
        # Any thread may write these.
        self.joiners: list[Wait] = []  # A joiner adds itself, and then checks `done`.
        self.interruption: Error | None = None  # The next wait raises this.
        self.permit = False

    @classmethod
    def of_platform(cls, ident: int, thread: Owner | None = None, daemon: bool = True) -> "Task":
        task = cls(thread, None, (), None, daemon, ident)
        task.virtual, task.state = False, STARTED
        return task

    @property
    def done(self) -> bool:
        return self.state >= DONE

    @property
    def is_cancellable(self) -> bool:
        """Whether it has an interrupt pending, or is inside an alarm or a shield."""
        return self.interruption is not None or bool(self.scopes)

    @property
    def is_parked(self) -> bool:
        """Whether it is in a wait that nothing has ended yet."""
        waiter = self.waiter
        return waiter is not None and waiter.is_pending

    def active_scopes(self) -> tuple[bool, Sequence[CancelScope]]:
        """Whether it is shielded, and the alarms that can end a wait, outermost first."""
        scopes = self.scopes[:]
        for index in range(len(scopes) - 1, -1, -1):
            if scopes[index].shields:
                return True, scopes[index + 1 :]
        return False, scopes

    @property
    def has_alarms(self) -> bool:
        return bool(self.scopes and self.active_scopes()[1])

    def notify(self) -> None:
        """From any thread, inside a section: make the task look again at why it waits."""
        waiter = self.waiter
        if waiter is not None:
            waiter.host.notify(self)
        if self.carrier is not None:
            self.carrier.expect_force()

    def boost(self) -> None:
        """From any thread that is about to wait for something that this task holds."""
        if self.carrier is not None:
            self.carrier.boost(self)

    @atomic
    def interrupt(self, error: Error = Interrupted) -> None:
        self.interruption = error
        self.notify()

    def withdraw_interrupt(self) -> None:
        self.interruption = None

    def prepare_for_reuse(self) -> None:
        """On its own thread, between two jobs: forget any interrupt, deadline and permit."""
        self.interruption, self.scopes, self.permit = None, (), False

    def drop_context(self) -> None:
        """Free the context variables of a parked task that will never run again."""
        with contextlib.suppress(AttributeError, ValueError):  # It is mounted.
            self.greenlet.gr_context = None

    @atomic
    def finish(self) -> None:
        """End a task that no carrier runs: a platform thread's, or one that never started."""
        self.thread = self.fn = self.target = None
        self.args = ()
        self.state = DONE
        self.wake_joiners()

    def wake_joiners(self) -> None:
        while self.joiners:
            try:
                joiner = self.joiners.pop()
            except IndexError:  # The last one has just timed out.
                return
            joiner.wake()

    def kind_of_work(self) -> CodeType | str:
        """What threads that will make the same calls have in common. It runs no user code."""
        target = self.target
        while type(target) in (functools.partial, MethodType):
            target = target.__func__ if type(target) is MethodType else target.func  # type: ignore[attr-defined]
        if type(target) is FunctionType:
            return target.__code__
        if type(target) is BuiltinFunctionType:
            return target.__name__
        return _name_of_class(type(target))


def name_of(thread: object) -> str | None:
    """A thread's name, read without running its class's `__getattr__` or failing with it."""
    try:
        name = object.__getattribute__(thread, "_name")
    except Exception:
        return None
    return str.__str__(name) if issubclass(type(name), str) else None


_name_of_class: Callable[[type], str] = vars(type)["__qualname__"].__get__


class Host:
    """An OS thread, with the task that runs on it now and its way of blocking that task.

    A `PlatformHost` blocks the OS thread, and a `Carrier` switches to another virtual thread. The
    current task belongs to the host, not to the current greenlet, because users run greenlets too.
    The methods must be called inside an atomic section.
    """

    __slots__ = ("cooperative", "is_carrier", "ready", "sleeping", "state", "task")

    def __init__(self, task: Task, ready: deque[Task], is_carrier: bool) -> None:
        self.task = task
        self.is_carrier = is_carrier
        # While this count is not 0, patched calls wait in the runtime and not in C. A carrier's
        # always do. A platform thread's do only if something other than the kernel may end them.
        self.cooperative = int(is_carrier)
        self.state = ACTIVE
        # A wake-up is the same two steps for every host: add to `ready`, and wake it if `sleeping`.
        self.ready = ready
        self.sleeping = not is_carrier

    @property
    def gone(self) -> bool:
        return self.state is GONE

    def run_interruptibly(self, task: Task) -> None:
        """Make `task` this platform thread's for good, with waits that an interrupt can end."""
        self.task = task
        self.cooperative += 1

    def notify(self, task: Task) -> None:
        """From any thread. This is only a hint, so whoever blocks checks again and loops."""
        self.ready.append(task)
        if self.sleeping:
            self.wake()

    def is_free_for(self, waker: "Host") -> bool:
        """Whether a task that `waker` wakes here would have this OS thread to itself."""
        return True

    def boost(self, task: Task) -> None:
        """From any thread: if `task` has been preempted, give it the next slice."""

    @atomic_step
    def keep_carrier(self) -> None:
        """The current task has entered a block in which no other may run on its carrier."""

    def call_in_place(
        self, fn: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> T:
        """Make a call that blocks this OS thread."""
        return fn(*args, **kwargs)

    def expect_force(self) -> None:
        """From any thread: its task's computation may have to be interrupted."""

    def await_exit(self) -> None:
        """Once a task has ended here: wait for an OS thread that ends with it."""

    def wake(self) -> bool:
        """From any thread: end this OS thread's sleep. Return False if it is gone."""
        raise NotImplementedError

    def block(self, waiter: Wait | None, deadline: float | None) -> None:
        """Stop the current task until a notification, or until `deadline`."""
        raise NotImplementedError

    def yield_now(self) -> None:
        """Let other threads run."""
        raise NotImplementedError
