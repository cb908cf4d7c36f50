"""Whether a thread is in the middle of a clean-up, which a checkpoint must not cut short.

The stack is looked at only once an interrupt is due. For a deadline only the part inside its block
counts, so a clean-up can set a deadline of its own.
"""

import sys
from inspect import CO_GENERATOR
from types import FrameType

from vthreads._cpython import finally_blocks

Place = tuple[int, int]  # The id of a frame, and a line in it.
WHOLE_THREAD: Place = (0, 0)

_METHODS = {"aexit", "cleanup", "close", "del", "exit", "release", "rmtree", "rollback"}
# An exception in these would lose a report or a finalizer, or leave a module half imported.
_MODULES = {"_frozen_importlib", "importlib._bootstrap", "linecache", "logging", "weakref"}
_ENTERING = {"__enter__", "enter_context"}


def place_of_block(frame: FrameType) -> Place:
    """Where the `with` statement is for which `frame` has called an `__enter__` method."""
    while (caller := frame.f_back) is not None and (
        frame.f_code.co_name in _ENTERING
        or (frame.f_code.co_flags & CO_GENERATOR and caller.f_code.co_name in _ENTERING)
    ):
        frame = caller
    return id(frame), frame.f_lineno


def is_in_finalizer(block: Place | None) -> bool:
    """Whether a `__del__` method would swallow an exception before it reached `block`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (block is None or id(frame) != block[0]):
        if frame.f_code.co_name == "__del__":
            return True
        frame = frame.f_back
    return False


def is_under_way(frame: FrameType | None, block: Place | None) -> bool:
    """Whether `frame` or a caller is cleaning up, and began that inside the block at `block`."""
    while frame is not None:
        code, line = frame.f_code, frame.f_lineno
        around = [lines for lines in finally_blocks.lines_of(code) if line in lines]
        if block is not None and id(frame) == block[0]:
            return any(block[1] not in lines for lines in around)
        module = dict.get(frame.f_globals, "__name__")
        is_delicate = type(module) is str and module in _MODULES
        if around or is_delicate or code.co_name.strip("_") in _METHODS:
            return True
        frame = frame.f_back
    return False
