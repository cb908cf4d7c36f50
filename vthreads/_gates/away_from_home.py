"""Calls that ask about the kernel thread, which changes under a carrier while it is away from home.

They answer as though it had stayed, so that a thread's clock never runs backwards.
"""

import _thread
import time
from collections.abc import Callable
from typing import TypeVar

from vthreads._core import shadows
from vthreads._cpython.patching import wrap
from vthreads._os.unpatched import get_ident

T = TypeVar("T")
_Maker = Callable[[Callable[..., T]], Callable[..., T]]


def _answering(answer: Callable[[shadows.Whereabouts], T], *question: object) -> _Maker[T]:
    """Stand in for a call that is made with exactly the arguments in `question`."""

    def make(original: Callable[..., T]) -> Callable[..., T]:
        def call(*args: object) -> T:
            here = shadows.whereabouts(get_ident()) if args == question else None
            return original(*args) if here is None else answer(here)

        return call

    return make


def install() -> None:
    for suffix, read in (
        ("", lambda here: here.processor_nanoseconds / 1e9),
        ("_ns", lambda here: here.processor_nanoseconds),
    ):
        wrap(time, f"thread_time{suffix}", _answering(read))
        wrap(time, f"clock_gettime{suffix}", _answering(read, time.CLOCK_THREAD_CPUTIME_ID))
    wrap(_thread, "get_native_id", _answering(lambda here: here.native_id))
