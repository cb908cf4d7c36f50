"""A carrier that has no policy: a director chooses each turn, and keeps the time.

Simulations are built on it. It is a subclass so that ordinary carriers pay nothing for it. It has
a pool to itself, no spares and no timers, and the monitor leaves it alone.
"""

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Protocol, cast

from greenlet import greenlet

from vthreads import _config
from vthreads._core.current import hosts
from vthreads._core.monitor import preemption
from vthreads._core.notices import RETRY_PAUSE
from vthreads._core.runtime import runtime
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.scheduler.pool import Pool
from vthreads._core.task import QUEUED, STARTED, Task, Wait
from vthreads._cpython.async_exceptions import Error
from vthreads._cpython.preemption_requests import PreemptionRequest
from vthreads._cpython.sections import atomic, atomic_step
from vthreads._os import unpatched
from vthreads._os.unpatched import get_ident

_FAR_FUTURE = 1e15


class Director(Protocol):
    """Its methods are called on a task's greenlet, inside an atomic section."""

    def block(self, waiter: Wait | None, deadline: float | None) -> None:
        """As `Host.block`, by way of `unmount`. With no `waiter`, the task is only yielding."""

    def on_request(self, frame: FrameType) -> Error | None:
        """Answer a preemption request. Return an exception to raise in `frame`, or None."""


class SteppedCarrier(Carrier):
    __slots__ = ("director", "main")

    director: Director  # `main` sets this before it runs any task.
    main: Callable[[], None]  # The hub calls this, and the carrier ends when it returns.

    @property
    def answered_at(self) -> float:
        """The monitor takes this for progress, so it never finds an overrun or a pin here."""
        return _FAR_FUTURE

    @answered_at.setter
    def answered_at(self, moment: float) -> None:
        pass

    def block(self, waiter: Wait | None, deadline: float | None) -> None:
        if self.is_idle:  # A finalizer on the hub is waiting, and will look again.
            unpatched.sleep(RETRY_PAUSE)
        else:
            self.director.block(waiter, deadline)

    def yield_now(self) -> None:
        self.block(None, None)

    def yield_to(self, queue: object) -> None:
        self.block(None, None)

    # The director calls these on a task's greenlet.

    def unmount(self) -> None:
        """End the current turn. `hub_due` is always past, so this goes to the hub."""
        Carrier.block(self, None, None)

    @atomic_step
    def runs_plain_code(self) -> bool:
        """Whether the current task is outside every atomic section and trace hook."""
        return not self.thread_state.section[0]

    def can_preempt(self, frame: FrameType) -> bool:
        return preemption.can_switch_at(frame, self)

    # The director calls these on the hub, or on a task's greenlet.

    @property
    def has_arrivals(self) -> bool:
        return bool(self.ready or self.queues.unstarted)

    @property
    def awaits_descriptors(self) -> bool:
        return bool(self.reactor.table)

    @property
    def may_have_news(self) -> bool:
        """Whether `poll` and `arrivals` could find anything."""
        return bool(self.reactor.table or self.ready or self.queues.unstarted)

    def awaited_descriptors(self) -> dict[Wait, list[tuple[int, int]]]:
        """For each waiter that has any, its descriptors with their events."""
        found: dict[Wait, list[tuple[int, int]]] = {}
        for fd, watching in self.reactor.table.items():
            for events, waiter in watching:
                found.setdefault(waiter, []).append((fd, events))
        return found

    def owns(self, task: Task) -> bool:
        return task.ident in self.registry or task.carrier is self

    def count_threads_elsewhere(self) -> int:
        return runtime.thread_count() - len(self.registry)

    def arrivals(self) -> Iterator[Task]:
        """Take the tasks that have been spawned or notified. One may come twice, or have ended."""
        for queue in (self.queues.unstarted, self.ready):
            while queue:
                yield queue.popleft()

    def poll(self, timeout: float) -> None:
        """Wake the tasks whose descriptors are ready, waiting so long for any arrival."""
        if timeout:
            self.halt_if_exiting()
            self.sleeping = True
            if self.has_arrivals:
                timeout = 0
        reports = self.reactor.poller.poll(timeout)
        self.sleeping = False
        if reports:
            self.reactor.deliver(reports)

    # These run on the hub.

    def run_turn(self, task: Task) -> None:
        """Run `task` until it unmounts or ends."""
        if task.state is STARTED:
            self._resume(task)
        elif task.state is QUEUED:
            self.queues.unstarted.appendleft(task)
            (self.idle_workers.pop() if self.idle_workers else greenlet(self._work)).switch()
        self.task = self.idle_task

    def _schedule(self, turns: int | None = None) -> None:
        self.hub_due = float("-inf")
        self.main()


class SteppedPool(Pool):
    """A pool of one carrier, which has no OS thread until `begin`."""

    carrier: SteppedCarrier

    def start(self) -> None:
        self.carrier = SteppedCarrier(self, "simulation")
        self.carriers = self.open = self.regular = (self.carrier,)

    @atomic
    def begin(self, main: Callable[[], None]) -> None:
        self.carrier.main = main
        try:
            unpatched.start_muted_thread(self.carrier.run, ())
        except BaseException:
            runtime.forget(self)
            self.carrier.reactor.poller.close()
            raise

    def on_start(self, carrier: Carrier) -> None:
        super().on_start(carrier)
        carrier.preemption_request = PreemptionRequest(carrier.thread_state, self._on_request)

    @atomic
    def _on_request(self, frame: FrameType) -> Error | None:
        return preemption.on_request(self.carrier, frame) or self.carrier.director.on_request(frame)

    def apply_binding(self) -> None:
        pass

    def rebalance(self) -> None:
        pass

    def _add_spare(self) -> None:
        pass


def new_stepped_pool() -> SteppedPool:
    settings = _config.pool_settings(parallelism=1, time_slice=0)
    return cast(SteppedPool, runtime.new_pool(settings, SteppedPool))


def unstepped_tasks() -> list[Task]:
    """Every virtual thread that has not ended, and is on no stepped carrier."""
    pools = [pool for pool in runtime.pools if not isinstance(pool, SteppedPool)]
    return [task for pool in pools for task in pool.tasks()]


@atomic_step
def current_director() -> Director | None:
    """The director of the current thread, if that is mounted on a stepped carrier."""
    host = hosts.get(get_ident())
    if type(host) is SteppedCarrier and not host.is_idle:
        return host.director
    return None
