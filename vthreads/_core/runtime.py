"""The runtime: what all pools share, started with the first virtual thread and reset by fork."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import greenlet

from vthreads import _config
from vthreads._core import collector, notices, pins
from vthreads._core.carrier import Carrier, errands
from vthreads._core.host import Host, hosts
from vthreads._core.idents import Idents
from vthreads._core.monitor import Monitor
from vthreads._core.pool import Pool, tasks_on
from vthreads._core.task import Task
from vthreads._os import capi, frames, native, thread_state

_HALTING_MILLISECONDS = 1000


def _waiting_for_a_carrier() -> Iterator[None]:
    yield


_UNSTARTED: Any = _waiting_for_a_carrier()  # lends its frame to threads that have none yet


class Runtime:
    def __init__(self) -> None:
        # Set by the layers above.
        self.on_start: list[Callable[[], object]] = []
        self.collect: Callable[[int], int] = native.collect
        self.wait_for_threads: Callable[[], object] = int
        self.lost_idents: set[int | None] = set()  # of the threads that forks have left behind
        self._left_behind: list[object] = []
        self.idents = Idents(lambda: (task.ident for task in self.tasks()))
        self._reset()

    def _reset(self) -> None:
        self.pid = os.getpid()
        self.monitor = Monitor(self)
        self.default: Pool | None = None
        self.pools: tuple[Pool, ...] = ()
        self.max_threads = 0
        self.past_counts: Counter[str] = Counter()  # of the pools that have ended
        self._started = False
        self._mutex = native.Mutex()  # guards all of the above

    def default_pool(self) -> Pool:
        with self._mutex:
            if self.default is None:
                self.default = self.new_pool(_config.pool_settings())
            return self.default

    def new_pool(self, settings: _config.PoolSettings) -> Pool:
        with self._mutex:
            if not self._started:
                self._start()
            pool = Pool(self, settings)
            self.pools += (pool,)
            pool.start()
            self.set_limit(self.max_threads)
            return pool

    def _start(self) -> None:
        self.max_threads = _config.setting("max_threads")
        # After an OS thread ends, greenlet may search the heap for a last reference to its hub, and
        # free that if it finds none. If another thread drops it meanwhile, it is freed twice.
        greenlet.enable_optional_cleanup(False)  # type: ignore[attr-defined]
        for hook in self.on_start:
            hook()
        probed = native.Signal()
        native.start_thread(self._probe_then_collect, (probed,))
        probed.wait()
        thread_state.layout()
        native.start_thread(self.monitor.run, ())
        self._started = True

    def _probe_then_collect(self, probed: native.Signal) -> None:
        try:
            thread_state.layout()
        finally:
            probed.send()
        collector.run(self.collect)

    def forget(self, pool: Pool) -> None:
        with self._mutex:
            if pool in self.pools:
                self.past_counts = self.past_counts + pool.counts
            self.pools = tuple(other for other in self.pools if other is not pool)

    def set_limit(self, max_threads: int) -> None:
        with self._mutex:
            self.max_threads = max_threads
            rosters = sum(len(pool.regular) for pool in self.pools)
            for pool in self.pools:
                # Half of the limit is shared out, so the rosters are summed only when near it.
                crowded = pool.closed or self.thread_count() > max_threads // 2
                pool.quota = 0 if crowded else max_threads // (2 * rosters)

    def check_room(self) -> None:
        count = self.thread_count()
        if count >= self.max_threads:
            raise RuntimeError(
                f"can't start new thread: {count} virtual threads are alive and max_threads is"
                f" {self.max_threads}; raise it with configure() or VTHREADS_MAX_THREADS."
            )
        if count >= self.max_threads // 2:
            for pool in self.pools:
                pool.quota = 0

    def thread_count(self) -> int:
        return sum(len(carrier.roster) for pool in self.pools for carrier in pool.regular)

    def carriers(self) -> list[Carrier]:
        return [carrier for pool in self.pools for carrier in pool.carriers]

    def tasks(self) -> list[Task]:
        """Every virtual thread that has not ended."""
        return tasks_on(carrier for pool in self.pools for carrier in pool.regular)

    def frames(self, running: dict[int, FrameType]) -> dict[int, FrameType]:
        """Each thread's innermost frame by ident, given those of the OS threads."""
        found = {}
        for task in self.tasks():
            frame = getattr(getattr(task, "greenlet", None), "gr_frame", None)
            found[task.ident] = frame or _UNSTARTED.gi_frame
        for os_ident, frame in running.items():
            host = hosts.get(os_ident)
            found[os_ident if host is None else host.task.ident] = frame
        return found

    def hold_frames(self, phase: str, info: object) -> None:
        """A `gc` callback: keep alive what parked frames use, which the collector cannot see."""
        frames.holds.clear()
        if phase == "start":
            held: dict[int, object] = {}
            frames.holds.append(held)
            mounted = [task for task in self.tasks() if task.carrier]
            with capi.world_stopped():
                parked = (task.greenlet.gr_frame for task in mounted if hasattr(task, "greenlet"))
                # A running thread may park before the collection starts.
                running = (each.tripwire.frame() for each in self.carriers() if each.tripwire)
                held.update(frames.uncounted(itertools.chain(parked, running)))

    def find(self, ident: int) -> Task | None:
        for pool in self.pools:
            for carrier in pool.regular:
                task = carrier.roster.get(ident)
                if task is not None:
                    return task
        return None

    def after_fork(self) -> Task:
        """In a child: leave every other thread behind, and return the one that forked.

        That one is now a platform thread, and the main one. Parked greenlets are kept, since
        freeing one would run the rest of its code.
        """
        ident = native.get_ident()
        survivor = hosts[ident]
        self._left_behind.append((self.pools, dict(hosts)))
        for pool in self.pools:
            pool.closed, pool.quota = True, 0
        for carrier in self.carriers():
            carrier.dead = carrier.sleeping = True
            carrier.watches.poller.bell.close()
            carrier.watches.poller.close()
        task = survivor.task
        for other in (*self.tasks(), *(host.task for host in hosts.values())):
            if other is not task:
                other.done = True
                self.lost_idents.add(other.ident)
        for host in hosts.values():
            host.dead = True
        hosts.clear()
        if task.virtual:
            del task.roster
            survivor = Host(task)
        survivor.dead = False
        hosts[ident] = survivor
        collector.after_fork()
        notices.after_fork()
        pins.places.clear()
        errands.clear()
        self.idents.after_fork()
        self._reset()
        return task

    def freeze(self) -> None:
        """At exit: stop daemon threads, each at its next switch or tripwire."""
        self.monitor.report_open_pins()
        notices.flush()
        carriers = self.carriers()
        for pool in self.pools:
            pool.closed, pool.quota = True, 0
        for carrier in carriers:
            carrier.frozen, carrier.hub_due = True, 0.0
            carrier.rouse()
        for _ in range(_HALTING_MILLISECONDS):
            if all(carrier.halted or carrier.pinned or carrier.dead for carrier in carriers):
                break
            native.sleep(0.001)
        capi.incref(self)  # freeing a parked greenlet would run the rest of its code

    def end_forked_process(self, task: Task) -> NoReturn:
        """The thread that forked has ended in the child, which ends with its other threads."""
        task.finish()
        self.wait_for_threads()
        os._exit(0)


runtime = Runtime()
next_ident = runtime.idents.next


def number_of(ident: int) -> int:
    """What people are shown in place of a virtual thread's ident, which is a long address."""
    return runtime.idents.number_of(ident) or ident
