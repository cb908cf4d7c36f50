"""A carrier: an OS thread that runs virtual threads, each on a greenlet.

A greenlet cannot change OS thread, so a task gets one when it first mounts, and only unstarted
tasks can be stolen. Greenlets are reused, because a new one costs thirty switches.

A parking task switches straight to the next one. The carrier's own greenlet, the hub, gets a turn
when nothing is ready or `hub_due` has passed: it fires timers, polls, shares the time between the
three queues, and sleeps. New greenlets start from the hub alone, since a greenlet inherits the
stack depth of the one that starts it.

An entry in `ready` is only a hint. A task may be there twice, or have moved on or ended.
"""

from collections import deque
from collections.abc import Callable
from contextvars import Context
from itertools import repeat
from threading import get_native_id
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from greenlet import getcurrent, greenlet

from vthreads._core import collector
from vthreads._core.host import Host, hosts
from vthreads._core.task import Task
from vthreads._core.timers import Timers
from vthreads._core.waiter import Waiter
from vthreads._core.watches import Watches
from vthreads._os import native
from vthreads._os.frames import hold_own, holds
from vthreads._os.sections import atomic_step
from vthreads._os.thread_state import ThreadState

if TYPE_CHECKING:
    from vthreads._core.pool import Pool

_ROUND = 0.0005  # the longest that short turns can keep timers and descriptors waiting
_LIGHT_SLEEP = 0.005  # a carrier idle for longer lets the monitor sleep too
_IDLE_WORKERS = 256

errands: dict[int, list[Callable[[], object]]] = {}  # by ident: calls to make when it next mounts


@atomic_step
def _run_errands(task: Task) -> None:
    for errand in errands.pop(task.ident, ()):
        errand()


