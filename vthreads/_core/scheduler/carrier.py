"""A carrier: an OS thread that runs virtual threads, each on a greenlet.

A greenlet cannot change OS thread, so a task gets one when it first mounts, and only unstarted
tasks can be stolen. These greenlets, the workers, are reused: a new one costs thirty switches.

A parking task switches straight to the next one. The carrier's own greenlet, the hub, gets a turn
when nothing is ready or `hub_due` has passed. It fires timers, polls, shares the time between the
run queues, and sleeps. New greenlets start from the hub alone, since a greenlet inherits the stack
depth of the one that starts it.

A carrier's life is one atomic section, which it leaves only to run a task's own code.
"""

import enum
from collections import deque
from collections.abc import Callable
from contextvars import Context
from itertools import repeat
from typing import Protocol

from greenlet import getcurrent, greenlet

from vthreads._config import PoolSettings
from vthreads._core import lifecycle, notices, spin_wait
from vthreads._core.current import hosts, whole_life
from vthreads._core.monitor import collector
from vthreads._core.monitor.standby import standby
from vthreads._core.notices import RETRY_PAUSE
from vthreads._core.scheduler import ending, finalizers, memory
from vthreads._core.scheduler.delays import Delays
from vthreads._core.scheduler.locality import Locality
from vthreads._core.scheduler.reactor import Reactor
from vthreads._core.scheduler.run_queues import PREEMPTED, READY, UNSTARTED, Preempted, RunQueues
from vthreads._core.scheduler.timers import Timers
from vthreads._core.task import ACTIVE, DONE, DOZING, GONE, HALTED, STARTED, Host, Task, Wait
from vthreads._cpython import gc_heads, gc_state, merge_queues
from vthreads._cpython.fast_wrappers import DECLINED
from vthreads._cpython.preemption_requests import PreemptionRequest
from vthreads._cpython.sections import INSIDE, atomic_step, call_out
from vthreads._cpython.thread_state import MovableState
from vthreads._os import floating_point, unpatched
from vthreads._os.unpatched import get_ident, get_native_id, monotonic

# A carrier that is idle for longer dozes, and lets the monitor sleep too. Dozing at once would
# double the processor time of requests that come one by one.
_LIGHT_SLEEP = 0.005
_IDLE_WORKERS = 256  # So many greenlets are kept for reuse.

# This ends a brief task and mounts the next, as `_work` does. It gives that task, or `DECLINED`.
chain_in_c: Callable[[greenlet], Task] | None = None

_SHARES_MODE = floating_point.IS_SHARED_BY_GREENLETS
_is_collecting = gc_state.in_progress
_calls_on_mount: dict[Task, list[Callable[[], object]]] = {}


class PoolState(enum.Enum):
    """OPEN ──close──► CLOSED; either ──the process exits──► EXITING

    A closed pool takes no more tasks, and each of its carriers ends once its tasks have. The
    carriers of an exiting pool halt at their next switch.
    """

    OPEN = "open"
    CLOSED = "closed"
    EXITING = "exiting"


class CarrierPool(Protocol):
    """What a carrier needs from the pool that it belongs to."""

    state: PoolState
    settings: PoolSettings
    regular: tuple["Carrier", ...]

    def count(self, event: str, times: int = 1) -> None: ...

    def on_start(self, carrier: "Carrier") -> None: ...

    def on_end(self, carrier: "Carrier") -> None: ...

    def steal(self, thief: "Carrier") -> bool: ...

    def spread(self, carrier: "Carrier") -> None: ...

    def idle_timeout(self, carrier: "Carrier") -> float | None: ...


