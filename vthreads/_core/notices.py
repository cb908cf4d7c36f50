"""Warnings from the runtime, sent to the `vthreads` logger.

A handler is users' code, and may wait for a lock that a stuck thread holds. So each warning is
logged on a thread of its own.
"""

import contextlib
import logging
import traceback
from collections import deque
from collections.abc import Callable

from vthreads._core import lifecycle
from vthreads._cpython.sections import atomic
from vthreads._os import unpatched

RETRY_PAUSE = 0.001  # A thread of the runtime that cannot go on sleeps this long, and tries again.

_logger = logging.getLogger("vthreads")
_said: set[object] = set()
_unsent: deque[str] = deque()
_sending: set[unpatched.Signal] = set()


@atomic
def once(topic: object, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        _unsent.append(message)
        sent = unpatched.Signal()
        _sending.add(sent)
        try:
            unpatched.start_thread(_send, (sent,))
        except RuntimeError:
            _sending.discard(sent)  # `flush` will send it.


def keep_running(name: str, loop: Callable[[], object]) -> None:
    """Call the main loop of one of the runtime's threads until it returns, whatever it raises."""
    while True:
        try:
            loop()
            return
        except BaseException as error:
            try:  # noqa: SIM105 (`suppress` itself needs memory.)
                _report_failure(name, error)
            except MemoryError:
                pass
        unpatched.sleep(RETRY_PAUSE)


def _report_failure(name: str, error: BaseException) -> None:
    """It reads no source file and calls no method of the error, which may be a user's."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames]
    once(
        (name, *places[-1:]),
        f"vthreads' {name} thread met {object.__repr__(error)} and went on."
        f" Please report this, with these places: {', '.join(places)}",
    )


def _send(sent: unpatched.Signal) -> None:
    try:
        with contextlib.suppress(IndexError):
            while True:
                _logger.warning("%s", _unsent.popleft())
    finally:
        _sending.discard(sent)
        sent.send()


def flush() -> None:
    """Before exit: log what has not been logged yet."""
    _send(unpatched.Signal())
    for sent in list(_sending):
        sent.wait(1)


def _after_fork() -> None:
    _unsent.clear()
    _sending.clear()


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _after_fork)
