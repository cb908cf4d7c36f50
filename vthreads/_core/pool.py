"""A pool: the carriers of one scheduler, and the rules for which of them gets a new task.

`regular` carriers last as long as the pool. Spares are started when those are pinned, and retire
when they have had nothing to do for a while.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NoReturn

from vthreads import _config
from vthreads._core import notices, pins, preemption
from vthreads._core.carrier import Carrier
from vthreads._core.compensation import Compensators
from vthreads._core.host import Host
from vthreads._core.task import Task
from vthreads._os import capi, native
from vthreads._os.sections import atomic_step
from vthreads._os.tripwire import Tripwire

if TYPE_CHECKING:
    from vthreads._core.runtime import Runtime

_LONG_TURN = 0.001


class Pool:
    @atomic_step
    def __init__(self, runtime: "Runtime", settings: _config.PoolSettings) -> None:
        self.runtime = runtime
        self.monitor = runtime.monitor
        self.settings = settings
        self.compensators = Compensators(self)
        self.counts: Counter[str] = Counter()  # steals, preemptions, compensations and pins
        self.closed = False
        self.mutex = native.Mutex()  # guards `counts` and every change to the tuples below
        self.regular: tuple[Carrier, ...] = ()
        self.carriers: tuple[Carrier, ...] = ()  # the regular ones and the spares
        self.open: tuple[Carrier, ...] = ()  # those that take new tasks
        self.pinning_targets: dict[object, int] = {}  # how many more get carriers of their own
        self.quota = 0  # while no roster is this long, `max_threads` is far away
        self._turn = itertools.count()
        self._names = itertools.count()
        self._idle_since: dict[Carrier, float] = {}

    @atomic_step
    def start(self) -> None:
        try:
            for _ in range(self.settings.parallelism):
                self.open = self.regular = (*self.regular, self._add_carrier("carrier"))
        except BaseException:
            self.close()
            raise

    @atomic_step
    def close(self) -> None:
        """Take no more tasks. Each carrier ends once its tasks have."""
        self.closed = True
        self.quota = 0
        for carrier in self.carriers:
            carrier.rouse()
        self.compensators.close()

    @atomic_step
    def count(self, event: str, times: int = 1) -> None:
        with self.mutex:
            self.counts[event] += times

    @atomic_step
    def tasks(self) -> list[Task]:
        return tasks_on(self.regular)

    # From any thread.

    @atomic_step
    def submit(self, task: Task, host: Host) -> None:
        """Queue an unstarted task. `host` is the caller's."""
        carriers = self.open
        carrier = carriers[0]
        if len(carriers) > 1:
            # A started task stays put, so spread bursts; but a lone child stays by its parent.
            carrier = carriers[next(self._turn) % len(carriers)]
            if host in carriers and len(host.roster) <= len(carrier.roster) + 1:
                carrier = host
        roster = task.roster = carrier.roster
        if len(roster) >= self.quota:
            self._check_room()
        roster[task.ident] = task
        if self.pinning_targets:
            carrier = self._carrier_of_its_own(task) or carrier
        carrier.fresh.append(task)
        if (carrier.sleeping or carrier.dead) and not carrier.rouse():
            self._reclaim(carrier)

    @atomic_step
    def _check_room(self) -> None:
        if self.closed:
            raise RuntimeError("can't start new thread: its scheduler is closed")
        self.runtime.check_room()

    @atomic_step
    def _reclaim(self, retired: Carrier) -> None:
        """Move tasks that reached a carrier just as it retired."""
        for task in _drain(retired):
            if self.closed:
                with self.mutex:
                    carrier = self._add_carrier("spare")
            else:
                carrier = self.regular[0]
            self._hand(task, carrier)

    @atomic_step
    def _hand(self, task: Task, carrier: Carrier) -> None:
        carrier.fresh.append(task)
        if (carrier.sleeping or carrier.dead) and not carrier.rouse():
            self._reclaim(carrier)

    @atomic_step
    def _carrier_of_its_own(self, task: Task) -> Carrier | None:
        target = pins.target_of(task)
        if target not in self.pinning_targets:
            return None
        with self.mutex:
            left = self.pinning_targets.pop(target, 0) - 1
            if left > 0:
                self.pinning_targets[target] = left
            for spare in self.carriers:
                if spare not in self.open and spare not in self.regular and _unused(spare):
                    return spare
            # Half of the cap stays free for compensation, and for spares that all threads share.
            return self._add_spare(self.settings.max_carriers // 2)

    @atomic_step
    def _add_spare(self, cap: int) -> Carrier | None:
        if len(self.carriers) + self.compensators.busy >= cap:
            self.warn_of_cap()
            return None
        try:
            return self._add_carrier("spare")
        except (OSError, RuntimeError) as error:
            notices.once("spare", f"vthreads could not start a spare carrier: {error}")
            return None

    @atomic_step
    def _add_carrier(self, kind: str) -> Carrier:
        carrier = Carrier(self, f"{kind}-{next(self._names)}")
        if kind == "spare" and self.regular:
            carrier.roster = self.regular[0].roster
        with self.mutex:
            native.start_thread(carrier.run, ())
            self.carriers += (carrier,)
        return carrier

    @atomic_step
    def warn_of_cap(self) -> None:
        notices.once(
            ("cap", self.settings.max_carriers),
            f"vthreads has reached max_carriers ({self.settings.max_carriers}), so work is waiting"
            " for a carrier. Nothing is dropped; raise max_carriers if the waits are too long.",
        )

    # From a carrier.

    @atomic_step
    def on_start(self, carrier: Carrier) -> None:
        carrier.tripwire = Tripwire(carrier.state, partial(preemption.on_trip, carrier))
        with self.mutex:  # by now `carriers` lists it, so the monitor will stay awake for it
            self.monitor.wake()

    @atomic_step
    def on_end(self, carrier: Carrier) -> None:
        with self.mutex:
            self.carriers = tuple(other for other in self.carriers if other is not carrier)
            self._idle_since.pop(carrier, None)
        self._reclaim(carrier)
        if not self.carriers:
            self.runtime.forget(self)

    @atomic_step
    def steal(self, thief: Carrier) -> bool:
        """Take the newer half of the longest queue of unstarted tasks."""
        carriers = self.open
        if len(carriers) == 1 or thief not in carriers:
            return False
        victim = max((c for c in carriers if c is not thief), key=lambda c: len(c.fresh))
        keeps_up = victim.task is victim.idle_task or monotonic() - victim.mounted_at < _LONG_TURN
        if keeps_up and thief.started > victim.started:
            return False  # a started task stays put, so the first to wake must not take them all
        loot = []
        with contextlib.suppress(IndexError):
            for _ in range((len(victim.fresh) + 1) // 2):
                loot.append(victim.fresh.pop())
        if loot:
            thief.fresh.extend(reversed(loot))
            self.count("steals", len(loot))
        return bool(loot)

    @atomic_step
    def patience(self, carrier: Carrier) -> float | None:
        """How much longer a carrier without tasks should wait for some; None is for ever."""
        if self.closed:
            return 0
        if carrier in self.regular:
            return None
        with self.mutex:
            idle_since = self._idle_since.setdefault(carrier, monotonic())
            left = idle_since + self.settings.keep_alive - monotonic()
            if left <= 0 and carrier in self.open:
                del self._idle_since[carrier]
                return max(self.settings.keep_alive, 0.1)
            return left

    @atomic_step
    def end_forked_process(self, task: Task) -> NoReturn:
        self.runtime.end_forked_process(task)

    # From the monitor.

    @atomic_step
    def rebalance(self) -> None:
        """Keep unstarted tasks away from pinned carriers, and wake idle ones to steal."""
        pinned = [carrier for carrier in self.carriers if carrier.pinned]
        if pinned or self.open != self.regular:
            self._replace_pinned()
            for carrier in pinned:
                if carrier not in self.open:
                    for task in _drain(carrier):
                        self._hand(task, self._carrier_of_its_own(task) or self._next_open())
        if any(carrier.fresh and not carrier.sleeping for carrier in self.open):
            for carrier in self.open:
                if carrier.sleeping:
                    carrier.rouse()

    @atomic_step
    def _next_open(self) -> Carrier:
        return self.open[next(self._turn) % len(self.open)]

    @atomic_step
    def _replace_pinned(self) -> None:
        with self.mutex:
            usable = [c for c in self.regular if not c.pinned]
            usable += [c for c in self.open if not c.pinned and c not in usable]
            if not usable and any(carrier.fresh for carrier in self.carriers):
                spare = next((c for c in self.carriers if _unused(c)), None)
                spare = spare or self._add_spare(self.settings.max_carriers)
                usable = [spare] if spare else [c for c in self.carriers if not c.pinned]
            self.open = tuple(usable[: self.settings.parallelism]) or self.regular


@atomic_step
def tasks_on(carriers: Iterable[Carrier]) -> list[Task]:
    """At one instant. One roster at a time could miss both a parent that ends and its child."""
    rosters = itertools.chain.from_iterable([carrier.roster.values() for carrier in carriers])
    with capi.world_stopped():
        return list(rosters)


@atomic_step
def _unused(carrier: Carrier) -> bool:
    return carrier.sleeping and not (carrier.started or carrier.fresh or carrier.dead)


@atomic_step
def _drain(carrier: Carrier) -> list[Task]:
    tasks = []
    with contextlib.suppress(IndexError):
        while True:
            tasks.append(carrier.fresh.popleft())
    return tasks
