"""The engine of a fork/join pool: a deque of tasks for each carrier, and workers that drain them.

A worker is a virtual thread that lives only while there is work. While any task is queued, one
unstarted worker, the standby, is queued on the carriers too. It mounts as soon as a carrier has
nothing else to run, because that was idle or because its worker has parked or is pinned, and then
posts the next standby. This one rule both spreads the work and makes up for tasks that block.

The carriers do not preempt, or each time slice would add a worker and open another subtree.

A deque's entry is only a hint: a task belongs to whoever pops its ticket.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Protocol
from weakref import WeakSet

from vthreads import _config
from vthreads._concurrent.unseen import Unseen
from vthreads._core import (
    Carrier,
    Host,
    Task,
    atomic,
    carrier_of,
    current_host,
    current_task,
    join,
    runtime,
    spawn,
)
from vthreads._errors import Interrupted
from vthreads._os import unpatched
from vthreads._threads.spawning import prepare

# So many tasks nest on one stack. The next gets a new thread, and so a fresh recursion limit.
_DEEPEST_IN_PLACE = 48
_DEEPEST = 100_000  # A longer chain of tasks that wait for each other is taken to be endless.


class Work(Protocol):
    """What the pool needs from a `ForkJoinTask`."""

    _fj_ticket: list[Context] | None
    _fj_depth: int

    def compute(self) -> object: ...

    def _fj_execute(self, worker: "Worker | None") -> None: ...

    def _fj_withdraw(self, error: BaseException) -> None: ...


class Lane:
    """One carrier's queued tasks. Forking touches nothing that another carrier uses."""

    __slots__ = ("crew", "queue", "steals", "uncovered")

    def __init__(self, crew: "Crew") -> None:
        self.crew = crew
        self.queue: deque[Work] = deque()  # The oldest is first.
        self.uncovered = True  # The next push must then post a standby. Any thread sets it.
        self.steals = 0  # It counts the tasks that this lane's carrier has stolen.

    def cover(self) -> None:
        """Post a standby. Call this after a push, if `uncovered` is set."""
        self.uncovered = False
        if self.crew.aborted:
            self.uncovered = True
            raise Interrupted
        with contextlib.suppress(RuntimeError):  # At `max_threads`, the pusher runs it later.
            self.crew.post_standby()

    def trim(self) -> None:
        """Drop the newest entries while they are of tasks that have begun."""
        queue = self.queue
        try:
            while not queue[-1]._fj_ticket:
                task = queue.pop()
                if task._fj_ticket:  # A worker inside `blocking` has just pushed it.
                    queue.append(task)
                    self.cover()
        except IndexError:
            pass


class Worker:
    """What a worker's thread holds as `_vthreads_worker`."""

    __slots__ = ("ceiling", "depth", "lane")

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.depth = 0  # This is the running task's depth in its tree.
        self.ceiling = 0  # From this depth on, no task runs in place on this thread's stack.


