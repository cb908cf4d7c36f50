"""A guard on each C buffered stream, so that threads take turns in it.

A buffered stream holds a C lock while it calls its raw stream, and a thread may be switched out in
there. Another thread on that carrier would then be refused as reentrant, and one on another carrier
would block it. So a virtual lock comes first. It is reentrant, so C still reports true reentry.

A text stream holds no lock, and reaches the raw stream only through its buffer.

The guard costs ten times as much as reading a line. So a reader of a regular file, once it has
given some lines and never been contended, changes to a subclass that reads lines unguarded. That is
safe while no thread is switched out inside it, and `may_park` changes it back before one can be.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable
from io import BufferedRandom, BufferedReader, BufferedWriter, FileIO, TextIOWrapper
from stat import S_ISREG
from typing import Any, TypeVar

from vthreads._config import FREE_THREADED
from vthreads._core import (
    Pinned,
    Task,
    TaskState,
    atomic,
    atomic_step,
    current_host,
    lifecycle,
    runtime,
)
from vthreads._cpython import retype
from vthreads._cpython.fast_wrappers import direct_call
from vthreads._os.unpatched import gc, os
from vthreads._sync.lock import HOLDER, ReentrantLock

T = TypeVar("T")

GUARD = "_vthreads_guard"  # This attribute of a buffered stream holds its guard.
# These are attributes of a raw file: a weak reference to its reader, if that has been unguarded,
# and the ident of the thread that opened it.
READER, OPENER = "_vthreads_reader", "_vthreads_opener"
_ENOUGH_LINES = 16
_LAST_WRITE = 0.5  # At exit, a write in progress gets this many seconds to finish.
_readline, _next = BufferedReader.readline, BufferedReader.__next__
_iteration = retype.iteration_of(BufferedReader)
_unguarded: type = BufferedReader


class Guard(ReentrantLock):
    __slots__ = ("entrant", "lines", "stream")

    def __init__(self, stream: object) -> None:
        self._state, self._waiters, self._depth = {}, None, 0
        self.stream = weakref.ref(stream)
        self.lines = 0  # It counts the lines read.
        self.entrant: Task | None = None  # The C has let this task in without taking the lock.

    @atomic_step
    def _take(self, task: Task) -> bool:
        taken = self.entrant is not task and ReentrantLock._take(self, task)
        if self.entrant is not None:
            self._pass_to_entrant()
        return taken and self._state.get(HOLDER) is task

    @atomic
    def _pass_to_entrant(self) -> None:
        """There are entrants only with the GIL, and no other thread runs during these steps."""
        if self.entrant is not None:
            self._state[HOLDER], self.entrant = self.entrant, None

    @atomic
    def _acquire_slowly(self, deadline: float | None) -> bool:
        holder = self._holder()
        if holder is not None and holder.state is TaskState.LEFT_BEHIND:
            _renew(self.stream())
            self._at_fork_reinit()
        return super()._acquire_slowly(deadline)


def _renew(stream: object) -> None:
    """In a child: a thread that the fork left behind was inside `stream`, and may hold its C lock.

    Initialising it again gives it a new lock and an empty buffer. The parent deals with the old
    buffer's contents, which may be half written.
    """
    for kind in (BufferedWriter, BufferedReader, BufferedRandom):
        if isinstance(stream, kind):
            size = kind.__sizeof__(stream) - type(stream).__basicsize__
            with contextlib.suppress(ValueError, OSError):  # It is closed or detached.
                kind.__init__(stream, stream.raw, size)  # type: ignore[arg-type]


def _new_guard(stream: object) -> Guard:
    guard: Guard = stream.__dict__.setdefault(GUARD, Guard(stream))
    return guard


def guarded(method: Callable[..., T], counts_lines: bool = False) -> Callable[..., T]:
    def call(stream: Any, /, *args: object) -> T:
        guard = stream._vthreads_guard or _new_guard(stream)
        if guard._is_owned():
            return method(stream, *args)
        try:
            with guard:
                result = method(stream, *args) if args else method(stream)
                if counts_lines:
                    guard.lines += 1
                    if guard.lines == _ENOUGH_LINES:
                        _drop_guard(stream, guard)
                return result
        except BaseException:
            if guard._is_owned():  # A trace hook has raised on the way into or out of the block.
                guard.release()
            raise

    return direct_call("guarded", method, call, counts_lines)


def guarded_lines(method: Callable[..., T]) -> Callable[..., T]:
    return guarded(method, True)


def allow_unguarded_lines() -> None:
    """Call this after patching `BufferedReader`."""
    global _unguarded
    namespace = {
        "__slots__": (),
        "__module__": BufferedReader.__module__,
        "__class__": BufferedReader,
        "readline": retype.direct_method(_readline, BufferedReader.readline),
        "__next__": retype.direct_method(_next, BufferedReader.__next__),
    }
    _unguarded = type("BufferedReader", (BufferedReader,), namespace)
    retype.set_iteration(_unguarded, _iteration)


@atomic
def _drop_guard(stream: BufferedReader, guard: Guard) -> None:
    if type(stream) is not BufferedReader or guard._waiters is not None or guard._depth:
        return
    raw = stream.raw
    if type(raw) is not FileIO or {"readinto", "readall"} & vars(raw).keys():
        return
    # C loses lines when OS threads read them at once, so a file that was handed out stays guarded.
    host = current_host()
    handed_out = getattr(raw, OPENER, host.task.ident) != host.task.ident
    if handed_out and runtime.carriers() != [host]:
        return
    if raw.closed or not S_ISREG(os.fstat(raw.fileno()).st_mode):
        return
    if vars(raw).setdefault(READER, weakref.ref(stream))() is stream:
        retype.set_type(stream, _unguarded)


def may_park(reader: "weakref.ref[Any]", fn: Callable[..., T], *args: object) -> T:
    """Make a call for the raw file of `reader`, which may be in an unguarded call of its own."""
    stream = reader()
    if stream is None:
        return fn(*args)
    guard: Guard = stream._vthreads_guard
    if not guard.acquire(False):
        with Pinned():  # The guard's holder is waiting for the C lock, which we hold.
            return fn(*args)
    try:
        guard.lines = 0
        if type(stream) is _unguarded:
            retype.set_type(stream, BufferedReader)
        return fn(*args)
    finally:
        guard.release()


def _quieten_standard_streams() -> None:
    """At exit: let a write in progress finish, and keep other threads out from then on."""
    for stream in (sys.stdout, sys.stderr):
        buffer = getattr(stream, "buffer", None)
        if hasattr(buffer, GUARD):
            _new_guard(buffer).acquire(timeout=_LAST_WRITE)


def _flush_open_files() -> None:
    """At exit without the GIL. The last collection finalizes objects in the order of their
    addresses, and a buffer loses its data if the raw file comes first, as it does on a carrier."""
    for stream in gc.get_objects():
        if type(stream) in (TextIOWrapper, BufferedWriter, BufferedRandom):
            with contextlib.suppress(Exception):
                buffer = getattr(stream, "buffer", stream)
                guard = getattr(buffer, GUARD, None)
                is_free = guard is None or not guard.locked()
                if is_free and type(buffer.raw) is FileIO and buffer.writable():
                    stream.flush()


if FREE_THREADED:
    lifecycle.last_step.add(lifecycle.Stage.IO, _flush_open_files)
lifecycle.last_step.add(lifecycle.Stage.IO, _quieten_standard_streams)
