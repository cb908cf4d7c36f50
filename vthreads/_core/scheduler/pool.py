"""A pool: the carriers of one scheduler, and how new tasks reach them.

`regular` carriers last as long as the pool. Spares are started when those are pinned, and retire
when they have had nothing to do for a while.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Protocol

from vthreads import _config
from vthreads._core import notices
from vthreads._core.blocking_calls.compensation import Compensators
from vthreads._core.monitor import preemption
from vthreads._core.monitor.standby import standby
from vthreads._core.scheduler import bound_carrier, memory, placement
from vthreads._core.scheduler.carrier import Carrier, PoolState
from vthreads._core.scheduler.low_memory import enter_low_memory_mode
from vthreads._core.task import GONE, NEW, QUEUED, Host, Task
from vthreads._cpython import interpreter
from vthreads._cpython.preemption_requests import PreemptionRequest
from vthreads._cpython.sections import atomic
from vthreads._os import floating_point, unpatched
from vthreads._os.unpatched import monotonic


class PoolOwner(Protocol):
    """What a pool needs from the runtime."""

    def check_room(self) -> None: ...

    def forget(self, pool: "Pool") -> None: ...


class Pool:
    """Its methods must be called inside an atomic section, unless they are one."""

    def __init__(self, owner: PoolOwner, settings: _config.PoolSettings) -> None:
        self._owner = owner
        self.settings = settings
        self.state = PoolState.OPEN
        self.compensators = Compensators(self)
        self.counts: Counter[str] = Counter()  # Of steals, preemptions, compensations and pins.
        self.mutex = unpatched.Mutex()  # It guards `counts` and every change to the tuples below.
        self.regular: tuple[Carrier, ...] = ()
        self.carriers: tuple[Carrier, ...] = ()  # These are the regular ones and the spares.
        self.open: tuple[Carrier, ...] = ()  # These take new tasks.
        self.quota = 0  # While no registry is this long, `max_threads` is far away.
        self.has_memory_limit = False  # Memory has been seen to have a limit.
        self.binds_tasks = False  # Each task gets a `BoundCarrier`.
        self._turn = itertools.count()
        self._names = itertools.count()
        self._idle_since: dict[Carrier, float] = {}

    def start(self) -> None:
        try:
            for _ in range(self.settings.parallelism):
                self.open = self.regular = (*self.regular, self._add_carrier("carrier"))
        except BaseException:
            self.close()
            if not self.carriers:
                self._owner.forget(self)
            raise
        self.apply_memory_limit()
        self.apply_binding()

    def apply_memory_limit(self) -> None:
        if self.has_memory_limit or memory.is_limited():
            self.has_memory_limit, self.quota = True, 0
            for carrier in self.carriers:
                enter_low_memory_mode(carrier)

    @property
    def closed(self) -> bool:
        return self.state is not PoolState.OPEN

    def refuse_tasks(self, state: PoolState) -> None:
        if self.state is not PoolState.EXITING:
            self.state = state
        self.quota = 0

    @atomic
    def close(self) -> None:
        """Take no more tasks. Each carrier ends once its tasks have."""
        self.refuse_tasks(PoolState.CLOSED)
        for carrier in self.carriers:
            carrier.wake()
        self.compensators.close()

    @atomic
    def count(self, event: str, times: int = 1) -> None:
        with self.mutex:
            self.counts[event] += times

    def will_keep(self, carrier: Host | None) -> bool:
        """Whether a carrier is here to stay for now, as a spare that takes no new tasks is not."""
        return carrier in self.regular or carrier in self.open

    def thread_count(self) -> int:
        return sum(len(carrier.registry) for carrier in self.regular)

    def tasks(self) -> list[Task]:
        return tasks_on(self.regular)

    # Every thread may call these.

    def submit(self, task: Task, host: Host) -> None:
        """Queue an unstarted task. `host` is the caller's."""
        carriers = self.open
        carrier = carriers[0]
        if len(carriers) > 1:
            carrier = placement.choose(task, host, carriers, self._next_open())
        registry = task.registry = carrier.registry
        if len(registry) >= self.quota:
            self._check_room()
        if floating_point.mode() != floating_point.USUAL and task.fn is not None:
            task.fn = floating_point.in_present_mode(task.fn)
        task.kernel_settings = host.task.kernel_settings
        registry[task.ident] = task
        task.state = QUEUED
        if not self.binds_tasks:
            return self._hand(task, carrier)
        try:
            bound_carrier.start(task, self, preemption.on_request)
        except BaseException:
            del registry[task.ident]
            task.state = NEW
            task.wake_joiners()
            raise

    def apply_binding(self) -> None:
        """If threads are now to be bound from birth, that includes those that are queued."""
        self.binds_tasks = bound_carrier.is_in_effect()
        if self.binds_tasks:
            self.quota = 0  # The fast paths start no thread then.
            for carrier in self.carriers:
                for task in _drain(carrier):
                    try:
                        bound_carrier.start(task, self, preemption.on_request)
                    except RuntimeError:  # It is too late to refuse it.
                        self._hand(task, carrier)

    @atomic
    def wake_idle_carrier(self) -> None:
        """Have new tasks stolen now, and not when the monitor next looks."""
        for carrier in self.open:
            if carrier.sleeping:
                carrier.wake()
                return

    def _check_room(self) -> None:
        if self.closed:
            raise RuntimeError("can't start new thread: its scheduler is closed")
        self._owner.check_room()
        if self.has_memory_limit:
            queued = sum(len(carrier.queues.unstarted) for carrier in self.carriers)
            if not memory.has_room_for_threads(queued + 1):
                raise RuntimeError("can't start new thread: the process is at its memory limit")

    def _reclaim(self, retired: Carrier) -> None:
        """Move tasks that reached a carrier just as it retired."""
        for task in _drain(retired):
            if self.closed:
                with self.mutex:
                    carrier = self._add_carrier("spare")
            else:
                carrier = self.regular[0]
            self._hand(task, carrier)

    def _hand(self, task: Task, carrier: Carrier) -> None:
        carrier.queues.unstarted.append(task)
        if (carrier.sleeping or carrier.state is GONE) and not carrier.wake():
            self._reclaim(carrier)

    def _add_spare(self) -> Carrier | None:
        if len(self.carriers) + self.compensators.busy >= self.settings.max_carriers:
            self.warn_of_cap()
            return None
        try:
            return self._add_carrier("spare")
        except (OSError, RuntimeError, MemoryError) as error:
            notices.once("spare", f"vthreads could not start a spare carrier: {error}")
            return None

    def _add_carrier(self, kind: str) -> Carrier:
        carrier = Carrier(self, f"{kind}-{next(self._names)}")
        if kind == "spare" and self.regular:
            carrier.registry = self.regular[0].registry
        if self.has_memory_limit:
            enter_low_memory_mode(carrier)
        with self.mutex:
            try:
                unpatched.start_muted_thread(carrier.run, ())
            except RuntimeError:
                carrier.reactor.poller.close()
                raise
            self.carriers += (carrier,)
        return carrier

    def warn_of_cap(self) -> None:
        notices.once(
            ("cap", self.settings.max_carriers),
            f"vthreads has reached max_carriers ({self.settings.max_carriers}), so work is waiting"
            " for a carrier. Nothing is dropped; raise max_carriers if the waits are too long.",
        )

    # A carrier calls these.

    def on_start(self, carrier: Carrier) -> None:
        on_request = partial(preemption.on_request, carrier)
        carrier.preemption_request = PreemptionRequest(carrier.thread_state, on_request)
        with self.mutex:  # By now `carriers` lists it, so the monitor stays awake for it.
            standby.wake()

    def on_end(self, carrier: Carrier) -> None:
        if carrier.preemption_request is not None:
            carrier.preemption_request.close()
        with self.mutex:
            self.carriers = tuple(other for other in self.carriers if other is not carrier)
            self._idle_since.pop(carrier, None)
        self._reclaim(carrier)
        if not self.carriers:
            self._owner.forget(self)

    def steal(self, thief: Carrier) -> bool:
        carriers = self.open
        stolen = placement.steal(thief, carriers) if len(carriers) > 1 and thief in carriers else []
        if stolen:
            thief.queues.unstarted.extend(stolen)
            self.count("steals", len(stolen))
        return bool(stolen)

    def spread(self, carrier: Carrier) -> None:
        """Share out the unstarted tasks of a carrier that should not run them all."""
        for task in _drain(carrier):
            self._hand(task, self._next_open())

    def idle_timeout(self, carrier: Carrier) -> float | None:
        """How much longer a carrier without tasks should wait for some; None is for ever."""
        if self.state is PoolState.CLOSED:
            return 0
        if self.state is PoolState.EXITING or carrier in self.regular:
            return None  # At exit it must halt, since an ending OS thread runs finalizers.
        with self.mutex:
            idle_since = self._idle_since.setdefault(carrier, monotonic())
            left = idle_since + self.settings.keep_alive - monotonic()
            if left <= 0 and carrier in self.open:
                del self._idle_since[carrier]
                return max(self.settings.keep_alive, 0.1)
            return left

    # The monitor calls these.

    def rebalance(self) -> None:
        """Keep unstarted tasks away from pinned carriers, and wake idle ones to steal."""
        self.apply_memory_limit()  # Another process may have set one.
        pinned = [carrier for carrier in self.carriers if carrier.pinned]
        if pinned or self.open != self.regular:
            self._replace_pinned()
            for carrier in pinned:
                if carrier not in self.open:
                    self.spread(carrier)
        if any(carrier.queues.unstarted and not carrier.sleeping for carrier in self.open):
            for carrier in self.open:
                if carrier.sleeping:
                    carrier.wake()

    def _next_open(self) -> Carrier:
        carriers = self.open
        return carriers[next(self._turn) % len(carriers)]

    def _replace_pinned(self) -> None:
        with self.mutex:
            usable = [c for c in self.regular if not c.pinned]
            usable += [c for c in self.open if not c.pinned and c not in usable]
            if not usable and any(carrier.queues.unstarted for carrier in self.carriers):
                spare = next((c for c in self.carriers if _unused(c)), None)
                spare = spare or self._add_spare()
                usable = [spare] if spare else [c for c in self.carriers if not c.pinned]
            self.open = tuple(usable[: self.settings.parallelism]) or self.regular


@atomic
def tasks_on(carriers: Iterable[Carrier]) -> list[Task]:
    """At one instant. One registry at a time could miss both a parent that ends and its child."""
    registries = itertools.chain.from_iterable([carrier.registry.values() for carrier in carriers])
    with interpreter.world_stopped():
        return list(registries)


def _unused(carrier: Carrier) -> bool:
    return carrier.sleeping and not (carrier.started or carrier.queues.unstarted or carrier.gone)


def _drain(carrier: Carrier) -> list[Task]:
    return carrier.queues.take_unstarted(len(carrier.queues.unstarted))
