"""Compensating carriers: OS threads that make a blocking call while its virtual thread is parked.

A call that waits with no bound, for something that another such call may have to provide, does
not count towards `max_carriers`.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Generic, Protocol, TypeVar, cast

from greenlet import getcurrent

from vthreads._config import PoolSettings
from vthreads._core.cancellation import Shield
from vthreads._core.current import hosts, whole_life
from vthreads._core.platform_host import PlatformHost
from vthreads._core.scheduler.carrier import Carrier, PoolState
from vthreads._core.scheduler.ending import exit_if_forked
from vthreads._core.task import Host, Task
from vthreads._core.waiter import Waiter
from vthreads._cpython import interpreter, sections
from vthreads._cpython.sections import atomic, call_out
from vthreads._cpython.thread_state import MovableState
from vthreads._os import unpatched
from vthreads._os.unpatched import get_ident

T = TypeVar("T", covariant=True)

_LONGEST_START = 5.0  # A new thread that has not begun after so many seconds is given up.


class CompensatedPool(Protocol):
    """What compensating carriers need from the pool that they belong to."""

    state: PoolState
    settings: PoolSettings
    carriers: tuple[Carrier, ...]

    def count(self, event: str, times: int = 1) -> None: ...

    def warn_of_cap(self) -> None: ...


class BlockingCall(Generic[T]):
    """One call. It is also what a dump shows its thread to be waiting on."""

    __slots__ = (
        "_args",
        "_context",
        "_error",
        "_is_atomic",
        "_kwargs",
        "_saved",
        "_section",
        "_value",
        "bounded",
        "fn",
        "waiter",
    )

    def __init__(
        self,
        fn: Callable[..., T],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        bounded: bool,
    ) -> None:
        self.fn, self._args, self._kwargs, self.bounded = fn, args, kwargs, bounded
        self._value: T | None = None
        self._error: BaseException | None = None
        self._context: Context | None = None

    def make(self, carrier: Carrier, compensators: "Compensators") -> T:
        self._is_atomic = carrier.thread_state.section[0] >= sections.INSIDE
        try:
            # 3.11's subinterpreters share the patched file types, and a switch inside one crashes.
            if not (carrier.thread_state.is_current() and self._hand_off(carrier, compensators)):
                return self.fn(*self._args, **self._kwargs)
            if self._error is not None:
                raise self._error
            return cast("T", self._value)
        finally:
            # An error's traceback holds this frame. And without the GIL this object is freed late,
            # because the compensating carrier has dropped a reference to it.
            self._value = self._error = self._context = None
            del self._args, self._kwargs
            self.fn = cast("Callable[..., T]", int)  # A dump may still be reading it.

    @atomic
    def _hand_off(self, carrier: Carrier, compensators: "Compensators") -> bool:
        """Park until the call has been made. Return False if no OS thread could be had for it."""
        task, thread_state = carrier.task, carrier.thread_state
        self.waiter = waiter = Waiter(carrier, self)
        waiter.deadline = None
        with Shield():
            outer, task.waiter = task.waiter, waiter
            self._context = getcurrent().gr_context
            self._section, self._saved = thread_state.section[0], thread_state.take()
            try:
                accepted = compensators.submit(self)
                # This is not `waiter.wait`, because the call itself may wait, as this very task.
                while accepted and waiter.value is None:
                    carrier.block(waiter, None)
            finally:
                task.waiter = outer
                waiter.on = None
                thread_state.put(self._saved)
                getcurrent().gr_context = self._context
        return accepted

    def run(self, host: Host, thread_state: MovableState) -> None:
        """On the compensating carrier: make the call as its caller, in a section if that was."""
        own_task, host.task = host.task, self.waiter.ticket[0]
        getcurrent().gr_context = self._context
        thread_state.put(self._saved)
        thread_state.section[0] = self._section  # The caller may be inside a hook.
        if host.task.shadow is not None:
            host.task.shadow.mount()
        try:
            if self._is_atomic:
                self._value = self.fn(*self._args, **self._kwargs)
            else:
                self._value = call_out(self.fn, *self._args, **self._kwargs)
        except BaseException as error:
            self._error = error
        if host.task.shadow is not None:
            host.task.shadow.unmount(None)
        exit_if_forked(self.waiter.host, host.task)
        self._saved = thread_state.take()
        self._context, getcurrent().gr_context = getcurrent().gr_context, None
        host.task = own_task


class Compensators:
    """One pool's compensating carriers. They are started on demand, and end when idle."""

    def __init__(self, pool: CompensatedPool) -> None:
        self._pool = pool
        self._mutex = unpatched.Mutex()  # It guards all that follows.
        # This holds each idle thread's inbox, with the one that was busy last at the end.
        self._idle: dict[unpatched.Signal, list[BlockingCall[object]]] = {}
        self._backlog: deque[BlockingCall[object]] = deque()
        self.busy = 0  # It counts the bounded calls in progress.
        self.threads = 0

    def submit(self, call: BlockingCall[object]) -> bool:
        """Return False if no OS thread can be had."""
        pool = self._pool
        pool.count("compensations")
        with self._mutex:
            room = max(pool.settings.max_carriers - len(pool.carriers), 1)
            if call.bounded and self.busy >= room:
                self._backlog.append(call)
                pool.warn_of_cap()
                return True
            if self._idle:
                signal, inbox = self._idle.popitem()
                inbox.append(call)
                signal.send()
            else:
                self.threads += 1  # The caller already shows as waiting.
                if not self._start_thread_for(call):
                    self.threads -= 1
                    return False
            self.busy += call.bounded
        return True

    def _start_thread_for(self, call: BlockingCall[object]) -> bool:
        """At a memory limit a new thread can die before it has run a line. So wait for it to take
        the call, and take that back if it does not. Whoever pops the offer has the call."""
        offer = [call]
        with contextlib.suppress(RuntimeError):
            unpatched.start_and_wait(partial(self._serve, offer), _LONGEST_START)
        try:
            offer.pop()
        except IndexError:
            return True
        return False

    def close(self) -> None:
        with self._mutex:
            for signal in self._idle:
                signal.send()

    @whole_life
    def _serve(self, offer: list[BlockingCall[object]], begun: unpatched.Signal) -> None:
        host = hosts[get_ident()] = PlatformHost(Task.of_platform(get_ident()))
        thread_state = MovableState()
        signal = unpatched.Signal()
        interpreter.share(signal)  # Other threads drop it while this one is idle.
        getcurrent()  # This makes the thread's main greenlet, which also needs memory.
        try:
            inbox = [offer.pop()]
        except IndexError:
            return
        begun.send()
        while True:
            call = inbox.pop()
            call.run(host, thread_state)
            with self._mutex:
                if call.bounded and self._backlog:
                    inbox.append(self._backlog.popleft())
                else:
                    self.busy -= call.bounded
                    self._idle[signal] = inbox
            waiter = call.waiter
            del call  # What the call returned is the caller's to free.
            waiter.wake()
            if not inbox:
                is_closed = self._pool.state is PoolState.CLOSED
                sections.wait_idly(signal.wait, 0 if is_closed else self._pool.settings.keep_alive)
            with self._mutex:
                if not inbox:
                    del self._idle[signal]
                    self.threads -= 1
                    return
                signal.wait(0)
