"""Calls that list threads or take an ident. To pthreads, a virtual thread has ended."""

import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from types import FrameType

from vthreads._config import PACKAGE
from vthreads._core import (
    call_on_mount,
    carrier_of,
    current_task,
    innermost_frames,
    known_hosts,
    parked_frame,
    runtime,
    shadows,
)
from vthreads._cpython import async_exceptions
from vthreads._cpython.patching import wrap
from vthreads._cpython.thread_state import mark_on_call, set_trace
from vthreads._cpython.threads import stdlib
from vthreads._errors import Interrupted
from vthreads._os.unpatched import get_ident
from vthreads._patch.imports import when_imported
from vthreads._threads.process import is_runtimes_own


def _programs_own(frame: FrameType | None) -> FrameType | None:
    """Skip the runtime's innermost frames, which stand for what is a C call on an OS thread."""
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame


def _current_frames(original: Callable[[], dict[int, FrameType]]) -> Callable[..., object]:
    def current_frames() -> dict[int, FrameType]:
        running = original()
        running[get_ident()] = sys._getframe(1)
        found = {}
        for ident, frame in innermost_frames(running).items():
            own = _programs_own(frame)
            if task := runtime.find(ident):  # It may not have started, or be in a compensated call.
                found[ident] = own or _programs_own(parked_frame(task)) or frame
            elif ident in stdlib._active or not is_runtimes_own(ident, frame):
                found[ident] = own or frame
        return found

    return current_frames


def _on_os_thread(original: Callable[..., object]) -> Callable[..., object]:
    def call(ident: int, /, *args: object) -> object:
        if isinstance(ident, int) and runtime.idents.number_of(ident) is not None:
            task = runtime.find(ident)
            found = [
                os_ident
                for os_ident, host in known_hosts().items()
                if host.task.ident == ident and not isinstance(host, shadows.ShadowHost)
            ]
            if not found and task is None:
                raise ProcessLookupError(3, "No such thread")
            carrier = task and (carrier_of(task) or runtime.carriers()[0])
            ident = found[0] if found else carrier.idle_task.ident or get_ident()  # type: ignore[union-attr]
        return original(ident, *args)

    return call


def _pthread_kill(original: Callable[..., object]) -> Callable[..., object]:
    on_os_thread = _on_os_thread(original)

    def pthread_kill(ident: int, number: int, /) -> None:
        task = runtime.find(ident) if isinstance(ident, int) else None
        if task is None or not shadows.send_signal(task, number):
            on_os_thread(ident, number)

    return pthread_kill


def _on_all_threads(
    original: Callable[..., None], setter: Callable[..., None]
) -> Callable[[object], None]:
    def set_everywhere(hook: object, /) -> None:
        original(hook)
        for task in runtime.tasks():
            if task.carrier is not None and task is not current_task():
                call_on_mount(task, partial(setter, hook))

    return set_everywhere


def _set_async_exception(ident: int, error: async_exceptions.Error | None) -> bool:
    """A virtual thread gets the exception at its next wait or preemption."""
    task = runtime.find(ident)
    if task is None:
        return False
    if error is None:
        if task.interruption is not Interrupted:
            task.interruption = None
    elif task is current_task():
        raise error
    else:
        task.interrupt(error)
    return True


def install() -> None:
    wrap(sys, "_settraceallthreads", partial(_on_all_threads, setter=set_trace))
    wrap(sys, "_setprofileallthreads", partial(_on_all_threads, setter=sys.setprofile))
    mark_on_call(sys, "set_asyncgen_hooks")
    mark_on_call(sys, "set_coroutine_origin_tracking_depth")
    when_imported("_asyncio", lambda module: mark_on_call(module, "_set_running_loop"))
    async_exceptions.intercept(_set_async_exception)
    wrap(sys, "_current_frames", _current_frames)
    wrap(signal, "pthread_kill", _pthread_kill)
    wrap(time, "pthread_getcpuclockid", _on_os_thread)
