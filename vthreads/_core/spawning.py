"""Starting a virtual thread, and which scheduler it runs on."""

from typing import cast

from vthreads._core.current import current_host
from vthreads._core.runtime import runtime
from vthreads._core.scheduler import bound_carrier
from vthreads._core.scheduler.bound_carrier import BoundCarrier
from vthreads._core.scheduler.carrier import Carrier, PoolState
from vthreads._core.scheduler.pool import Pool
from vthreads._core.task import Task
from vthreads._cpython.sections import atomic
from vthreads._os.unpatched import monotonic

_OPEN = PoolState.OPEN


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


@atomic
def yield_if_overrun(is_between_jobs: bool = False) -> None:
    """Let others run if the slice is over. Between two jobs a woken task need not wait so long."""
    host = current_host()
    if isinstance(host, Carrier) and not host.task.no_preemption:
        time_slice = host.pool.settings.time_slice
        longest = host.queues.round if is_between_jobs and host.ready else time_slice
        if time_slice and monotonic() - host.mounted_at > longest:
            host.yield_now()
