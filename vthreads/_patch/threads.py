"""`threading.Thread` and `_thread`: starting, joining and identity."""

import _thread
import fnmatch
import threading
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from vthreads._adapters import debugger
from vthreads._core import Task, current_task, known_hosts, next_ident, runtime, spawn
from vthreads._cpython import threads
from vthreads._cpython.patching import original, rebind, replace, wrap
from vthreads._errors import Interrupted
from vthreads._gates import kernel_state
from vthreads._os import unpatched
from vthreads._speedups import fast_paths
from vthreads._threads import confinement, launch, light_init, process
from vthreads._threads.inheritance import first_context

_USUAL_STACK = 8 << 20  # A thread that asks for more needs an OS thread of its own.


def _current_ident() -> int:
    return current_task().ident


class _BareThread(process.Objectless):
    """Stands for a thread from `_thread.start_new_thread`, which has no object."""

    _vthreads_value: object = None

    def __init__(self, fn: object) -> None:
        super().__init__()
        self._fn = fn

    def _vthreads_fail(self, error: BaseException) -> None:
        if not isinstance(error, (SystemExit, Interrupted)):
            threads.report_unraisable(error, self._fn)


def _start_bare(*arguments: Any) -> int:
    padded: tuple[Any, ...] = (
        (*arguments, {})[:3] if len(arguments) in (2, 3) else (None, None, None)
    )
    fn, args, kwargs = padded
    if not (callable(fn) and isinstance(args, tuple) and isinstance(kwargs, dict)):
        return int(unpatched.start_thread(*arguments))  # This raises the stdlib's own error.
    call = partial(fn, **kwargs) if kwargs else fn
    if context := first_context(inherit=False):
        call = partial(context.run, call)
    task = Task(_BareThread(fn), call, args, fn, True, next_ident())
    spawn(task)
    return task.ident


def _count() -> int:
    """Users' threads other than the main one. C's count has the runtime's own threads in it."""
    platform = sum(
        not process.is_runtimes_own(*each) for each in unpatched.current_frames().items()
    )
    return max(platform - 1, 0) + runtime.thread_count()


def _excepthook(
    in_c: Callable[[threading.ExceptHookArgs], None],
) -> Callable[[threading.ExceptHookArgs], None]:
    def hook(args: threading.ExceptHookArgs, /) -> None:
        if isinstance(args, threading.ExceptHookArgs) and args.thread is None:
            nameless: Any = SimpleNamespace(name=_current_ident())  # C would name the OS thread.
            args = threading.ExceptHookArgs((*args[:3], nameless))
        in_c(args)

    return hook


def _current_thread(general: Callable[[], threading.Thread]) -> Callable[[], threading.Thread]:
    def current_thread() -> threading.Thread:
        task = current_task()
        if task.carrier is not None and isinstance(task.thread, threading.Thread):
            return task.thread
        return general()

    return current_thread


def _main_ident(in_c: Callable[[], int]) -> Callable[[], int]:
    def main_ident() -> int:
        host = known_hosts().get(ident := in_c())
        return ident if host is None else host.task.ident

    return main_ident


class _StackSize:
    """`threading.stack_size`. Carriers share their stacks, so none is made smaller than usual."""

    def __init__(self) -> None:
        self._in_c = original(_thread.stack_size)
        self.wanted = self._in_c(0)
        self(self.wanted)

    def __call__(self, size: int = 0, /) -> int:
        self._in_c(size)  # This raises if the size is invalid.
        self._in_c(size if size > _USUAL_STACK else 0)
        before, self.wanted = self.wanted, size
        return int(before)


def install(virtual: bool, platform_threads: tuple[str, ...]) -> None:
    stack_size = _StackSize()
    launch.are_waits_patched = True
    confinement.install()

    def start(self: threading.Thread) -> None:
        if (
            stack_size.wanted > _USUAL_STACK
            or debugger.is_its_own(self)
            or confinement.differs_from_carriers()
            or (
                platform_threads
                and any(fnmatch.fnmatchcase(self.name, p) for p in platform_threads)
            )
        ):
            kernel_state.visit_own_settings()
            launch.start_platform(self)
        else:
            launch.start_in_order(self)

    replace(_thread, "stack_size", stack_size)
    replace(_thread, "get_ident", fast_paths.instead_of(_current_ident, "ident"))
    replace(_thread, "_count", _count)
    wrap(_thread, "_excepthook", _excepthook)
    wrap(threading, "current_thread", _current_thread)
    wrap(_thread, "_get_main_thread_ident", _main_ident)
    rebind(threading.Thread, "_vthreads_task", None)
    rebind(threading.Thread, "_vthreads_interrupted", False)
    rebind(threading.Thread, "_vthreads_starter", None)
    replace(threading.Thread, "join", launch.join)
    if virtual:
        replace(threading.Thread, "is_alive", launch.is_alive)
        replace(threading.Thread, "__repr__", launch.describe)
        rebind(threading.Thread, "native_id", property(launch.native_id))
        replace(threading.Thread, "start", start)
        for name, field in threads.LAZY_FIELDS.items():
            rebind(threading.Thread, name, field)
        replace(threading.Thread, "__init__", light_init.init)
        if hasattr(threading, "_start_new_thread"):
            rebind(threading, "_start_new_thread", unpatched.start_thread)
        replace(_thread, "start_new_thread", _start_bare)
        replace(_thread, "start_new", _start_bare)