class Crew:
    def __init__(
        self,
        settings: _config.PoolSettings,
        fifo: bool,
        daemon: bool,
        handler: Callable[[Work, BaseException], object] | None,
    ) -> None:
        self.pool = runtime.new_pool(settings)
        self.handler = handler
        self.aborted = False
        self.submissions = Lane(self)  # These come from threads that are not workers.
        self.unseen: WeakSet[Unseen] = WeakSet()
        self.mutex = unpatched.Mutex()  # It guards `unseen`, `_past_steals` and `_lanes`.
        self._fifo = fifo
        self._daemon = daemon
        self._lanes: dict[Host, Lane] = {}  # It is replaced, and never changed in place.
        self._past_steals = 0
        self._closing = False
        self._vacancy = [True]  # It holds an item while there is no standby.
        self._workers: dict[Task, None] = {}

    @property
    @atomic
    def steals(self) -> int:
        with self.mutex:
            return self._past_steals + sum([lane.steals for lane in self._lanes.values()])

    @atomic
    def post_standby(self) -> None:
        try:
            self._vacancy.pop()
        except IndexError:
            return
        try:
            self._start(self._work)
        except BaseException:
            self._declare_vacancy()
            raise

    def hand_over(self, task: Work, depth: int) -> None:
        """Have a new worker, with a fresh stack, run a task that the caller will wait for."""
        task._fj_depth = depth
        # Depth alone may come from a long line of tasks that forked and then ended.
        if depth >= _DEEPEST and len(self._workers) >= _DEEPEST // _DEEPEST_IN_PLACE:
            task._fj_withdraw(RecursionError(f"fork/join tasks are nested over {_DEEPEST} deep"))
        else:
            self._start(self._work_on, task)

    def _start(self, fn: Callable[..., None], *args: object) -> None:
        _, task = prepare(fn, args, None, None)
        task.daemon = self._daemon
        try:
            self._workers[task] = None
            spawn(task, self.pool)
        except BaseException:
            self._workers.pop(task, None)
            raise
        self.pool.wake_idle_carrier()

    def _declare_vacancy(self) -> None:
        self._vacancy.append(True)
        for lane in (self.submissions, *self._lanes.values()):
            lane.uncovered = True

    # These run on a worker.

    def _become_worker(self) -> Worker:
        carrier = current_host()
        worker = Worker(self._lanes.get(carrier) or self._add_lane(carrier))
        carrier.task.thread._vthreads_worker = worker  # type: ignore[union-attr]
        return worker

    @atomic
    def _add_lane(self, carrier: Host) -> Lane:
        lane = Lane(self)
        with self.mutex:
            lanes = {carrier: lane}
            for other, its_lane in self._lanes.items():
                if other.gone and not its_lane.queue:  # It was a spare, and has retired.
                    self._past_steals += its_lane.steals
                else:
                    lanes[other] = its_lane
            self._lanes = lanes
        return lane

    def _work(self) -> None:
        me = current_task()
        carrier = carrier_of(me)
        assert carrier is not None
        try:
            worker = self._become_worker()
            self._declare_vacancy()
            while (task := self._next(worker.lane)) is not None:
                self._cover_the_rest()
                self._run(task, worker, me)
                task = None
                me.withdraw_interrupt()  # An interrupt for that task must not reach the next.
                if isinstance(carrier, Carrier) and carrier.is_shared and self._cover_the_rest():
                    return  # The carrier can run its other threads, and the standby takes over.
        finally:
            self._retire(me)

    def _work_on(self, task: Work) -> None:
        me = current_task()
        try:
            self._run(task, self._become_worker(), me)
        finally:
            self._retire(me)

    def _retire(self, me: Task) -> None:
        self._workers.pop(me, None)
        if self._closing and not self._workers:
            self.pool.close()

    def _run(self, task: Work, worker: Worker, me: Task) -> None:
        if self.aborted:
            task._fj_withdraw(Interrupted())
        else:
            # Dumps and reports of stalls name this as what the worker is doing.
            me.target = task.compute
            worker.depth = task._fj_depth
            worker.ceiling = worker.depth + _DEEPEST_IN_PLACE
            task._fj_execute(worker)

    def _cover_the_rest(self) -> bool:
        """See that any queued task has a standby. Return False if none can be started."""
        if self._vacancy and (
            self.submissions.queue or any(lane.queue for lane in self._lanes.values())
        ):
            try:
                self.post_standby()
            except RuntimeError:
                return False
        return True

    def _next(self, own: Lane) -> Work | None:
        task = _take(own.queue.popleft if self._fifo else own.queue.pop) if own.queue else None
        if task is not None:
            return task
        for lane in self._lanes.values():
            if lane.queue and (task := _take(lane.queue.popleft)) is not None:
                own.steals += lane is not own
                return task
        return _take(self.submissions.queue.popleft)

    # Any thread calls these.

    def employs(self, thread: Task) -> bool:
        return thread in self._workers

    def close_when_idle(self) -> None:
        self._closing = True
        if not self._workers:
            self.pool.close()

    def report_unseen(self) -> None:
        for failure in self._unseen_failures():
            failure.report()

    @atomic
    def _unseen_failures(self) -> list[Unseen]:
        with self.mutex:
            return list(self.unseen)

    @atomic
    def abort(self) -> None:
        """Interrupt the running tasks; fail their forks, and every task that has not started."""
        self.aborted = True
        for lane in self._lanes.values():
            lane.uncovered = True
        for worker in self._workers.copy():
            worker.interrupt()

    def wait_until_idle(self) -> None:
        while workers := self._workers.copy():
            for worker in workers:
                join(worker)
                self._workers.pop(worker, None)  # One that a fork has left behind stays listed.


def _take(pop: Callable[[], Work]) -> Work | None:
    """The next task that nobody has begun, or None."""
    try:
        while not (task := pop())._fj_ticket:
            pass
    except IndexError:
        return None
    return task
