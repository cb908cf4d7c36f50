"""Compensating carriers: OS threads that make a blocking call while its virtual thread is parked.

The call keeps its caller's identity: the same task, context and thread-local state. It is never
abandoned, since it may be writing into the caller's buffers, so interrupts wait for it.

A call that waits with no bound, for something that another such call may have to provide, does
not count towards `max_carriers`.
"""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from greenlet import getcurrent

from vthreads._core.alarms import Shield
from vthreads._core.host import Host, hosts, platform_host
from vthreads._core.waiter import Waiter
from vthreads._os import capi, native
from vthreads._os.native import get_ident
from vthreads._os.sections import atomic_step
from vthreads._os.thread_state import ThreadState

if TYPE_CHECKING:
    from vthreads._core.carrier import Carrier
    from vthreads._core.pool import Pool

P = ParamSpec("P")
T = TypeVar("T")


class Job:
    """One call. It is also what a dump shows its thread to be waiting on."""

    __slots__ = ("args", "bounded", "context", "error", "fn", "kwargs", "saved", "value", "waiter")

    def __init__(self, fn: Any, args: Any, kwargs: Any, bounded: bool) -> None:
        self.fn, self.args, self.kwargs, self.bounded = fn, args, kwargs, bounded
        self.value: Any = None
        self.error: BaseException | None = None

    @atomic_step
    def ship(self, carrier: "Carrier") -> Any:
        # 3.11's subinterpreters share the patched file types, and a switch inside one crashes.
        if capi.current_thread_state() != carrier.state.address:
            return self.fn(*self.args, **self.kwargs)
        task = carrier.task
        self.waiter = waiter = Waiter(carrier, self)
        waiter.deadline = None
        with Shield():
            outer, task.waiter = task.waiter, waiter
            self.context = getcurrent().gr_context
            self.saved = carrier.state.take()
            try:
                shipped = carrier.pool.compensators.submit(self)
                # Not `waiter.wait`: the call itself may wait, as this very task.
                while shipped and waiter.value is None:
                    carrier.block(waiter, None)
            finally:
                task.waiter = outer
                waiter.on = None
                carrier.state.put(self.saved)
                getcurrent().gr_context = self.context
        if not shipped:
            return self.fn(*self.args, **self.kwargs)
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None  # the traceback holds this frame

    def run(self, host: Host, state: ThreadState) -> None:
        own_task, host.task = host.task, self.waiter.ticket[0]
        getcurrent().gr_context = self.context
        state.put(self.saved)
        try:
            self.value = self.fn(*self.args, **self.kwargs)
        except BaseException as error:
            self.error = error
        if self.waiter.host.dead:  # the call forked, and this is the child
            self.waiter.host.pool.end_forked_process(host.task)  # type: ignore[attr-defined]
        self.saved = state.take()
        self.context, getcurrent().gr_context = getcurrent().gr_context, None
        host.task = own_task


class Compensators:
    """Grows on demand, and shrinks when idle."""

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._mutex = native.Mutex()  # guards all that follows
        self._idle: dict[native.Signal, list[Job]] = {}  # each idle thread's inbox, newest last
        self._backlog: deque[Job] = deque()
        self.busy = 0  # bounded calls in progress
        self.threads = 0

    @atomic_step
    def submit(self, job: Job) -> bool:
        """Return False if no OS thread can be had, as while Python 3.12 exits."""
        pool = self._pool
        pool.count("compensations")
        with self._mutex:
            if job.bounded and self.busy >= max(pool.settings.max_carriers - len(pool.carriers), 1):
                self._backlog.append(job)
                pool.warn_of_cap()
                return True
            if self._idle:
                signal, inbox = self._idle.popitem()
                inbox.append(job)
                signal.send()
            else:
                try:
                    native.start_thread(self._serve, ([job],))
                except RuntimeError:
                    return False
                self.threads += 1
            self.busy += job.bounded
        return True

    def close(self) -> None:
        with self._mutex:
            for signal in self._idle:
                signal.send()

    def _serve(self, inbox: list[Job]) -> None:
        host = hosts[get_ident()] = platform_host(get_ident())
        state = ThreadState()
        signal = native.Signal()
        while True:
            job = inbox.pop()
            job.run(host, state)
            with self._mutex:
                if job.bounded and self._backlog:
                    inbox.append(self._backlog.popleft())
                else:
                    self.busy -= job.bounded
                    self._idle[signal] = inbox
            waiter = job.waiter
            del job  # what the call returned is the caller's to free
            waiter.wake()
            if not inbox:
                signal.wait(0 if self._pool.closed else self._pool.settings.keep_alive)
            with self._mutex:
                if not inbox:
                    del self._idle[signal], hosts[get_ident()]
                    self.threads -= 1
                    return
                signal.wait(0)


def blocking(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` on a compensating carrier, and park meanwhile. A platform thread just calls it.

    `fn` sees its caller's thread, ident, locals, context and locks. An interrupt waits for it.
    """
    host: Any = hosts[get_ident()]
    if not host.switches:
        return fn(*args, **kwargs)
    result: T = Job(fn, args, kwargs, True).ship(host)
    return result


def blocking_unbounded(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """As `blocking`, for a call that may wait for another thread, so that it is never queued."""
    host: Any = hosts[get_ident()]
    if not host.switches:
        return fn(*args, **kwargs)
    result: T = Job(fn, args, kwargs, False).ship(host)
    return result
