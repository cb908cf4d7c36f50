"""The runtime: what all pools share. It starts with the first virtual thread; a fork resets it."""

import sys
from collections import Counter

import greenlet

from vthreads import _config
from vthreads._core import lifecycle, notices
from vthreads._core.current import hosts
from vthreads._core.idents import Idents
from vthreads._core.lifecycle import Stage
from vthreads._core.monitor import untracking
from vthreads._core.monitor.monitor import Monitor
from vthreads._core.platform_host import PlatformHost
from vthreads._core.scheduler.carrier import Carrier, PoolState
from vthreads._core.scheduler.pool import Pool, tasks_on
from vthreads._core.task import ACTIVE, GONE, HALTED, LEFT_BEHIND, Task
from vthreads._cpython import interpreter, preemption_requests, raw_memory, signals
from vthreads._cpython.sections import atomic
from vthreads._os import unpatched


class Runtime:
    def __init__(self) -> None:
        self.idents = Idents(lambda: (task.ident for task in self.tasks()))
        self._left_behind: list[object] = []
        self._reset()

    def _reset(self) -> None:
        self.monitor = Monitor(lambda: self.pools)
        self.default: Pool | None = None
        self.pools: tuple[Pool, ...] = ()
        self.max_threads = 0
        self.past_counts: Counter[str] = Counter()  # These are from the pools that have ended.
        self._started = False
        self._mutex = unpatched.Mutex()  # It guards all of the above.

    @atomic
    def default_pool(self) -> Pool:
        with self._mutex:
            if self.default is None:
                self.default = self.new_pool(_config.pool_settings())
            return self.default

    @atomic
    def new_pool(self, settings: _config.PoolSettings, kind: type[Pool] = Pool) -> Pool:
        with self._mutex:
            if not self._started:
                self._start()
            pool = kind(self, settings)
            self.pools += (pool,)
            pool.start()
            self.set_limit(self.max_threads)
            return pool

    def _start(self) -> None:
        self.max_threads = _config.setting("max_threads")
        # After an OS thread ends, greenlet may search the heap for a last reference to its hub, and
        # free that if it finds none. If another thread drops it meanwhile, it is freed twice.
        greenlet.enable_optional_cleanup(False)  # type: ignore[attr-defined]
        lifecycle.watch_process()
        lifecycle.first_thread.run()
        unpatched.start_and_wait(self.monitor.run, timeout=1.0)
        self._started = True

    def is_running(self, pool: Pool) -> bool:
        """Whether the pool still has a carrier in this process."""
        return pool in self.pools

    def forget(self, pool: Pool) -> None:
        with self._mutex:
            if pool in self.pools:
                self.past_counts = self.past_counts + pool.counts
            self.pools = tuple(other for other in self.pools if other is not pool)

    @atomic
    def set_limit(self, max_threads: int) -> None:
        with self._mutex:
            self.max_threads = max_threads
            registries = sum(len(pool.regular) for pool in self.pools)
            for pool in self.pools:
                # Each carrier may hold its share of half the limit before threads are counted.
                crowded = (
                    pool.closed or pool.has_memory_limit or self.thread_count() > max_threads // 2
                )
                pool.quota = 0 if crowded or pool.binds_tasks else max_threads // (2 * registries)

    @atomic
    def apply_memory_limit(self) -> None:
        for pool in self.pools:
            pool.apply_memory_limit()

    @atomic
    def apply_binding(self) -> None:
        with self._mutex:
            for pool in self.pools:
                pool.apply_binding()
            self.set_limit(self.max_threads)

    def untrack_parked_threads(self) -> None:
        """Call this before a collection that goes beyond the youngest generation."""
        if self.thread_count() > untracking.MANY_THREADS:
            untracking.untrack_young_waits()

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
        return sum(pool.thread_count() for pool in self.pools)

    def carriers(self) -> list[Carrier]:
        return [carrier for pool in self.pools for carrier in pool.carriers]

    def tasks(self) -> list[Task]:
        """Every virtual thread that has not ended."""
        return tasks_on([carrier for pool in self.pools for carrier in pool.regular])

    def find(self, ident: int) -> Task | None:
        for pool in self.pools:
            for carrier in pool.regular:
                task = carrier.registry.get(ident)
                if task is not None:
                    return task
        return None

    def after_fork(self) -> None:
        """In a child: leave every thread behind but the one that forked.

        That one is now a platform thread, and the main one. Parked greenlets are kept, since
        freeing one would run the rest of its code.
        """
        ident = unpatched.get_ident()
        survivor = hosts[ident]
        self._left_behind.append((self.pools, dict(hosts)))
        for pool in self.pools:
            pool.refuse_tasks(PoolState.CLOSED)
        for carrier in self.carriers():
            carrier.state, carrier.sleeping = GONE, True
            carrier.reactor.poller.bell.close()
            carrier.reactor.poller.close()
        task = survivor.task
        for other in (*self.tasks(), *(host.task for host in hosts.values())):
            if other is not task:
                other.state = LEFT_BEHIND
        for host in hosts.values():
            host.state = GONE
        hosts.clear()
        if task.virtual:
            task.virtual = False
            survivor = PlatformHost(task)
        survivor.state = ACTIVE
        hosts[ident] = survivor
        self.idents.after_fork()
        self._reset()

    def halt(self) -> None:
        """At exit: stop daemon threads, each at its next switch or preemption request."""
        self.monitor.report_open_stalls()
        notices.flush()
        carriers = self.carriers()
        for pool in self.pools:
            pool.refuse_tasks(PoolState.EXITING)
        for carrier in carriers:
            carrier.hub_due = 0.0
            carrier.wake()
        unpatched.sleep_until(lambda: all(c.state in (HALTED, GONE) or c.pinned for c in carriers))
        interpreter.keep_forever(self)  # Freeing a parked greenlet would run the rest of its code.


runtime = Runtime()
_config.listeners.append(runtime.apply_binding)
next_ident = runtime.idents.next


def number_of(ident: int) -> int:
    """What people are shown in place of a virtual thread's ident, which is a long address."""
    return runtime.idents.number_of(ident) or ident


lifecycle.first_thread.add(Stage.INTERPRETER, raw_memory.open_pipe)
if sys.version_info >= (3, 12):
    lifecycle.first_thread.add(Stage.INTERPRETER, preemption_requests.share_tool_ids)
lifecycle.reset_in_child.add(Stage.INTERPRETER, raw_memory.after_fork)
lifecycle.reset_in_child.add(Stage.INTERPRETER, signals.after_fork)
lifecycle.reset_in_child.add(Stage.INTERPRETER, preemption_requests.after_fork)
lifecycle.reset_in_child.add(Stage.RUNTIME, runtime.after_fork)
lifecycle.last_step.add(Stage.RUNTIME, runtime.halt)
