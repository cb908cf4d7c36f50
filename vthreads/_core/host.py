"""A host: an OS thread, with the task that runs on it now and its way of blocking that task.

A plain host blocks the OS thread; its subclass `Carrier` switches to another virtual thread. The
current task belongs to the host, not to the current greenlet, because users run greenlets too.
"""

import _thread
import select
from _queue import Empty
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from threading import main_thread
from time import monotonic
from typing import TYPE_CHECKING

from vthreads._core.task import Task
from vthreads._os import capi, native
from vthreads._os.native import get_ident
from vthreads._os.poller import Bell
from vthreads._os.sections import atomic_step

if TYPE_CHECKING:
    from vthreads._core.waiter import Waiter

_FIRST_STRETCH, _LONGEST_STRETCH = 0.1, 86400.0


def handles_signals() -> bool:
    """Whether this OS thread is the main one, whose long waits are best not left to C."""
    return bool(get_ident() == main_thread().ident)


def _stretches(deadline: float | None) -> Iterator[float | None]:
    """Timeouts that last until `deadline` in all. The main thread's begin short, and grow.

    A signal that comes just before a thread blocks in C does not wake it, and that is the moment
    when other threads get the GIL. Its handler runs between two stretches.

    Wait them out in bare calls: from 3.12 cProfile has one stack for all threads, and a call that
    ended and began again here would be taken for one of the profiled thread's.
    """
    stretch = _FIRST_STRETCH if handles_signals() else _LONGEST_STRETCH
    while stretch < _LONGEST_STRETCH and (deadline is None or deadline - monotonic() > stretch):
        yield stretch
        stretch *= 4
    yield None if deadline is None else min(max(deadline - monotonic(), 0), _LONGEST_STRETCH)


class Host:
    """`nudge` is for any thread. A nudge is a hint: whoever blocks checks again and loops."""

    __slots__ = (
        "_bell",
        "_signal",
        "dead",
        "parks",
        "ready",
        "sleeping",
        "switches",
        "task",
    )

    def __init__(self, task: Task) -> None:
        self.task = task
        self.switches = False  # whether blocking frees the OS thread for other tasks
        self.parks = 0  # nonzero if patched calls must wait in the runtime, and not in C
        self.dead = False  # a retired carrier, or a thread left behind by fork
        # A wake-up is the same two steps for every host: add to `ready`, rouse if `sleeping`.
        self.ready: deque[Task] = _DISCARD
        self.sleeping = True
        self._signal = native.Signal()
        self._bell: Bell | None = None

    @atomic_step
    def nudge(self, task: Task) -> None:
        self.ready.append(task)
        if self.sleeping:
            self.rouse()

    @atomic_step
    def rouse(self) -> bool:
        """Return False if no thread is left here to wake."""
        self._signal.send()
        bell = self._bell
        if bell is not None:
            bell.ring()
        return not self.dead

    def block(self, waiter: "Waiter", deadline: float | None) -> None:
        """Return after a nudge, or at `deadline`."""
        self.task.since = monotonic()
        if waiter.files is None:
            for timeout in _stretches(deadline):
                try:
                    self._signal.bare_wait(timeout)
                except Empty:
                    continue
                break
            return
        poller = select.poll()
        for fd, events in waiter.files:
            poller.register(fd, events)
        outer = self._bell
        self._bell = bell = Bell() if self.parks else None
        try:
            if bell is not None:
                poller.register(bell.fd, select.POLLIN)
                if self._signal.wait(0):  # sent before there was a bell
                    return
            bare_poll = partial(native.poll, poller)
            for timeout in _stretches(deadline):
                if reports := bare_poll(timeout and 1000 * timeout):
                    if any(bell is None or fd != bell.fd for fd, _ in reports):
                        waiter.wake()
                    break
        finally:
            self._bell = outer


class _Tenancy:
    """Lives in a platform thread's own storage, to forget its host when the thread ends."""

    def __init__(self, ident: int, host: Host) -> None:
        self._ident, self._host = ident, host

    def __del__(self) -> None:
        if hosts.get(self._ident) is self._host:
            del hosts[self._ident]


def platform_host(ident: int) -> Host:
    return Host(Task(None, None, (), None, True, ident))


def _adopt_thread() -> Host:
    ident = get_ident()
    host = hosts.setdefault(ident, platform_host(ident))
    _storage.tenancy = _Tenancy(ident, host)
    return host


_DISCARD: deque[Task] = deque(maxlen=0)
_storage = _thread._local()
# By OS thread. Hot paths write `hosts[get_ident()]` to save the call to `current_host`.
hosts: defaultdict[int, Host] = defaultdict(_adopt_thread)
capi.share(hosts, get_ident)


def current_host() -> Host:
    return hosts[get_ident()]


def current_task() -> Task:
    return hosts[get_ident()].task


class Pinned:
    """A block in which the current thread keeps its OS thread, and waits as a platform thread.

    It is for places where a switch is unsafe, such as a callback from C code that holds a lock.
    """

    __slots__ = ("_host",)

    def __enter__(self) -> None:
        self._host = host = hosts[get_ident()]
        if host.switches:
            hosts[get_ident()] = Host(host.task)

    def __exit__(self, *exc_info: object) -> None:
        if self._host.switches and not self._host.dead:
            hosts[get_ident()] = self._host