class Carrier(Host):
    __slots__ = (
        "answered_at",
        "dozing",
        "fresh",
        "frozen",
        "halted",
        "hub",
        "hub_due",
        "idle_task",
        "idle_workers",
        "mounted_at",
        "name",
        "native_id",
        "marks",
        "pinned",
        "pool",
        "preempted",
        "roster",
        "sent_on",
        "started",
        "state",
        "timers",
        "tripwire",
        "watches",
        "yielded",
    )

    @atomic_step
    def __init__(self, pool: "Pool", name: str) -> None:
        self.idle_task = Task(None, None, (), None, True, 0)  # current while the hub runs
        super().__init__(self.idle_task)
        self.pool = pool
        self.name = name
        self.switches = True
        self.parks = 1
        self.watches = Watches()
        self.timers = Timers()
        self.idle_workers: list[greenlet] = []
        self.preempted: deque[Task] = deque()
        self.yielded: deque[Task] = deque()  # ready after the next poll, behind those it wakes
        self.started = 0  # tasks that have mounted here and not ended
        self.hub_due = 0.0
        self.sent_on = -1  # the socket that the running task has just written to
        # Any thread adds to these. Thieves take from the right of `fresh`.
        self.ready = deque()
        self.fresh: deque[Task] = deque()
        self.roster: dict[int, Task] = {}  # live tasks that were submitted here, by ident
        self.sleeping = False  # set by the carrier; cleared by it or by whoever rouses it
        # The monitor reads these, and owns `pinned`.
        self.dozing = False
        self.mounted_at = self.answered_at = monotonic()
        self.pinned = False
        self.tripwire: Any = None
        self.native_id = get_native_id()  # its own, once it runs
        self.frozen = self.halted = False  # asked to stop, at exit; and has

    @atomic_step
    def rouse(self) -> bool:
        if self.dead:
            return False
        self.sleeping = False
        self.watches.poller.bell.ring()
        return True

    @atomic_step
    def halt(self) -> NoReturn:
        """Never want the GIL again. During exit that ends an OS thread, which a greenlet's stack
        does not survive."""
        self.halted = True
        while True:
            native.sleep(3600)

    # On a task's greenlet.

    @atomic_step
    def block(self, waiter: Waiter | None, deadline: float | None) -> None:
        """Unmount the current task until a nudge, or until `deadline`."""
        task = self.task
        task.greenlet = current = getcurrent()  # which may be one of the user's own
        if deadline is not None:
            self.timers.add(deadline, waiter)  # type: ignore[arg-type]
        if current is self.hub:
            return self._block_hub()
        a, b, c, d, e = self.marks
        saved = self.state.take() if a or b or c or d or e else None
        if holds:
            hold_own()
        now = task.since = self.mounted_at = monotonic()
        try:
            # `task` changes before the switch, since a finalizer may run on arrival.
            if now < self.hub_due and self.ready:
                self.task = successor = self.ready.popleft()
                successor.greenlet.switch()
            elif now < self.hub_due and self.fresh and self.idle_workers:
                worker = self.idle_workers.pop()
                self.task = self.idle_task
                worker.switch()
            else:
                self.task = self.idle_task
                self.hub.switch()
        finally:
            self.task = task
            if saved is not None:
                self.state.put(saved)
            if errands:
                _run_errands(task)

    @atomic_step
    def yield_now(self, queue: deque[Task] | None = None) -> None:
        """Let the ready tasks go first; with `yielded` as the queue, every other kind too."""
        task, ready = self.task, self.ready
        if queue is None:
            queue = self.yielded if self.fresh or self.preempted else ready
        queue.append(task)
        a, b, c, d, e = self.marks
        now = self.mounted_at = monotonic()
        if now >= self.hub_due or not ready or a or b or c or d or e or holds:
            return self.block(None, None)
        task.greenlet = getcurrent()  # the plain case of `block`, inlined: a fifth of a switch
        try:
            self.task = successor = ready.popleft()
            successor.greenlet.switch()
        except BaseException:  # thrown into a greenlet of the user's own
            self.task = task
            raise
        if errands:
            _run_errands(task)

    def _work(self) -> None:
        """The body of every greenlet: run one unstarted task after another."""
        worker = getcurrent()  # this reference also saves a parked task from `GreenletExit`
        fresh, hub = self.fresh, self.hub
        while True:
            try:
                task = fresh.popleft()
            except IndexError:  # stolen
                pass
            else:
                self.task = task
                task.carrier = self
                self.started += 1
                try:
                    value = task.fn(*task.args)
                    if value is not None:
                        task.thread._value = value
                        value = None
                except BaseException as error:
                    task.thread._fail(error)
                # Finalizers run here, and may block, so the task is still mounted and alive.
                task.fn = task.args = worker.gr_context = None
                if any(self.marks):
                    self.state.clear()
                task.thread = None
                if any(self.marks):  # the result's finalizer has left some more
                    self.state.clear()
                if self.dead:
                    self.pool.end_forked_process(task)
                task.greenlet = hub
                self.task = self.idle_task
                del task.roster[task.ident]
                task.done = True
                if task.joiners:
                    task.finish()
                self.started -= 1
                now = self.mounted_at = monotonic()
                if now >= self.hub_due:
                    pass
                elif fresh:
                    continue
                elif self.ready and len(self.idle_workers) < _IDLE_WORKERS:
                    self.idle_workers.append(worker)
                    self._resume(self.ready.popleft())
                    if self.dead:
                        return
                    continue
            if len(self.idle_workers) >= _IDLE_WORKERS:
                return
            self.idle_workers.append(worker)
            hub.switch()
            if self.dead:
                return

    # On the hub.

    @atomic_step
    def run(self) -> None:
        self.hub = self.idle_task.greenlet = getcurrent()
        self.state = ThreadState()
        self.marks = self.state.marks
        self.idle_task.ident = ident = native.get_ident()
        self.native_id = get_native_id()
        hosts[ident] = self
        self.pool.on_start(self)
        try:
            self._schedule()
        finally:
            self.dead = self.sleeping = True
            while self.idle_workers:
                self.idle_workers.pop().switch()
            self.tripwire.close()
            self.watches.poller.close()
            del hosts[ident]
            self.pool.on_end(self)

    @atomic_step
    def _resume(self, task: Task) -> None:
        self.task = task
        task.greenlet.switch()

    @atomic_step
    def _block_hub(self) -> None:
        """Run the others for a turn, from inside a finalizer that has to wait.

        Without the GIL, an object that another OS thread lets go is freed by the one that made it,
        between any two instructions.
        """
        task, sleeping, self.dozing = self.task, self.sleeping, False
        self.pool.monitor.wake()
        self.started += 1
        try:
            self._schedule(1)
        finally:
            self.started -= 1
            self.task = task
            if sleeping:  # what was interrupted may be about to sleep, on grounds now out of date
                self.rouse()

    @atomic_step
    def _schedule(self, turns: int | None = None) -> None:
        ready, fresh, preempted = self.ready, self.fresh, self.preempted
        timers, watches, yielded = self.timers, self.watches, self.yielded
        poll_due = fresh_due = fresh_until = preempted_due = 0.0
        for _ in repeat(None) if turns is None else range(turns):
            self.task = self.idle_task
            if self.frozen:
                self.halt()
            now = self.mounted_at = monotonic()
            next_timer = timers.fire(now, ready) if timers.heap else None
            if not (ready or fresh or preempted or yielded):
                if not self._idle(None if next_timer is None else next_timer - now):
                    return
                poll_due = monotonic() + _ROUND
                continue
            if now >= poll_due or (yielded and not (ready or fresh or preempted)):
                poll_due = now + _ROUND
                if watches.table:
                    watches.deliver(watches.poller.poll(0))
                ready.extend(yielded)
                yielded.clear()
                while collector.behind:
                    native.sleep(0.002)
            self.hub_due = poll_due

            # Woken tasks go first, but each of the other queues is owed turns.
            if fresh and (not ready or now < fresh_until or now >= fresh_due):
                if not preempted or now < preempted_due:
                    if now >= fresh_due:
                        fresh_until, fresh_due = now + _ROUND, now + 2 * _ROUND
                    if ready:
                        self.hub_due = 0.0
                    (
                        self.idle_workers.pop() if self.idle_workers else greenlet(self._work)
                    ).switch()
                    continue
            elif ready and (not preempted or now < preempted_due):
                self._resume(ready.popleft())
                continue
            if not preempted:  # a thief has emptied `fresh` meanwhile
                continue
            self._resume(preempted.popleft())
            ended = monotonic()
            preempted_due = ended + min(max(ended - now, _ROUND), self.pool.settings.time_slice)

    @atomic_step
    def _idle(self, timeout: float | None) -> bool:
        """Steal, or sleep until there is work. Return False to retire."""
        pool, watches = self.pool, self.watches
        self.sleeping = True
        # Whoever adds work checks `sleeping` afterwards, so one of us sees the other.
        if not (self.ready or self.fresh or pool.steal(self)):
            brief = timeout is not None and timeout < 2 * _LIGHT_SLEEP
            reports = watches.poller.poll(timeout if brief else _LIGHT_SLEEP)
            if not reports and not brief and self.sleeping:
                if not self._doze(None if timeout is None else timeout - _LIGHT_SLEEP):
                    return False
                reports = watches.poller.poll(0)
            self.sleeping = False  # or each of these wake-ups would ring our own bell
            watches.deliver(reports)
        self.sleeping = False
        return True

    @atomic_step
    def _doze(self, timeout: float | None) -> bool:
        pool = self.pool
        if not self.started:
            timeout = pool.patience(self)
            if timeout is not None and timeout <= 0:
                return False
        self.dozing = True
        self.watches.poller.doze(timeout)
        self.dozing = False
        if pool.monitor.asleep:
            pool.monitor.wake()
        return True


@atomic_step
def use_context(context: Context) -> None:
    """Make `context` the current virtual thread's, without the C stack that `Context.run` takes."""
    getcurrent().gr_context = context
