"""A preemption request: it makes another OS thread call a function at its next safe point.

A safe point is a backward jump or a function's entry outside atomic sections, where the GIL could
switch threads too. A request costs nothing until it is armed. `on_request(frame)` then runs on the
watched thread at each safe point, until it disarms the request. After that it may switch greenlets.
It returns an exception to raise in `frame`, or None.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterable
from opcode import opmap
from types import CodeType, FrameType

from vthreads._config import PACKAGE
from vthreads._cpython import capi, trace_errors
from vthreads._cpython.async_exceptions import Error
from vthreads._cpython.interpreter import world_stopped
from vthreads._cpython.layout import THREAD_STATE
from vthreads._cpython.patching import original, wrap
from vthreads._cpython.sections import HEADROOM, Mutex, atomic, get_ident, is_marked
from vthreads._cpython.thread_state import PROFILE_FUNCTION, TRACE_FUNCTION, MovableState

OnRequest = Callable[[FrameType], Error | None]

_MOST_FRAMES = 40
# `arm(tries)` covers two frames for each try. This many cover every caller that is looked at.
WHOLE_STACK = _MOST_FRAMES // 2

_get_frame = capi.function("PyThreadState_GetFrame", ctypes.c_void_p, ctypes.c_void_p)
_getframe = original(sys._getframe)
_SWITCH_POINTS = {code for name, code in opmap.items() if name == "RESUME" or "BACKWARD" in name}
_RECURSION_REMAINING = THREAD_STATE.recursion_remaining // 4


def jumps_to_itself(frame: FrameType) -> bool:
    """Python 3.11 makes such a jump of `while True: pass` on one line. It has no line events."""
    jump = bytes([opmap["JUMP_BACKWARD"], 1])
    return sys.version_info < (3, 12) and frame.f_code.co_code.startswith(jump, frame.f_lasti)


class _Request:
    """It is made on the thread to watch, which calls `close` before it ends."""

    def __init__(self, state: MovableState, on_request: OnRequest) -> None:
        self._state = state
        self._on_request = on_request
        self._ident = get_ident()
        self._mutex = Mutex()  # It guards `_open`, and so the thread state's memory.
        self._open = True

    def frame(self) -> FrameType | None:
        """The watched thread's innermost frame. Call it with the world stopped."""
        if not self._open or not (address := _get_frame(self._state.address)):
            return None
        frame: FrameType = capi.object_at(address)
        capi.decref(address)
        return frame

    def call_in_progress(self) -> tuple[CodeType, int] | None:
        """The instruction that the thread is at, unless it can only be waiting for its turn."""
        with self._mutex, world_stopped():
            frame = self.frame()
            place = frame and (frame.f_code, frame.f_lasti)
        return None if not place or place[0].co_code[place[1]] in _SWITCH_POINTS else place

    def stack(self) -> list[tuple[CodeType, int]]:
        """The watched thread's code and line numbers, innermost first."""
        found: list[tuple[CodeType, int]] = []
        with self._mutex, world_stopped():
            frame = self.frame()
            while frame is not None and len(found) < _MOST_FRAMES:
                found.append((frame.f_code, frame.f_lineno or 0))
                frame = frame.f_back
        return found

    def disarm(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        with self._mutex:
            self.disarm()
            self._open = False


_armed: dict[int, "PreemptionRequest"] = {}  # This is by OS thread, from 3.12.
after_fork = _armed.clear

if sys.version_info >= (3, 12):
    _monitoring = sys.monitoring
    _EVENTS = _monitoring.events.JUMP | _monitoring.events.PY_START
    _TOOL_NAME = "vthreads"
    _TOOL_IDS = (4, 3, 5, 2, 1, 0)  # Debuggers, coverage and profilers usually take the last four.
    _get_tool = original(_monitoring.get_tool)
    _use_tool_id, _free_tool_id = (
        original(_monitoring.use_tool_id),
        original(_monitoring.free_tool_id),
    )
    _wanted: list[int] = []  # The program is taking or freeing these ids just now.

    def _on_event(code: CodeType, source: int, target: int = 0) -> None:
        """A function has begun, or has jumped from `source` to `target`."""
        error = None
        # A thread at its recursion limit is left alone, since it has not called us.
        with contextlib.suppress(RecursionError):
            if target <= source and (request := _armed.get(get_ident())) is not None:
                error = request._on_request(_getframe(1))
        if error is not None and source and sys.version_info < (3, 13):
            trace_errors.asynchronously[get_ident()] = trace_errors.as_class(error)
        elif error is not None:
            raise error

    def _borrow_tool() -> int | None:
        """An id that the program is not using. It is ours only until the program wants it."""
        free = [tool for tool in _TOOL_IDS if tool not in _wanted]
        for tool in sorted(free, key=lambda tool: _get_tool(tool) != _TOOL_NAME):
            with contextlib.suppress(ValueError):  # It is taken, perhaps by another carrier.
                if _get_tool(tool) is None:
                    _use_tool_id(tool, _TOOL_NAME)
            if _get_tool(tool) == _TOOL_NAME:
                _monitoring.register_callback(tool, _monitoring.events.JUMP, _on_event)
                _monitoring.register_callback(tool, _monitoring.events.PY_START, _on_event)
                return tool
        return None

    @atomic
    def _give_back(tool: int) -> None:
        for request in list(_armed.values()):  # This also waits for any that is being armed.
            request.disarm()
        if _get_tool(tool) == _TOOL_NAME:
            _monitoring.register_callback(tool, _monitoring.events.JUMP, None)
            _monitoring.register_callback(tool, _monitoring.events.PY_START, None)
            _free_tool_id(tool)

    def _giving_way(function: Callable[..., None]) -> Callable[..., None]:
        def call(tool: int, /, *args: object) -> None:
            _wanted.append(tool)
            try:
                if isinstance(tool, int) and tool in _TOOL_IDS:
                    _give_back(tool)
                function(tool, *args)
            finally:
                _wanted.remove(tool)

        return call

    def _hiding_ours(function: Callable[[int], str | None]) -> Callable[[int], str | None]:
        return lambda tool, /: None if (name := function(tool)) == _TOOL_NAME else name

    @functools.cache
    def share_tool_ids() -> None:
        """Call it before the first request is made."""
        for name in ("use_tool_id", "free_tool_id", "clear_tool_id"):
            wrap(_monitoring, name, _giving_way)
        wrap(_monitoring, "get_tool", _hiding_ours)

    def instrument(codes: Iterable[CodeType]) -> None:
        """Bring code up to date with every tool's events, as any change to its own events does."""
        if (tool := _borrow_tool()) is not None:
            for code in codes:
                events = _monitoring.get_local_events(tool, code)
                _monitoring.set_local_events(tool, code, events ^ _monitoring.events.PY_START)
                _monitoring.set_local_events(tool, code, events)

    def _is_worth_instrumenting(code: CodeType) -> bool:
        """The runtime's own code is brief, and is mostly run inside sections."""
        return not is_marked(code) and not code.co_filename.startswith(PACKAGE)

    class PreemptionRequest(_Request):
        """It sets `sys.monitoring` events on the code that the thread is running."""

        def __init__(self, state: MovableState, on_request: OnRequest) -> None:
            super().__init__(state, on_request)
            self._instrumented: list[CodeType] = []
            self._tool = 0  # It is the id that `_instrumented` were instrumented with.

        def arm(self, tries: int) -> None:
            """A short callee may return before it jumps, so each try covers more callers."""
            with self._mutex:
                _armed[self._ident] = self
                stack = [code for code, _ in self.stack() if _is_worth_instrumenting(code)]
                tool = self._tool if self._instrumented else _borrow_tool()
                if tool is None:  # The program has all six.
                    return
                self._tool = tool
                for code in stack[: 2 * tries]:
                    _monitoring.set_local_events(tool, code, _EVENTS)
                    if code not in self._instrumented:
                        self._instrumented.append(code)

        def disarm(self) -> None:
            with self._mutex:
                _armed.pop(self._ident, None)
                while self._instrumented:
                    code = self._instrumented.pop()
                    others = [
                        request for request in list(_armed.values()) if request._tool == self._tool
                    ]
                    if not any(code in other._instrumented for other in others):
                        _monitoring.set_local_events(self._tool, code, 0)

else:
    _POINTER = ctypes.c_void_p
    _TraceFunction = ctypes.PYFUNCTYPE(
        ctypes.c_int, _POINTER, ctypes.py_object, ctypes.c_int, _POINTER
    )
    _CALL, _LINE, _OPCODE = 0, 2, 7

    def instrument(codes: Iterable[CodeType]) -> None:
        """Hooks need no change to the code here."""

    _LEAST_ROOM = 20  # An error cannot travel out of a ctypes callback, so none may arise in it.
    _MOST_EVENTS = 300  # Tracing is slow, so it gives up until the monitor arms it again.

    class PreemptionRequest(_Request):
        """It stands in for the thread's C trace function, and passes each event on to that."""

        def __init__(self, state: MovableState, on_request: OnRequest) -> None:
            super().__init__(state, on_request)
            self._callback = _TraceFunction(self._on_event)
            state.preemption_hook = capi.address_of(self._callback)
            cframe = state.address + (THREAD_STATE.cframe or 0)
            self._use_tracing = ctypes.POINTER(ctypes.c_uint8).from_address(cframe)
            self._lines: dict[int, int] = {}  # This is the last instruction seen, by frame.
            self._events = 0
            self._error = trace_errors.TraceError(state)

        # Neither method makes a call between reading and writing, so the GIL cannot move there.

        def arm(self, tries: int) -> None:
            if tries > 1:
                with self._mutex:
                    if (frame := self.frame()) is not None and jumps_to_itself(frame):
                        frame.f_trace_opcodes = True
            state = self._state
            # The thread may be in a section, which will take its headroom back.
            if self._open and state.ints[_RECURSION_REMAINING] > _LEAST_ROOM + HEADROOM:
                if state.words[TRACE_FUNCTION] != state.preemption_hook:
                    state.displaced = state.words[TRACE_FUNCTION]
                    state.words[TRACE_FUNCTION] = state.preemption_hook
                    self._lines, self._events = {}, 0
                if not state.section[0]:
                    self._use_tracing[0] = 255

        def disarm(self) -> None:
            state = self._state
            if self._open and state.words[TRACE_FUNCTION] == state.preemption_hook:
                state.words[TRACE_FUNCTION] = state.displaced
                if not state.displaced and not state.words[PROFILE_FUNCTION]:
                    self._use_tracing[0] = 0

        def _on_event(self, hook: int, frame: FrameType, event: int, argument: int) -> int:
            state = self._state
            error: Error | None = None
            if state.displaced:
                try:
                    _TraceFunction(state.displaced)(hook, frame, event, argument)
                except BaseException as raised:  # The user's hook has raised.
                    error = raised
            if event == _OPCODE and jumps_to_itself(frame):
                event = _LINE
            self._events += 1
            if self._events > _MOST_EVENTS or state.ints[_RECURSION_REMAINING] < _LEAST_ROOM // 2:
                self.disarm()
            elif event in (_CALL, _LINE) and error is None:
                jumped_back = frame.f_lasti <= self._lines.get(id(frame), -1)
                self._lines[id(frame)] = frame.f_lasti
                if (event == _CALL or jumped_back) and not is_marked(frame.f_code):
                    error = self._on_request(frame)
                    if error is not None and event == _LINE and trace_errors.AVAILABLE:
                        return self._error.fail(frame, error)
            if error is not None:
                trace_errors.asynchronously[self._ident] = trace_errors.as_class(error)
            return 0
