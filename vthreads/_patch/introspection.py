"""Calls that list threads or take an ident. To pthreads, a virtual thread has ended."""

import signal
import sys
import time
from collections.abc import Callable
from types import FrameType

from vthreads._adapters.late_imports import when_imported
from vthreads._config import PACKAGE
from vthreads._core import (
    carrier_of,
    innermost_frames,
    known_hosts,
    parked_exception,
    parked_frame,
    runtime,
    shadows,
)
from vthreads._cpython.patching import wrap
from vthreads._cpython.thread_state import mark_on_call
from vthreads._cpython.threads import stdlib
from vthreads._gates import kernel_state
from vthreads._os.unpatched import get_ident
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


def _current_exceptions(original: Callable[[], dict[int, object]]) -> Callable[..., object]:
    def current_exceptions() -> dict[int, object]:
        found = {task.ident: _as_listed(parked_exception(task)) for task in runtime.tasks()}
        hosts, running = known_hosts(), original()
        # A shadow goes last, since its caller's carrier does not know what a callback is handling.
        for os_ident in sorted(running, key=shadows.callers_among(running).__contains__):
            found[hosts[os_ident].task.ident if os_ident in hosts else os_ident] = running[os_ident]
        return {ident: found[ident] for ident in sys._current_frames() if ident in found}

    return current_exceptions


def _as_listed(error: BaseException | None) -> object:
    if sys.version_info >= (3, 12):
        return error
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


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
            ident = found[0] if found else carrier.ident or get_ident()  # type: ignore[union-attr]
        return original(ident, *args)

    return call


def _pthread_kill(original: Callable[..., object]) -> Callable[..., object]:
    on_os_thread = _on_os_thread(original)

    def pthread_kill(ident: int, number: int, /) -> None:
        task = runtime.find(ident) if isinstance(ident, int) else None
        if task is None or not kernel_state.send_signal(task, number):
            on_os_thread(ident, number)

    return pthread_kill


def install() -> None:
    mark_on_call(sys, "set_asyncgen_hooks")
    mark_on_call(sys, "set_coroutine_origin_tracking_depth")
    when_imported("_asyncio", lambda module: mark_on_call(module, "_set_running_loop"))
    wrap(sys, "_current_frames", _current_frames)
    wrap(sys, "_current_exceptions", _current_exceptions)
    wrap(signal, "pthread_kill", _pthread_kill)
    wrap(time, "pthread_getcpuclockid", _on_os_thread)
