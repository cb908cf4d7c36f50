"""Calls that list threads or take an ident. To pthreads, a virtual thread has ended."""

import ctypes
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from vthreads._core.carrier import errands
from vthreads._core.host import current_task, hosts
from vthreads._core.runtime import runtime
from vthreads._os.native import get_ident
from vthreads._os.patching import rebind, wrap


def _current_frames(original: Callable[[], dict[int, FrameType]]) -> Callable[..., Any]:
    def current_frames() -> dict[int, FrameType]:
        running = original()
        running[get_ident()] = sys._getframe(1)
        return runtime.frames(running)

    return current_frames


def _on_os_thread(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(ident: int, /, *args: Any) -> Any:
        if isinstance(ident, int) and runtime.idents.number_of(ident) is not None:
            task = runtime.find(ident)
            found = [os_ident for os_ident, host in list(hosts.items()) if host.task.ident == ident]
            if not found and task is None:
                raise ProcessLookupError(3, "No such thread")
            carrier = task and (task.carrier or runtime.carriers()[0])
            ident = found[0] if found else carrier.idle_task.ident or get_ident()  # type: ignore[union-attr]
        return original(ident, *args)

    return call


def _on_all_threads(original: Callable[[Any], None], setter: Callable[[Any], None]) -> Any:
    def set_everywhere(hook: Any, /) -> None:
        original(hook)
        for task in runtime.tasks():
            if task.carrier is not None and task is not current_task():
                errands.setdefault(task.ident, []).append(partial(setter, hook))

    return set_everywhere


class _SetAsyncExc:
    """`ctypes.pythonapi.PyThreadState_SetAsyncExc`, which time-limit libraries call.

    A virtual thread gets the exception at its next wait or preemption.
    """

    def __init__(self, function: Any) -> None:
        vars(self)["_function"] = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._function, name, value)

    def __call__(self, ident: Any, error: Any) -> Any:
        task = runtime.find(getattr(ident, "value", ident))
        if task is None:
            return self._function(ident, error)
        if isinstance(error, ctypes.py_object):
            error = error.value if error else None
        if not isinstance(error, (type, BaseException)):  # NULL withdraws it
            task.interrupted = task.interrupted is True
        elif task is current_task():
            raise error
        else:
            task.interrupt(error)
        return 1


def install() -> None:
    wrap(sys, "_settraceallthreads", partial(_on_all_threads, setter=sys.settrace))
    wrap(sys, "_setprofileallthreads", partial(_on_all_threads, setter=sys.setprofile))
    name = "PyThreadState_SetAsyncExc"
    rebind(ctypes.pythonapi, name, _SetAsyncExc(getattr(ctypes.pythonapi, name)))
    wrap(sys, "_current_frames", _current_frames)
    wrap(signal, "pthread_kill", _on_os_thread)
    wrap(time, "pthread_getcpuclockid", _on_os_thread)
