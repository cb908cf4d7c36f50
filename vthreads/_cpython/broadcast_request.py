"""A preemption request to all OS threads, including those that the runtime knows nothing of.

It relies on `sys.monitoring`, so it is not for Python 3.11.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType

from vthreads._config import PACKAGE, gil_enabled
from vthreads._cpython import capi
from vthreads._cpython.interpreter import thread_states, world_stopped
from vthreads._cpython.patching import original
from vthreads._cpython.preemption_requests import PreemptionRequest, _armed, _get_frame
from vthreads._cpython.sections import atomic

_IDENT = 19  # `PyThreadState.thread_id` is this word.
_DEPTH = 4  # So many of each thread's innermost functions are instrumented.
_current_frames = original(sys._current_frames)


def _innermost_frames() -> Iterator[tuple[int, FrameType]]:
    """As `sys._current_frames`, which cannot be called with the world stopped."""
    if gil_enabled():
        yield from _current_frames().items()
        return
    for state in thread_states():
        if address := _get_frame(state):
            yield capi.words(state, _IDENT + 1)[_IDENT], capi.object_at(address)
            capi.decref(address)


def _users_code(frame: FrameType | None) -> Iterator[CodeType]:
    while frame is not None:
        if not frame.f_code.co_filename.startswith(PACKAGE):
            yield frame.f_code
        frame = frame.f_back


class BroadcastRequest(PreemptionRequest):
    """It reaches each thread whose own request is not armed."""

    _instrumented: list[CodeType]

    def arm_everywhere(self) -> None:
        self.arm(sys.maxsize)

    def stack(self) -> list[tuple[CodeType, int]]:
        """`arm` instruments what this returns."""
        with world_stopped():
            running = {
                ident: [*islice(_users_code(frame), _DEPTH)] for ident, frame in _innermost_frames()
            }
        for ident in running:
            _armed.setdefault(ident, self)
        found = {id(code): code for codes in running.values() for code in codes}
        return [(code, 0) for code in found.values() if code not in self._instrumented]

    @atomic
    def disarm(self) -> None:
        """If this removes a request that has just taken its place, the monitor arms that again."""
        with self._mutex:
            for ident, request in _armed.copy().items():
                if request is self:
                    _armed.pop(ident, None)
            super().disarm()
