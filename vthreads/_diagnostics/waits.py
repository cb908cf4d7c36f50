"""What a thread waits on and who can end that wait; and the cycles that this makes, deadlocks."""

import _queue
import _socket
import threading
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from vthreads._concurrent.channel import Channel
from vthreads._concurrent.latch import CountDownLatch
from vthreads._concurrent.scope import TaskScope
from vthreads._config import PACKAGE
from vthreads._core import (
    BlockingCall,
    Task,
    WaitKind,
    known_hosts,
    number_of,
)
from vthreads._sync.lock import BaseLock, ReentrantLock

_fileno = _socket.socket.fileno
_NATIVE_JOIN = threading.Thread.join.__code__
_BENEATH_JOIN = PACKAGE, _NATIVE_JOIN.co_filename


class Wait(NamedTuple):
    kind: str
    on: str
    holder: int | None  # the ident of the lock's holder, or of the thread being joined
    since: float | None
    timed: bool


def _function_name(fn: object) -> str:
    named = type(fn) in (FunctionType, BuiltinFunctionType, MethodType)
    return str(getattr(fn, "__qualname__", "?") if named else type(fn).__qualname__)


def _thread_of(on: Any) -> tuple[str, str, int | None]:
    ident = on.ident if isinstance(on, Task) else on._ident
    return "join", f"thread #{number_of(ident)}", ident


def _holder_of(lock: BaseLock) -> int | None:
    holder = lock._holder()
    return None if holder is None else holder.ident


def _lock_of(on: Any) -> tuple[str, str, int | None]:
    return (
        "lock",
        f"{'RLock' if isinstance(on, ReentrantLock) else 'Lock'} {id(on):#x}",
        _holder_of(on),
    )


def describe(on: object) -> str:
    """Only vthreads' own `repr`s are called: the program's may take its locks."""
    code = getattr(type(on).__repr__, "__code__", None)
    if code is not None and code.co_filename.startswith(PACKAGE):
        return repr(on)
    return f"{type(on).__name__} {id(on):#x}"


def _object_of(kind: str) -> Callable[[Any], tuple[str, str, None]]:
    return lambda on: (kind, describe(on), None)


def _child_joined(scope: TaskScope, waiter: object) -> int | None:
    """At the end of its block, a scope's owner joins the children one by one, newest first."""
    children = reversed(scope._children.copy())
    return next((child.ident for child in children if waiter in child.joiners), None)


_NAMED_KINDS = WaitKind.SLEEP, WaitKind.PARK
_Describe = Callable[[Any], tuple[str, str, int | None]]
_KINDS: dict[type, _Describe] = {
    BaseLock: _lock_of,
    Task: _thread_of,
    threading.Thread: _thread_of,
    threading.Condition: _object_of("condition"),
    _queue.SimpleQueue: _object_of("queue"),
    TaskScope: _object_of("scope"),
    Channel: _object_of("channel"),
    CountDownLatch: _object_of("latch"),
    _socket.socket: lambda on: ("socket", f"socket {_fileno(on)}", None),
    int: lambda on: ("descriptor", f"descriptor {on}", None),
    BlockingCall: lambda on: ("blocking call", f"{_function_name(on.fn)}()", None),
    WaitKind: lambda on: (on.value if on in _NAMED_KINDS else "other", on.value, None),
    str: lambda on: ("other", on, None),
    object: _object_of("other"),
}


def wait_of(task: Task) -> Wait | None:
    waiter = task.waiter
    if waiter is None:
        return None
    on: Any = waiter.on
    if on is None or not waiter.is_pending:
        return None
    for base in type(on).__mro__:
        if base in _KINDS:
            break
    kind, words, holder = _KINDS[base](on)
    if base is TaskScope and on._owner is task:
        holder = _child_joined(on, waiter)
    # Locks from before patching, and platform threads, are polled: that deadline is not the user's.
    polled = base is threading.Thread or (base is BaseLock and on._recheck() is not None)
    timed = not polled and getattr(waiter, "deadline", None) is not None
    if task.scopes:
        timed = timed or any(alarm.due_at() is not None for alarm in task.active_scopes()[1])
    since = getattr(waiter, "since", None) or getattr(task, "since", None)
    return Wait(kind, words, holder, since, timed)


def platform_wait_of(task: Task | None, innermost: FrameType) -> Wait | None:
    """One platform thread joins another in C, or on a bare lock, so only its frames tell."""
    wait = None if task is None else wait_of(task)
    frame: FrameType | None = innermost
    while frame is not None and frame.f_code.co_filename.startswith(_BENEATH_JOIN):
        if frame.f_code is _NATIVE_JOIN and (wait is None or wait.holder is None):
            names = frame.f_locals
            since = None if wait is None else wait.since
            return Wait(*_thread_of(names["self"]), since, names["timeout"] is not None)
        frame = frame.f_back
    return wait


def awaited(tasks: list[Task]) -> list[Task]:
    """Those of `tasks` that could be in a cycle: they wait for a thread, and one waits for them."""
    holders: set[int | None] = set()
    waiting: list[Task] = []
    for task in (*tasks, *(host.task for host in known_hosts().values())):
        on: Any = getattr(task.waiter, "on", None)
        if issubclass(type(on), (BaseLock, Task, threading.Thread, TaskScope)):
            waiting.append(task)
            if isinstance(on, BaseLock):
                holders.add(_holder_of(on))
    return [task for task in waiting if task.virtual and (task.joiners or task.ident in holders)]


def _cycles(waits: Mapping[int, Wait]) -> Iterator[list[int]]:
    """A thread waits for one other at most, so following each chain once finds every cycle."""
    seen: set[int] = set()
    for start in waits:
        path: list[int] = []
        ident: int | None = start
        while ident is not None and ident in waits and ident not in seen:
            seen.add(ident)
            path.append(ident)
            ident = waits[ident].holder
        if ident is not None and ident in path:
            yield path[path.index(ident) :]


def deadlocks(
    waits: Mapping[int, Wait], look_again: Callable[[int], Wait | None]
) -> list[list[int]]:
    """Cycles of waits that have no timeout, as idents. Each waits for the next.

    The waits were read one by one while threads ran, so a cycle counts only if it is still there.
    """
    lasting = {i: wait for i, wait in waits.items() if wait.holder is not None and not wait.timed}
    return [
        cycle
        for cycle in _cycles(lasting)
        if all(look_again(ident) == lasting[ident] for ident in cycle)
    ]
