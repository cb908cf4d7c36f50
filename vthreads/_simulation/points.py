"""Switch points: before each line of users' code, and before each synchronisation in any code.

An import has no switch points, since it happens only in the first run of a process, and a seed must
fit every run.

From Python 3.12 the lines come from `sys.monitoring`, which leaves `sys.settrace` to debuggers and
coverage. On 3.11 they come from a trace function, which passes each event on to the program's own.
"""

import _queue
import functools
import importlib
import queue
import sys
import threading
from types import CodeType, FrameType

from vthreads._concurrent.channel import Channel
from vthreads._concurrent.latch import CountDownLatch
from vthreads._core import atomic_step
from vthreads._cpython import thread_state
from vthreads._cpython.patching import original
from vthreads._cpython.temporary_patches import Function, TemporaryPatches
from vthreads._os import unpatched
from vthreads._simulation.run import Run, current_run
from vthreads._simulation.users_code import is_users
from vthreads._sync.lock import Lock, RLock

_IMPORTS_IN_PROGRESS = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
_LOCKING = "acquire __enter__"
_SYNCHRONISATION: dict[type, str] = {
    Lock: _LOCKING,
    RLock: _LOCKING,
    unpatched.LockType: _LOCKING,
    unpatched.RLockType: _LOCKING,
    threading.Semaphore: f"{_LOCKING} release",
    threading.BoundedSemaphore: "release",
    threading.Event: "set clear wait",
    queue.Queue: "put get task_done join",
    _queue.SimpleQueue: "put put_nowait get get_nowait",
    Channel: "send receive close",
    CountDownLatch: "count_down",
}


def _exploring_run(frame: FrameType | None) -> Run | None:
    """The current thread's run, if `frame` may have a switch point."""
    run = current_run()
    if run is None or not run.explores:
        return None
    while _IMPORTS_IN_PROGRESS and frame is not None:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return None
        frame = frame.f_back
    return run


def _with_point(method: Function) -> Function:
    @functools.wraps(method)
    @atomic_step
    def synchronise(*args: object, **kwargs: object) -> object:
        caller = sys._getframe().f_back
        run = _exploring_run(caller)
        if run is not None and caller is not None and run.carrier.runs_plain_code():
            run.at_synchronisation(_innermost_of_users(caller))
        return method(*args, **kwargs)

    return synchronise


def _innermost_of_users(caller: FrameType) -> FrameType:
    frame: FrameType | None = caller
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame or caller


_patches = TemporaryPatches()
for _kind, _names in _SYNCHRONISATION.items():
    for _name in _names.split():
        _patches.add(_kind, _name, _with_point)


if sys.version_info >= (3, 12):
    _monitoring = sys.monitoring
    _TOOL_NAME = "vthreads.testing"
    _TOOLS = (3, 5, 2, 0, 1)  # Preemption takes 4, and the last three are meant for others.

    def _on_line(code: CodeType, line: int) -> object:
        frame = sys._getframe(1)
        if not is_users(frame):
            return _monitoring.DISABLE
        if (run := _exploring_run(frame)) is not None:
            run.at_line(frame, code, line)
        return None

    @functools.lru_cache(4096)
    def _line_of_loop(code: CodeType, source: int, target: int) -> int | None:
        """A loop on one line gives no line event as it goes round. Return that line."""
        lines = {
            n for start, end, n in code.co_lines() if start <= source < end or start <= target < end
        }
        return lines.pop() if target <= source and len(lines) == 1 else None

    def _on_jump(code: CodeType, source: int, target: int) -> object:
        frame = sys._getframe(1)
        line = _line_of_loop(code, source, target) if is_users(frame) else None
        if line is None:
            return _monitoring.DISABLE
        if (run := _exploring_run(frame)) is not None:
            run.at_line(frame, code, line)
        return None

    def _watch_lines() -> None:
        tool = next((tool for tool in _TOOLS if _monitoring.get_tool(tool) is None), None)
        if tool is None:
            raise RuntimeError("exploring needs a sys.monitoring tool id, and all are in use")
        events = _monitoring.events
        _monitoring.use_tool_id(tool, _TOOL_NAME)
        _monitoring.register_callback(tool, events.LINE, _on_line)
        _monitoring.register_callback(tool, events.JUMP, _on_jump)
        _monitoring.set_events(tool, events.LINE | events.JUMP)

    def _ignore_lines() -> None:
        for tool in _TOOLS:
            if _monitoring.get_tool(tool) == _TOOL_NAME:
                _monitoring.set_events(tool, 0)
                _monitoring.register_callback(tool, _monitoring.events.LINE, None)
                _monitoring.register_callback(tool, _monitoring.events.JUMP, None)
                _monitoring.free_tool_id(tool)

    def begin_thread() -> None:
        """Each thread of an exploring run calls this first."""

else:
    _settrace, _gettrace = original(thread_state.set_trace), original(sys.gettrace)

    class _Tracer:
        """One thread's trace function."""

        def __init__(self) -> None:
            self.theirs: Function | None = None

        def __call__(self, frame: FrameType, event: str, argument: object) -> Function | None:
            local = None if self.theirs is None else self._pass_on(self.theirs, frame, event, None)
            has_points = is_users(frame)
            if local is None:
                return _on_event if has_points else None

            def both(frame: FrameType, event: str, argument: object) -> Function:
                nonlocal local
                if has_points:
                    _on_event(frame, event, argument)
                if local is not None and self.theirs is not None:
                    local = self._pass_on(local, frame, event, argument) or local
                return both

            return both

        def _pass_on(
            self, hook: Function, frame: FrameType, event: str, argument: object
        ) -> Function | None:
            local: Function | None = hook(frame, event, argument)
            if (installed := _gettrace()) is not self:  # Coverage's hook installs itself from C.
                self.theirs = installed
                _settrace(self)
            return local

    def _on_event(frame: FrameType, event: str, argument: object) -> Function:
        if event == "line" and (run := _exploring_run(frame)) is not None:
            run.at_line(frame, frame.f_code, frame.f_lineno)
        return _on_event

    def _set_theirs(settrace: Function) -> Function:
        def set_hook(hook: Function | None, /) -> None:
            run, tracer = current_run(), _gettrace()
            if isinstance(tracer, _Tracer) and run is not None and run.carrier.runs_plain_code():
                tracer.theirs = hook
            else:
                settrace(hook)

        return set_hook

    def _get_theirs(gettrace: Function) -> Function:
        return lambda: hook.theirs if isinstance(hook := gettrace(), _Tracer) else hook

    _tracing = TemporaryPatches()
    _tracing.add(sys, "settrace", _set_theirs)
    _tracing.add(thread_state, "set_trace", _set_theirs)  # It installs `threading`'s hook.
    _tracing.add(sys, "gettrace", _get_theirs)
    _watch_lines, _ignore_lines = _tracing.switch_on, _tracing.switch_off

    def begin_thread() -> None:
        """Each thread of an exploring run calls this first."""
        _settrace(_Tracer())


def switch_on() -> None:
    _watch_lines()
    _patches.switch_on()


def switch_off() -> None:
    _patches.switch_off()
    _ignore_lines()
