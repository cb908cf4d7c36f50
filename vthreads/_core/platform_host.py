"""The host of a platform thread, which waits by blocking its OS thread."""

from _queue import Empty
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from vthreads._core import shared_bells, spin_wait
from vthreads._core.task import GONE, Host, Task, Wait
from vthreads._core.waiter import FileWaiter
from vthreads._cpython import signals
from vthreads._cpython.sections import call_out
from vthreads._os import unpatched
from vthreads._os.poller import Bell
from vthreads._os.unpatched import monotonic, select

T = TypeVar("T")

_FIRST_STRETCH, _LONGEST_STRETCH = 0.1, 86400.0
_DISCARD: deque[Task] = deque(maxlen=0)  # A platform thread has no use for a queue of ready tasks.


def _wait(bare_wait: Callable[[float], T], unit: float, deadline: float | None) -> T | None:
    """Call `bare_wait` until it gives something, or until `deadline`. A second is `unit` to it.

    A signal that comes just before a thread blocks in C does not wake it, and that is the moment
    when other threads get the GIL. So the main thread waits with timeouts that begin short and
    grow, and the handler runs when one expires.

    A wait with no deadline calls nothing that cProfile sees. From 3.12 that has one stack for all
    threads, and would take a call that ended here for one of the profiled thread's.
    """
    stretch = _LONGEST_STRETCH
    if signals.is_main_thread():
        signals.run_deferred()
        stretch = _FIRST_STRETCH
    while True:
        left = _LONGEST_STRETCH if deadline is None else max(deadline - monotonic(), 0)
        timeout = left if left < stretch else stretch
        try:
            outcome = bare_wait(timeout * unit)
        except Empty:
            pass
        else:
            if outcome not in ([], False):
                return outcome
        if timeout == left:
            return None
        stretch *= 4


class PlatformHost(Host):
    __slots__ = ("_bell", "_signal", "bell_group", "native_id")

    def __init__(self, task: Task) -> None:
        super().__init__(task, _DISCARD, False)
        self.native_id = unpatched.get_native_id()
        self._signal = unpatched.Signal()
        self.bell_group: shared_bells.Group | None = None
        self._bell: Bell | None = None  # It is there while the thread waits for descriptors.

    def wake(self) -> bool:
        self._signal.send()
        spin_wait.answer_expected = True
        bell, group = self._bell, self.bell_group
        if bell is not None and group is not None:
            group.ring(bell)
        elif bell is not None:
            bell.ring()
        return self.state is not GONE

    def yield_now(self) -> None:
        unpatched.sleep(0)

    def block(self, waiter: Wait | None, deadline: float | None) -> None:
        self.task.since = monotonic()
        # Signal handlers must be able to run here. A forked child's shadow also runs them.
        is_main = signals.is_main_thread() or self.task.shadow is not None
        if isinstance(waiter, FileWaiter) and waiter.files:
            return self._poll(waiter, deadline, is_main)
        spin_wait.as_platform_thread()
        if is_main:
            call_out(_wait, self._signal.bare_wait, 1, deadline)
        else:
            self._signal.wait(None if deadline is None else deadline - monotonic())

    def _poll(self, waiter: FileWaiter, deadline: float | None, is_main: bool) -> None:
        poller, outer, bell = select.poll(), self._bell, None
        for fd, events in waiter.files:
            poller.register(fd, events)
        try:
            if self.cooperative:
                self._bell = bell = self._next_bell(is_main)
                if self._signal.wait(0):  # It was sent before there was a bell.
                    return
                poller.register(bell.fd, select.POLLIN)
            if is_main or deadline is not None:
                reports = call_out(_wait, partial(unpatched.poll, poller), 1000, deadline) or ()
            else:
                reports = unpatched.poll(poller, 1000 * _LONGEST_STRETCH)
        finally:
            self._bell = outer
        for fd, _ in reports:
            if bell is None or fd != bell.fd:
                return waiter.end_own_wait()

    def _next_bell(self, is_main: bool) -> Bell:
        """The main thread never ends, so it would keep a group's descriptor open for good."""
        self.bell_group = group = None if is_main else self.bell_group or shared_bells.join_group()
        return Bell() if group is None else group.bell()
