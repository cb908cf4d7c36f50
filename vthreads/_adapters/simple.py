"""Calls that need only a decision: in place, or on a compensating carrier."""

import os
import sys
from types import FrameType

from vthreads._core import Shield, blocking, blocking_unbounded, current_host
from vthreads._cpython.buffers import view_of
from vthreads._cpython.fast_wrappers import direct_call
from vthreads._cpython.objects import id_of
from vthreads._io.calls import Call, Policy

_BEYOND_BUFFERS = 1 << 20  # No compressed file of the stdlib buffers this many bytes.
_compensated: list[int] = []  # It has the id of each object that is in a compensated call.


def waits(original: Call) -> Call:
    """For a call that may wait for another thread or process, with no bound."""
    return lambda *args, **kwargs: blocking_unbounded(original, *args, **kwargs)


def works(original: Call) -> Call:
    """For a call that is slow, but ends by itself."""
    return lambda *args, **kwargs: blocking(original, *args, **kwargs)


def shielded(original: Call) -> Call:
    """For a call that an interrupt must wait for."""

    def call(*args: object, **kwargs: object) -> object:
        with Shield():
            return original(*args, **kwargs)

    return call


def _size(value: object) -> int:
    if type(value) is bytes:
        return len(value)
    if isinstance(value, int):
        return value
    try:
        return view_of(value).nbytes  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return 0


def works_from(
    least: int, position: int = 0, keywords: tuple[str, ...] = ("data",), then: Policy = works
) -> Policy:
    """As `then`, if an argument is a number or a buffer of at least `least`."""

    def policy(original: Call) -> Call:
        compensated = then(original)

        def call(*args: object, **kwargs: object) -> object:
            named = filter(None, map(_size, map(kwargs.get, keywords) if kwargs else ()))
            size = _size(args[position]) if len(args) > position else next(named, 0)
            return (original if size < least else compensated)(*args, **kwargs)

        return direct_call("if_small", original, call, position, least, ())

    return policy


def _may_hold_accepted_data(method: Call, size: int, caller: FrameType | None) -> bool:
    """Whether an interrupt could lose what earlier writes have left in a file's buffers."""
    is_for_file = caller is not None and "write" in caller.f_code.co_name
    return method.__name__ == "flush" or (is_for_file and size < _BEYOND_BUFFERS)


def method_works_from(least: int) -> Policy:
    """As `works_from`, for an object with a C lock: no call waits for that on a carrier."""

    def policy(original: Call) -> Call:
        def call(self: object, /, *args: object, **kwargs: object) -> object:
            size = _size(args[0] if args else kwargs.get("data"))
            if size < least and id_of(self) not in _compensated:
                return original(self, *args, **kwargs)
            _compensated.append(id_of(self))
            try:
                if _may_hold_accepted_data(original, size, sys._getframe().f_back):
                    with Shield():
                        return blocking(original, self, *args, **kwargs)
                return blocking(original, self, *args, **kwargs)
            finally:
                _compensated.remove(id_of(self))

        return direct_call("if_small", original, call, 1, least, _compensated)

    return policy


def reads_terminal(original: Call) -> Call:
    """`input` reads a terminal in C. Anything else it reads through `sys.stdin`, which parks."""

    def call(*args: object, **kwargs: object) -> object:
        if current_host().is_carrier and os.isatty(0):
            return blocking_unbounded(original, *args, **kwargs)
        return original(*args, **kwargs)

    return call
