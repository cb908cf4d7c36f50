"""Read-only snapshots of the schedulers. Any thread may take one, while the carriers run on."""

from collections import Counter
from typing import NamedTuple

from vthreads._core.runtime import runtime
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.task import Task
from vthreads._os.unpatched import monotonic


class CarrierStatus(NamedTuple):
    name: str
    native_id: int
    task: Task | None  # This is None while the carrier is between tasks.
    turn: float  # The task has been mounted for so many seconds.
    is_pinned: bool
    started: int  # So many tasks have started on it and not ended.
    queued: int  # So many are waiting for a turn.


class Totals(NamedTuple):
    """All schedulers together, with those that have ended."""

    events: Counter[str]
    compensating_carriers: int
    delays: list[float]  # These are recent samples of the scheduling delay, shortest first.


def _status_of(carrier: Carrier) -> CarrierStatus:
    task = carrier.task
    return CarrierStatus(
        carrier.name,
        carrier.native_id,
        None if task is carrier.idle_task else task,
        monotonic() - carrier.mounted_at,
        carrier.pinned,
        carrier.started,
        len(carrier.queues),
    )


def carriers() -> list[CarrierStatus]:
    return [_status_of(carrier) for carrier in runtime.carriers()]


def totals() -> Totals:
    events, pools, now = runtime.past_counts.copy(), runtime.pools, monotonic()
    for pool in pools:
        events.update(dict(pool.counts))
    delays = [delay for carrier in runtime.carriers() for delay in carrier.delays.recent(now)]
    return Totals(events, sum(pool.compensators.threads for pool in pools), sorted(delays))
