"""Other tools' profilers that assume an OS thread for each thread: Datadog's, and memray.

Datadog's samples the OS threads that `threading` has started. So while it runs, our own sampler
adds the virtual threads to its profile. memray keeps one call stack for each OS thread, and cannot
be told of a switch. So once it tracks, each new thread gets a carrier of its own.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from vthreads._adapters.late_imports import when_imported
from vthreads._core import bind_new_threads, lifecycle
from vthreads._cpython.patching import wrap
from vthreads._cpython.threads import stdlib
from vthreads._diagnostics import profiling, sampler
from vthreads._diagnostics.server import signals_blocked
from vthreads._diagnostics.stacks import Frame
from vthreads._os import unpatched
from vthreads._os.unpatched import monotonic

_DATADOG, _DATADOG_SAMPLES = "ddtrace.profiling.profiler", "ddtrace.internal.datadog.profiling.ddup"
_SESSION = 60.0  # A session remembers every stack that it has seen, so none lasts longer than this.


def install() -> None:
    when_imported(_DATADOG, _follow_datadog)
    when_imported("memray._memray", _follow_memray)


def _follow_memray(memray: ModuleType) -> None:
    def bind_if_memrays(hook: object) -> None:
        if hook is memray.start_thread_trace:
            bind_new_threads("memray")

    def noticing(set_profile: Callable[[object], None]) -> Callable[[object], None]:
        def set_and_notice(func: object) -> None:
            bind_if_memrays(func)
            set_profile(func)

        return set_and_notice

    wrap(threading, "setprofile", noticing)
    bind_if_memrays(stdlib._profile_hook)


class _VirtualSampler(sampler.Sampler):
    """It leaves the platform threads to Datadog."""

    def _os_threads(self, elapsed: float) -> Iterator[Any]:
        return (each for each in super()._os_threads(elapsed) if each.task and each.task.virtual)


class _DatadogSink:
    def __init__(self) -> None:
        self._frames: list[Frame] = []
        self._stacks: list[list[int]] = []
        self._ends_at = monotonic() + _SESSION

    def add(self, batch: profiling.Batch) -> bool:
        self._frames += batch["frames"]
        self._stacks += batch["stacks"]
        for stack, state, seconds in batch["times"] if _is_datadog_on() else ():
            sample, nanoseconds = sys.modules[_DATADOG_SAMPLES].SampleHandle(), round(seconds * 1e9)
            sample.push_threadinfo(0, 0, "virtual threads")
            sample.push_task_name(state)
            sample.push_walltime(nanoseconds, 1)
            if state == sampler.RUNNING:
                sample.push_cputime(nanoseconds, 1)
            for number in reversed(self._stacks[stack]):
                frame = self._frames[number]
                sample.push_frame(frame.function, frame.file, 0, frame.line)
            sample.flush_sample()
        return self.is_open()

    def is_open(self) -> bool:
        return _is_datadog_on() and monotonic() < self._ends_at

    def close(self) -> None:
        pass


def _is_datadog_on() -> bool:
    """These names are private. With a release that lacks them, this is never true."""
    profiler = getattr(sys.modules[_DATADOG].Profiler, "_active_instance", None)
    return bool(getattr(getattr(profiler, "_profiler", None), "_stack_collector_enabled", False))


class _DatadogFeed:
    """An OS thread that runs one sampling session, and starts the next while Datadog is on."""

    def __init__(self) -> None:
        self._tickets = {True}  # Whoever takes this one starts the thread, which puts it back.
        self._session: profiling._Session | None = None

    def start(self) -> None:
        if _is_datadog_on():
            with contextlib.suppress(KeyError), signals_blocked():
                self._tickets.pop()
                unpatched.start_thread(self._run, ())

    def _run(self) -> None:
        self._session = session = profiling._Session(_DatadogSink(), cpu=False)
        session._sampler = _VirtualSampler(cpu=False)
        session.run()
        if self._session is session:
            self._session = None
            self._tickets.add(True)
            self.start()

    def stop(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.stop()

    def forget(self) -> None:
        """In a forked child, where Datadog goes on. The first virtual thread starts this again."""
        if self._session is not None:
            self._session.release()
        self._tickets, self._session = {True}, None


def _follow_datadog(module: ModuleType) -> None:
    feed = _DatadogFeed()

    def feeding(start: Callable[..., None]) -> Callable[..., None]:
        def start_and_feed(*args: object, **kwargs: object) -> None:
            start(*args, **kwargs)
            feed.start()

        return start_and_feed

    wrap(module.Profiler, "start", feeding)
    lifecycle.first_thread.add(lifecycle.Stage.TOOLS, feed.start)
    lifecycle.reset_in_child.add(lifecycle.Stage.TOOLS, feed.forget)
    lifecycle.last_step.add(lifecycle.Stage.TOOLS, feed.stop)
    feed.start()
