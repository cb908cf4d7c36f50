"""Putting work on other OS threads: a new virtual thread, or one blocking call."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import ParamSpec, TypeVar, cast

from vthreads._core.blocking_calls.compensation import BlockingCall
from vthreads._core.cancellation import checkpoint, is_clean_up
from vthreads._core.current import current_host
from vthreads._core.runtime import runtime
from vthreads._core.scheduler import bound_carrier
from vthreads._core.scheduler.bound_carrier import BoundCarrier
from vthreads._core.scheduler.carrier import Carrier, PoolState
from vthreads._core.scheduler.pool import Pool
from vthreads._core.task import Task
from vthreads._cpython.sections import atomic
from vthreads._os import stack_buffers
from vthreads._os.unpatched import monotonic

P = ParamSpec("P")
T = TypeVar("T")
_OPEN = PoolState.OPEN
_ROUTINES = BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType


def carrier_of(task: Task) -> Carrier | BoundCarrier | None:
    """Where a virtual thread has mounted, if it has."""
    return cast("Carrier | BoundCarrier | None", task.carrier)


def pool_for(parent: Task) -> Pool:
    """Where `parent`'s children run: on its own scheduler, or else on the default one."""
    carrier = parent.carrier
    if carrier is not None:
        pool: Pool = carrier.pool  # type: ignore[attr-defined]
        if pool.state is _OPEN:
            return pool
    return runtime.default or runtime.default_pool()


@atomic
def spawn(task: Task, pool: Pool | None = None) -> None:
    """Queue a new task. If this raises, the task is still NEW."""
    host = current_host()
    try:
        (pool or pool_for(host.task)).submit(task, host)
    except BaseException:
        runtime.idents.note_unused()
        raise


@atomic
def bind_new_threads(library: str) -> int:
    """Bind each thread that has yet to begin. Return how many are left to share a carrier."""
    if bound_carrier.cause is None:
        bound_carrier.cause = library
        runtime.apply_binding()
    pools = [pool for pool in runtime.pools if pool.binds_tasks]
    counts = [each.started + len(each.queues.unstarted) for pool in pools for each in pool.carriers]
    return sum(count for count in counts if count > 1)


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
    if host.task.interruption is not None or host.task.scopes:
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


@atomic
def yield_if_overrun() -> None:
    """A point in C code at which the thread lets others run, if its slice is over."""
    host = current_host()
    if isinstance(host, Carrier) and not host.task.no_preemption:
        time_slice = host.pool.settings.time_slice
        if 0 < time_slice < monotonic() - host.mounted_at:
            host.yield_now()
