"""A snapshot: every thread's record, read while the program runs on and without any of its locks.

Threads are read one after another, so the records are not all of the same instant. Without the
GIL another thread's frames are safe to read only while it is held still, which is done in batches.
"""

import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from vthreads._concurrent.scope import Child
from vthreads._config import gil_enabled
from vthreads._core import Task, carrier_of, known_hosts, number_of, parked_frame, runtime, shadows
from vthreads._core import name_of as own_name_of
from vthreads._cpython import interpreter
from vthreads._diagnostics import stacks, waits
from vthreads._diagnostics.counters import platform_threads
from vthreads._diagnostics.stacks import StackTable
from vthreads._diagnostics.waits import Wait
from vthreads._os.unpatched import monotonic
from vthreads._threads.process import is_runtimes_own
from vthreads._threads.thread import state_of

_BATCH = 500
_ATTEMPTS = 4  # at the stack of a thread that keeps mounting and unmounting


class Scope(NamedTuple):
    name: str
    owner: int


class Record(NamedTuple):
    ident: int
    name: str
    virtual: bool
    daemon: bool
    state: str
    carrier: str | None
    scope: Scope | None
    stack: int
    wait: Wait | None


def name_of(thread: object, ident: int) -> str:
    return own_name_of(thread) or f"thread-{number_of(ident)}"


class Snapshot:
    """Take one on a platform thread, with collection paused.

    It holds `tasks`, the platform threads, and whichever threads are running. `caller` is the task
    that asked for it, which counts as running.
    """

    def __init__(
        self, tasks: list[Task], caller: Task | None = None, table: StackTable | None = None
    ) -> None:
        self.table = table or StackTable()
        self.records: dict[int, Record] = {}
        self._caller = caller
        self._scopes: dict[int, tuple[object, Scope]] = {}
        self._read_platform_threads()
        self._read_calls_into_c()
        for _ in range(_ATTEMPTS):
            self._read_mounted()
            tasks = self._read_unmounted(tasks)
            if not tasks:
                break
        for task in tasks:
            self._add(task, self.table.number(()))
        self.taken_at = monotonic()

    def deadlocks(self) -> list[list[int]]:
        found = {i: record.wait for i, record in self.records.items() if record.wait is not None}
        cycles = waits.deadlocks(found, self._look_again)
        return [cycle for cycle in cycles if not self._awaits_an_import(cycle[0])]

    def _awaits_an_import(self, ident: int) -> bool:
        """importlib waits for another thread by taking a plain lock twice."""
        stack = self.table.stacks[self.records[ident].stack]
        return bool(stack) and stack[-1].file == "<frozen importlib._bootstrap>"

    def _look_again(self, ident: int) -> Wait | None:
        if self.records[ident].virtual:
            task = runtime.find(ident)
            return None if task is None else waits.wait_of(task)
        for os_ident, task, frame in stacks.running():
            if ident == (os_ident if task is None else task.ident):
                with interpreter.world_stopped():
                    return waits.platform_wait_of(task, frame)
        return None

    def _read_platform_threads(self) -> None:
        known, running = platform_threads(), stacks.running()
        with interpreter.world_stopped():
            for os_ident, task, frame in running:
                if task is None or not task.virtual:
                    ident = os_ident if task is None else task.ident
                    self._add_platform(ident, known.get(ident), task, frame)

    def _add_platform(
        self, ident: int, thread: object, task: Task | None, frame: FrameType
    ) -> None:
        wait = waits.platform_wait_of(task, frame)
        name = name_of(thread, ident)
        if thread is None and is_runtimes_own(ident, frame):
            if wait is None:
                return
            name = "vthreads"  # a finalizer or a log handler waits on one of its threads
        daemon = thread is None or vars(thread).get("_daemonic") is not False
        state, stack = _state(None, wait), self.table.read(frame)
        self.records[ident] = Record(ident, name, False, daemon, state, None, None, stack, wait)

    def _read_calls_into_c(self) -> None:
        """Such a thread's whole stack, with any callback, is that of its shadow."""
        calls = shadows.calls_in_progress()
        if calls:
            hosts = known_hosts()
            for os_ident, task, frame in stacks.running():
                if task in calls and task.virtual and hosts.get(os_ident) is calls[task]:
                    in_c = Wait("C call", "a C call", None, calls[task].since, False)
                    self._add(task, self.table.read(frame), in_c)

    def _read_mounted(self) -> None:
        running = stacks.running()
        with interpreter.world_stopped():
            for _, task, frame in running:
                if task is not None and task.virtual and task.ident not in self.records:
                    # In a blocking call, the thread's stack goes on in a compensating carrier's.
                    parked, waiter = parked_frame(task), task.waiter
                    compensating = _is_compensating(frame)
                    if parked is None:  # which it can still be when its call has begun
                        # Without the GIL, a carrier that is shared may have switched.
                        is_own = task.carrier is not None and not task.carrier.is_carrier
                        if (gil_enabled() or is_own) and not compensating:
                            self._add(task, self.table.read(frame))
                    elif task is self._caller:
                        self._add(task, self.table.read(parked))
                    elif waiter is not None and compensating:
                        self._add(task, self.table.read(frame, parked))

    def _read_unmounted(self, tasks: list[Task]) -> list[Task]:
        """Return the tasks that turned out to be mounted."""
        mounted: list[Task] = []
        for start in range(0, len(tasks), _BATCH):
            with interpreter.world_stopped():
                mounted += self._read_batch(tasks[start : start + _BATCH])
        return mounted

    def _read_batch(self, tasks: list[Task]) -> Iterable[Task]:
        for task in tasks:
            if task.ident not in self.records and not task.done:
                frame = parked_frame(task)
                carrier = carrier_of(task)
                if frame is None and carrier and carrier.preemption_request and not gil_enabled():
                    frame = carrier.preemption_request.frame()
                if frame is None and task.carrier is not None:
                    yield task
                else:
                    self._add(task, self.table.read(frame))

    def _add(self, task: Task, stack: int, otherwise: Wait | None = None) -> None:
        if not self.table.stacks[stack]:
            stack = self.table.target(task)
        wait = None if task is self._caller else waits.wait_of(task) or otherwise
        thread, carrier, ident = task.thread, carrier_of(task), task.ident
        if thread is not None:  # or it has ended
            self.records[ident] = Record(
                ident,
                name_of(thread, ident),
                True,
                bool(task.daemon),
                _state(task, wait),
                None if carrier is None else carrier.name,
                self._scope_of(thread),
                stack,
                wait,
            )

    def _scope_of(self, thread: object) -> Scope | None:
        scope = thread._vthreads_scope if type(thread) is Child else None
        if scope is None or scope._owner is None:
            return None
        if id(scope) not in self._scopes:
            self._scopes[id(scope)] = scope, Scope(waits.describe(scope), scope._owner.ident)
        return self._scopes[id(scope)][1]


def _is_compensating(frame: FrameType) -> bool:
    callers = (each.f_code for each, _ in traceback.walk_stack(frame))
    return any(code.co_qualname == "Compensators._serve" for code in callers)


def _state(task: Task | None, wait: Wait | None) -> str:
    """`ThreadState`'s value, kept in step with a wait that may have ended since it was read."""
    if wait is None:
        return "runnable"
    if task is not None and (state := state_of(task).value) not in ("runnable", "terminated"):
        return state
    return "blocked" if wait.kind == "lock" else "timed waiting" if wait.timed else "waiting"