class Carrier(Host):
    __slots__ = (
        "_bound_work",
        "_locality",
        "answered_at",
        "delays",
        "finalizers_due",
        "hub",
        "merge_queue",
        "hub_due",
        "idle_task",
        "idle_workers",
        "keeps_children",
        "mounted_at",
        "name",
        "native_id",
        "pinned",
        "pool",
        "queues",
        "reactor",
        "registry",
        "reserve",
        "started",
        "thread_state",
        "timers",
        "top_of_stack",
        "preemption_request",
    )

    def __init__(self, pool: CarrierPool, name: str) -> None:
        self.idle_task = Task.of_platform(0)  # This is the current task while the hub runs.
        self.queues = RunQueues()
        super().__init__(self.idle_task, self.queues.ready, True)
        self.pool = pool
        self.name = name
        self.registry: dict[int, Task] = {}  # Any thread adds the tasks that it spawns here.
        # The carrier owns these.
        self.reactor = Reactor()
        self.timers = Timers()
        self.delays = Delays()
        self.reserve: memory.Reserve | None = None  # It is there once memory has a limit.
        self._bound_work = self._work  # Each greenlet would otherwise keep a method object.
        self.idle_workers: list[greenlet] = []
        self.started = 0  # It counts the tasks that have mounted here and not ended.
        self.hub_due = self.finalizers_due = 0.0
        self.merge_queue: merge_queues.MergeQueue | None = None  # It is there without the GIL.
        self._locality = Locality() if pool.settings.parallelism > 1 else None
        self.keeps_children = self._locality is None  # See `placement.py`.
        self.native_id = get_native_id()  # This becomes the carrier's own once it runs.
        # The monitor reads these, and owns `pinned`.
        self.mounted_at = self.answered_at = monotonic()
        self.preemption_request: PreemptionRequest | None = None
        self.pinned = False

    @property
    def ident(self) -> int:
        """Its OS thread's, or 0 before that has begun."""
        return self.idle_task.ident

    @property
    def is_idle(self) -> bool:
        """Whether no task is mounted."""
        return self.task is self.idle_task

    @property
    def is_asleep(self) -> bool:
        return self.sleeping

    @property
    def is_shared(self) -> bool:
        """Whether more than one task has started here and not ended."""
        return self.started > 1

    def has_urgent_work(self, now: float) -> bool:
        """From any thread: whether a task may want a turn, other than to go on computing."""
        queues, is_due = self.queues, any(due <= now for due, _ in self.timers.heap[:1])
        has_tasks = queues.ready or queues.unstarted or queues.yielded or queues.preempted.awaited
        return bool(has_tasks or is_due or self.timers.passing or self.reactor.table)

    def wake(self) -> bool:
        if self.state is GONE:
            return False
        self.sleeping = False
        self.reactor.poller.bell.ring()
        return True

    def is_free_for(self, waker: Host) -> bool:
        # A waker on this very carrier is probably about to wait for the result.
        return (self.is_idle or self is waker) and not (self.ready or self.queues.preempted)

    def boost(self, task: Task) -> None:
        self.queues.preempted.boost(task)

    def halt_if_exiting(self) -> None:
        """Never want the GIL again. During exit that would end the OS thread, and a greenlet's
        stack does not survive that."""
        while self.pool.state is PoolState.EXITING:
            self.state = HALTED
            unpatched.sleep(3600)

    # These run on a task's greenlet.

    def block(self, waiter: Wait | None, deadline: float | None) -> None:
        task = self.task
        task.greenlet = current = getcurrent()  # It may be one of the user's own.
        if deadline is not None and waiter is not None:
            self.timers.add(deadline, waiter)
        if current is self.hub:
            return self._block_hub()
        on_resume = put_mode_back = None
        if _is_collecting:
            try:
                on_resume = collector.before_switch(task, self.top_of_stack)
            except OSError:
                return unpatched.sleep(RETRY_PAUSE)  # The caller will look again.
        thread_state = self.thread_state
        profiled, traced, has_generator_hooks, has_dictionary, has_locals = thread_state.in_use
        saved = None
        if has_dictionary or has_locals:
            task.dictionary, task.sentinel = thread_state.storage()
            saved = thread_state.take()
        elif profiled or traced or has_generator_hooks:
            saved = thread_state.take()
        section = thread_state.section[0]
        now = task.since = self.mounted_at = monotonic()
        try:
            if _SHARES_MODE:
                put_mode_back = floating_point.set_aside()
            # `self.task` changes before the switch, since a finalizer may run on arrival.
            if now < self.hub_due and self.ready:
                self.task = self.ready.popleft()
                successor = self.task.greenlet
            elif now < self.hub_due and self.idle_workers and self.queues.unstarted:
                self.task, successor = self.idle_task, self.idle_workers.pop()
            else:
                self.task, successor = self.idle_task, self.hub
            if task.shadow is not None:
                task.shadow.unmount(self.task)
            successor.switch()
        finally:
            self.task = task
            thread_state.section[0] = section
            if task.shadow is not None:
                task.shadow.mount()
            if put_mode_back is not None:
                put_mode_back()
            if on_resume is not None:
                on_resume()
            if saved is not None:
                thread_state.put(saved)
            if _calls_on_mount:
                make_calls_on_mount(task)

    def yield_now(self) -> None:
        queues = self.queues
        others_wait = queues.unstarted or queues.preempted
        (queues.yielded if others_wait else queues.ready).append(self.task)
        self.block(None, None)

    def yield_to(self, queue: deque[Task] | Preempted) -> None:
        """Unmount the current task into one of the run queues."""
        queue.append(self.task)
        self.block(None, None)

    @atomic_step
    def _work(self) -> None:
        """The body of every greenlet but the hub: run one unstarted task after another.

        Tasks are called from this very frame, as one more would cost every parked thread memory.
        """
        worker = getcurrent()  # This reference also saves a parked task from `GreenletExit`.
        state = self.thread_state
        profiled, traced = state.in_use[:2]
        while True:
            if (task := self._mount_unstarted()) is not None:
                chain = chain_in_c if self.keeps_children else None
                try:
                    state.section[0] = 0
                    while True:
                        if (value := task.fn(*task.args)) is not None:  # type: ignore[misc]
                            task.thread._vthreads_value = value  # type: ignore[union-attr]
                            value = None
                        if chain is None or (following := chain(worker)) is DECLINED:
                            break
                        task = following
                    if profiled or traced:
                        state.suspend_hooks()
                    state.section[0] = INSIDE
                except BaseException as error:
                    if profiled or traced:
                        state.suspend_hooks()
                    state.section[0] = INSIDE
                    ending.report_failure(task, error)
                ending.release_all(task, self, worker, state)
                if self._unmount_ended(task):
                    continue
            if not self._await_work(worker):
                return

    def _mount_unstarted(self) -> Task | None:
        if self._locality is not None:
            self._keep_children(self._locality.before_start())
        try:
            task = self.task = self.queues.unstarted.popleft()
        except IndexError:  # It has been stolen.
            return None
        task.carrier = self
        task.state = STARTED
        self.started += 1
        if self.reserve is not None:
            self.reserve.refill()
        return task

    def _unmount_ended(self, task: Task) -> bool:
        """Return whether the same greenlet should go straight on to another unstarted task."""
        has_parked = hasattr(task, "greenlet")
        if _calls_on_mount:
            _calls_on_mount.pop(task, None)
        task.greenlet = self.hub  # A stale entry in `ready` must lead somewhere harmless.
        self.task = self.idle_task
        del task.registry[task.ident]
        task.state = DONE
        if task.joiners:
            task.wake_joiners()
        self.started -= 1
        if self.reserve is not None:
            self.reserve.make_room()
        began, self.mounted_at = self.mounted_at, monotonic()
        if self._locality is not None and not has_parked:
            self._keep_children(self._locality.after_only_turn(self.mounted_at - began))
        if self.mounted_at >= self.hub_due or (has_parked and self.ready):
            return False
        return bool(self.queues.unstarted)

    def _await_work(self, worker: greenlet) -> bool:
        """Switch away until there is an unstarted task. Return False if `worker` should end."""
        if len(self.idle_workers) >= _IDLE_WORKERS:
            return False
        self.idle_workers.append(worker)
        if self.ready and self.mounted_at < self.hub_due:
            self._resume(self.ready.popleft())
        else:
            self.hub.switch()
        return self.state is not GONE

    def _keep_children(self, keeps: bool) -> None:
        has_kept, self.keeps_children = self.keeps_children, keeps
        if has_kept and not keeps:
            self.pool.spread(self)

    # These run on the hub.

    @whole_life
    def run(self) -> None:
        self.merge_queue = merge_queues.by_section.pop(get_ident(), None)
        self.hub = self.idle_task.greenlet = getcurrent()
        self.thread_state = MovableState()
        floating_point.restore_usual()
        self.top_of_stack = gc_heads.stack_pointer()
        self.idle_task.ident = ident = get_ident()
        self.native_id = get_native_id()
        hosts[ident] = self
        self.pool.on_start(self)
        try:
            lifecycle.carrier_start.run()
            notices.keep_running("carrier", self._serve)
        finally:
            self.state, self.sleeping = GONE, True
            while self.idle_workers:
                self.idle_workers.pop().switch()
            lifecycle.carrier_end.run()
            self.reactor.poller.close()
            del hosts[ident]
            self.pool.on_end(self)

    def _serve(self) -> None:
        while True:
            try:
                self._recover()
                return self._schedule()
            except MemoryError:
                unpatched.sleep(RETRY_PAUSE)

    def _recover(self) -> None:
        """A step that failed may have lost a wake-up, so have every task look again."""
        if self.started:
            for watching in self.reactor.table.values():
                for _, waiter in watching:
                    waiter.wake()
            tasks = [task for each in self.pool.regular for task in each.registry.copy().values()]
            self.ready.extend([task for task in tasks if task.carrier is self])

    def _start_worker(self) -> None:
        if self.idle_workers:
            self.idle_workers.pop().switch()
        elif self.reserve is None or memory.has_room_for_threads(0):
            greenlet(self._bound_work).switch()
        elif not (self.ready or self.queues.preempted):
            unpatched.sleep(RETRY_PAUSE)  # The new tasks stay queued until memory is back.

    def _start_finalizers(self, now: float) -> None:
        self.queues.unstarted.appendleft(finalizers.new_task())
        self.finalizers_due, self.hub_due = now + self.queues.round, 0.0
        locality, self._locality = self._locality, None  # This is no task of the program's.
        try:
            self._start_worker()
        finally:
            self._locality = locality

    def _resume(self, task: Task) -> None:
        self.task = task
        task.greenlet.switch()

    def _block_hub(self) -> None:
        """Run the others for a turn, from inside a finalizer that has to wait.

        Without the GIL, CPython frees a `__dict__` that was replaced between any two instructions.
        """
        if self.merge_queue:
            self.merge_queue.end_idle()
        task, sleeping, self.state = self.task, self.sleeping, ACTIVE
        standby.wake()
        self.started += 1
        try:
            self._schedule(1)
        finally:
            self.started -= 1
            self.task = task
            if sleeping:  # The hub was about to sleep, for reasons that may no longer hold.
                self.wake()

    def _schedule(self, turns: int | None = None) -> None:
        queues, timers, reactor = self.queues, self.timers, self.reactor
        ready, yielded, delays = queues.ready, queues.yielded, self.delays
        poll_due, now, merge_queue = 0.0, monotonic(), self.merge_queue
        for _ in repeat(None) if turns is None else range(turns):
            self.task = self.idle_task
            if self.pool.state is _EXITING:
                self.halt_if_exiting()
            if merge_queue and now >= self.finalizers_due and merge_queue.has_objects():
                self._start_finalizers(now)
            last_pass = now
            now = self.mounted_at = monotonic()
            if delays.watched:
                delays.settle(queues, last_pass)
            next_timer = timers.fire(now, ready) if timers.heap or timers.passing else None
            busy = ready or queues.unstarted or queues.preempted
            if not (busy or yielded):
                if not self._idle(None if next_timer is None else next_timer - now):
                    return
                now = monotonic()
                poll_due = now + queues.round
                continue
            if now >= poll_due or not busy:
                poll_due = now + queues.round
                if reactor.table:
                    reactor.deliver(reactor.poller.poll(0))
                ready.extend(yielded)
                yielded.clear()
            self.hub_due = poll_due
            if now >= delays.due:
                delays.pick(queues, last_pass, now)

            if self.reserve is not None and not self.reserve.make_room():
                raise MemoryError
            time_slice = self.pool.settings.time_slice
            turn = queues.next_turn(now, time_slice)
            if turn is READY:
                self.hub_due = min(poll_due, queues.end_of_woken_share())
                self._resume(ready.popleft())
            elif turn is UNSTARTED:
                if ready:
                    self.hub_due = 0.0
                self._start_worker()
            elif turn is PREEMPTED:
                task = queues.preempted.take()
                self._resume(task)
                queues.after_slice(task, now, monotonic(), time_slice)

    def _idle(self, timeout: float | None) -> bool:
        """Steal, or sleep until there is work. Return False to retire."""
        if spin_wait.as_carrier():
            return True
        reactor = self.reactor
        self.sleeping = True
        # Whoever adds work checks `sleeping` afterwards, so one of us sees the other.
        if not (self.ready or self.queues.unstarted or self.pool.steal(self)):
            brief = timeout is not None and timeout < 2 * _LIGHT_SLEEP
            reports = reactor.poller.poll(timeout if brief else _LIGHT_SLEEP)
            if not reports and not brief and self.sleeping:
                if not self._doze(None if timeout is None else timeout - _LIGHT_SLEEP):
                    return False
                reports = reactor.poller.poll(0)
            self.sleeping = False  # Otherwise each of these wake-ups would ring our own bell.
            reactor.deliver(reports)
        self.sleeping = False
        return True

    def _doze(self, timeout: float | None) -> bool:
        if not self.started:
            timeout = self.pool.idle_timeout(self)
            if timeout is not None and timeout <= 0:
                return False
        self.state = DOZING
        if self.merge_queue:
            self.merge_queue.idle(self.reactor.poller.doze, timeout)
        else:
            self.reactor.poller.doze(timeout)
        self.state = ACTIVE
        if standby.asleep:
            standby.wake()
        return True


_EXITING = PoolState.EXITING


def call_on_mount(task: Task, call: Callable[[], object]) -> None:
    """Have a started task make a call the next time that it mounts."""
    _calls_on_mount.setdefault(task, []).append(call)


def make_calls_on_mount(task: Task) -> None:
    for call in _calls_on_mount.pop(task, ()):
        call_out(call)


def use_context(context: Context) -> None:
    """Make `context` the current virtual thread's, without the C stack that `Context.run` takes."""
    getcurrent().gr_context = context


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _calls_on_mount.clear)
