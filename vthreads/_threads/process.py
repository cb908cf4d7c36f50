"""What any program with virtual threads needs from the interpreter, patched or not.

`threading` must know the virtual threads, exit must wait for them, and a forked one must become the
main thread. This is installed with the first thread or by `patch_all`.
"""

import atexit
import resource
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import ClassVar

from vthreads._config import PACKAGE
from vthreads._core import Task, current_task, finalizers, join, known_hosts, lifecycle, runtime
from vthreads._cpython import patching, sections, signals, threads
from vthreads._cpython.threads import stdlib
from vthreads._os import unpatched
from vthreads._os.unpatched import get_ident
from vthreads._threads import garbage, launch, thread_walks
from vthreads._threads.thread import Thread

Stage = lifecycle.Stage

_installed = False
# This is the current thread on the runtime's own threads, and while a thread's object is freed.
_STAND_IN: Thread[None] = object.__new__(Thread)
_STAND_IN._vthreads_task = Task(None, None, (), None, True, 0)
_STAND_IN.name = "vthreads"


def is_runtimes_own(ident: int, frame: FrameType) -> bool:
    """Whether the OS thread with this ident and innermost frame was started by vthreads."""
    while frame.f_back is not None:
        frame = frame.f_back
    if frame.f_code.co_filename.startswith(PACKAGE) or ident in sections.being_muted:
        return True
    host = known_hosts().get(ident)
    return host is not None and host.is_carrier


class Objectless:
    """It stands for a virtual thread that has no `Thread` object, which `threading` leaves out."""

    alive: ClassVar[set[int]] = set()

    def __init__(self) -> None:
        self.alive.add(id(self))

    def __del__(self) -> None:
        self.alive.discard(id(self))


_asking: set[int] = set()


def _is_runtimes_own_now(ident: int) -> bool:
    """Looking at frames calls audit hooks, which may themselves ask for the current thread."""
    if ident in _asking:
        return True
    _asking.add(ident)
    try:
        return is_runtimes_own(ident, sys._getframe())
    finally:
        _asking.discard(ident)


class _Active(dict[int, threading.Thread]):
    """`threading._active`, with the virtual threads looked up instead of stored."""

    def __missing__(self, ident: int) -> threading.Thread:
        lifecycle.notice_fork()
        if super().__contains__(ident):
            return self[ident]
        task: Task | None = current_task()
        if task is not None and ident != task.ident and ident != get_ident():
            task = runtime.find(ident)
        if task is not None and task.virtual:
            if task.thread is None:
                return _STAND_IN
            if isinstance(task.thread, threading.Thread):
                return task.thread
        elif ident == get_ident() and _is_runtimes_own_now(ident):
            return _STAND_IN
        raise KeyError(ident)

    def _virtual(self) -> list[tuple[int, threading.Thread]]:
        lifecycle.notice_fork()
        pairs: list[tuple[int, object]] = [(each.ident, each.thread) for each in runtime.tasks()]
        return [(ident, each) for ident, each in pairs if isinstance(each, threading.Thread)]

    def items(self) -> list[tuple[int, threading.Thread]]:  # type: ignore[override]
        virtual = self._virtual()
        return [*super().items(), *virtual]

    def values(self) -> list[threading.Thread]:  # type: ignore[override]
        return [thread for _, thread in self.items()]

    def get(self, ident: int, default: object = None) -> object:  # type: ignore[override]
        try:
            return self[ident]
        except KeyError:
            return default

    def __contains__(self, ident: int) -> bool:  # type: ignore[override]
        return self.get(ident) is not None

    def __len__(self) -> int:
        lifecycle.notice_fork()
        return max(runtime.thread_count() - len(Objectless.alive), 0) + super().__len__()


def _adopt_forking_thread() -> None:
    """In a child: a virtual thread that forked is now a platform thread, and the main one."""
    task = current_task()
    thread = task.thread
    if task.carrier is not None and isinstance(thread, threading.Thread):
        vars(thread)["_vthreads_virtual"] = False
        threads.become_main_thread(thread, task.ident, unpatched.allocate_lock)


def _platform_threads_to_await() -> list[threading.Thread]:
    others = (stdlib._main_thread, launch.current_thread())
    known = threads.platform_threads().values()
    return [each for each in known if not each.daemon and each not in others and each.is_alive()]


def _wait_for_threads() -> None:
    me = current_task()
    while True:
        # Look before and after: a thread of one kind may start one of the other kind, and end.
        platform = _platform_threads_to_await()
        tasks = [task for task in runtime.tasks() if not (task.daemon or task is me)]
        platform += _platform_threads_to_await()
        if not tasks and not platform:
            return finalizers.let_finish()
        for task in tasks:
            join(task)
        for thread in platform:
            thread.join()


def _shutdown(original: Callable[[], None]) -> Callable[[], None]:
    def shutdown() -> None:
        original()
        _wait_for_threads()

    return shutdown


def _heeding_limits(original: Callable[..., object]) -> Callable[..., object]:
    def set_limit(*args: object) -> object:
        earlier = original(*args)
        runtime.apply_memory_limit()
        return earlier

    return set_limit


def _leave_the_interpreter() -> None:
    patching.restore()
    # The interpreter blanks the modules that it still lists, and finalizers may use our locks.
    for name in [name for name in sys.modules if name.partition(".")[0] == "vthreads"]:
        del sys.modules[name]


def install() -> None:
    global _installed
    if _installed:
        return
    _installed = True
    lifecycle.watch_process()
    with stdlib._active_limbo_lock:
        stdlib._active = _Active(stdlib._active)
    patching.wrap(threading, "_shutdown", _shutdown)
    patching.wrap(resource, "setrlimit", _heeding_limits)
    patching.wrap(resource, "prlimit", _heeding_limits)
    signals.install()
    garbage.install()
    thread_walks.install()
    if stdlib._SHUTTING_DOWN:  # It is too late for `_shutdown`, so be the first hook to run.
        atexit.register(_wait_for_threads)


lifecycle.first_thread.add(Stage.INTERPRETER, install)
lifecycle.reset_in_child.add(Stage.THREADS, _adopt_forking_thread)
lifecycle.reset_in_child.add(Stage.THREADS, Objectless.alive.clear)
lifecycle.forked_thread_end.add(Stage.THREADS, _wait_for_threads)
lifecycle.last_step.add(Stage.INTERPRETER, _leave_the_interpreter)
