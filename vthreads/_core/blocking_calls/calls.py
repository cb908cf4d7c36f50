"""`blocking`: the way in to compensation."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import ParamSpec, TypeVar, cast

from vthreads._core.blocking_calls.compensation import BlockingCall
from vthreads._core.cancellation import checkpoint, is_clean_up
from vthreads._core.current import current_host
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.scheduler.pool import Pool
from vthreads._os import stack_buffers

P = ParamSpec("P")
T = TypeVar("T")
_ROUTINES = BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType


def _cleans_up(fn: object) -> bool:
    """A lambda goes by the names that it uses."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    if isinstance(fn, FunctionType) and name == "<lambda>":
        return any(map(is_clean_up, fn.__code__.co_names))
    return isinstance(name, str) and is_clean_up(name)


def _compensate(
    fn: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object], bounded: bool
) -> T:
    host = current_host()
    if host.task.is_cancellable:
        inner = args[0] if args and type(args[0]) in _ROUTINES else None  # `fn` may only call it.
        if not (_cleans_up(fn) or _cleans_up(inner)):
            checkpoint(host.task)
    if not isinstance(host, Carrier):
        return host.call_in_place(fn, args, kwargs)
    copies = stack_buffers.Copies(args, kwargs)
    try:
        call = BlockingCall(fn, copies.args, copies.kwargs, bounded)
        return call.make(host, cast(Pool, host.pool).compensators)
    finally:
        copies.write_back()


def blocking(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` on a compensating carrier, and park meanwhile. A platform thread just calls it.

    `fn` sees its caller's thread, ident, locals, context and locks. An interrupt that is due is
    raised instead, unless the call is a clean-up. One that comes during the call waits for it.
    """
    return _compensate(fn, args, kwargs, True)


def blocking_unbounded(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """As `blocking`, for a call that may wait for another thread, so that it is never queued."""
    return _compensate(fn, args, kwargs, False)
