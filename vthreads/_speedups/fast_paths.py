"""Which functions have a C fast path. They get it with the first thread, or from `patch_all`.

Most keep a Python wrapper (see `_cpython/fast_wrappers.py`). Those that the interpreter calls from
C anyway are replaced outright, which saves a quarter of their time.
"""

import functools
import io
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar, cast

from vthreads import _native
from vthreads._adapters.sqlite_state import ConnectionState
from vthreads._concurrent import channel
from vthreads._core import FileWaiter, lifecycle, take_duplicate, wait_fd, wait_fds
from vthreads._cpython import fast_wrappers, patching
from vthreads._cpython.fast_wrappers import add_fast_path, copy_of
from vthreads._cpython.threads import INHERITS_CONTEXT
from vthreads._io.files import buffered, descriptors, pace
from vthreads._io.net import socket_modes, transfer
from vthreads._speedups import scheduler
from vthreads._sync import condition, waits
from vthreads._sync.lock import BaseLock, Lock, ReentrantLock, RLock
from vthreads._threads import inheritance, launch, spawning
from vthreads._threads.thread import Thread

F = TypeVar("F", bound=Callable[..., object])

_OBJECTS: dict[str, object] = {
    "BaseLock": BaseLock,
    "BoundedSemaphore": threading.BoundedSemaphore,
    "Channel": channel.Channel,
    "Condition": threading.Condition,
    "ConnectionState": ConnectionState,
    "Empty": queue.Empty,
    "FileWaiter": FileWaiter,
    "Full": queue.Full,
    "Guard": buffered.Guard,
    "Lock": Lock,
    "Pace": pace.Pace,
    "Queue": queue.Queue,
    "RLock": RLock,
    "ReentrantLock": ReentrantLock,
    "Semaphore": threading.Semaphore,
    "Sender": channel._Sender,
    "Thread": Thread,
    "ENOUGH_LINES": buffered._ENOUGH_LINES,
    "SENT": channel._SENT,
    "SLOW": pace.SLOW,
    "STARTED_EVENT": launch.STARTED,
    "always_inherited": inheritance.always_inherited,
    "append": deque.append,
    "deque": deque,
    "file_number": io.FileIO.fileno,
    "fileno": socket_modes.fileno,
    "is_writable": io.FileIO.writable,
    "new_guard": buffered._new_guard,
    "popleft": deque.popleft,
    "queue_get": queue.Queue._get,
    "queue_put": queue.Queue._put,
    "queue_size": queue.Queue._qsize,
    "read": descriptors.read,
    "receive_later": transfer.receive_later,
    "run_thread": launch._run,
    "run_with": spawning._run_with if INHERITS_CONTEXT else None,
    "send_rest": transfer.send_rest,
    "socket_modes": socket_modes,
    "take_duplicate": take_duplicate,
    "take_early_interrupt": launch.take_early_interrupt,
    "threading": threading,
    "timeout_in_c": socket_modes.timeout_in_c,
    "wait_fds": wait_fds,
}
_WRAPPED: dict[Callable[..., object], str] = {
    BaseLock.acquire: "acquire",
    BaseLock.release: "release",
    ReentrantLock.acquire: "acquire",
    ReentrantLock.release: "release",
    channel.Channel.receive: "channel_receive",
    channel.Channel.send: "channel_send",
    condition.notify: "condition_notify",
    condition.wait: "condition_wait",
    launch.start_virtual: "start_virtual",
    spawning.spawn: "spawn",
    transfer.recv: "recv",
    transfer.recv_into: "recv_into",
    transfer.send: "send",
    transfer.sendall: "sendall",
    wait_fd: "wait_fd",
    wait_fds: "wait_fds",
    waits.sleep: "sleep",
    waits.yield_now: "yield_now",
}

# On 3.14 a signal handler can run between a C `__enter__` and its block.
ENTERS_IN_C = sys.version_info[:2] != (3, 14)
_is_decided = False
_compiled: ModuleType | None = None


def is_on() -> bool:
    return _compiled is not None


def install() -> None:
    """The first call decides for the life of the process."""
    global _is_decided, _compiled
    if _is_decided:
        return
    _is_decided = True
    try:
        compiled = _native.load("fast")
    except _native.UnavailableError:
        return
    scheduler.start(compiled, _OBJECTS)
    _compiled = compiled
    fast_wrappers.make_direct_call = compiled.direct
    patching.vector_forwarder = compiled.forwarder()
    call = ConnectionState.call
    ConnectionState.call = fast_wrappers.direct_call("sqlite", call, call)  # type: ignore[method-assign]
    for kind in (Lock, RLock):
        kind.__exit__ = instead_of(copy_of(kind.release), "release")
        if ENTERS_IN_C:
            kind.__enter__ = instead_of(copy_of(kind.acquire), "enter")
    for function, name in _WRAPPED.items():
        wrapped(function, name)


def wrapped(function: F, name: str) -> F:
    """`function` itself, which from now on tries the fast path `name` first."""
    if _compiled is not None:
        add_fast_path(function, _compiled.path(name))
    return function


def instead_of(function: F, name: str) -> F:
    """The fast path `name`, which calls `function` when it declines; or else just `function`."""
    if _compiled is None:
        return function
    return cast(F, functools.update_wrapper(_compiled.path(name, function), function))


lifecycle.first_thread.add(lifecycle.Stage.THREADS, install)
