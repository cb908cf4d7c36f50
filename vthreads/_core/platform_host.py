"""The host of a platform thread, which waits by blocking its OS thread."""

from _queue import Empty
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from vthreads._core.task import GONE, Host, Task, Wait
from vthreads._core.waiter import FileWaiter
from vthreads._cpython import signals
from vthreads._cpython.sections import call_out
from vthreads._os import unpatched
from vthreads._os.poller import Bell
from vthreads._os.unpatched import monotonic, select

_FIRST_STRETCH, _LONGEST_STRETCH = 0.1, 86400.0
_DISCARD: deque[Task] = deque(maxlen=0)  # A platform thread has no use for a queue of ready tasks.


def _stretches(deadline: float | None) -> Iterator[float | None]:
    """Timeouts that last until `deadline` in all. The main thread's begin short, and grow.

    A signal that comes just before a thread blocks in C does not wake it, and that is the moment
    when other threads get the GIL. Its handler runs between two stretches.

    Wait them out in bare calls. From 3.12 cProfile has one stack for all threads, and would take a
    call that ended and began again here for one of the profiled thread's.
    """
    stretch = _LONGEST_STRETCH
    if signals.is_main_thread():
        signals.run_deferred()
        stretch = _FIRST_STRETCH
    while stretch < _LONGEST_STRETCH and (deadline is None or deadline - monotonic() > stretch):
        yield stretch
        stretch *= 4
    yield None if deadline is None else min(max(deadline - monotonic(), 0), _LONGEST_STRETCH)


class PlatformHost(Host):
    __slots__ = ("_bell", "_signal")

    def __init__(self, task: Task) -> None:
        super().__init__(task, _DISCARD, False)
        self._signal = unpatched.Signal()
        self._bell: Bell | None = None  # It is there while the thread waits for descriptors.

    def wake(self) -> bool:
        self._signal.send()
        bell = self._bell
        if bell is not None:
            bell.ring()
        return self.state is not GONE

    def yield_now(self) -> None:
        unpatched.sleep(0)

    def block(self, waiter: Wait | None, deadline: float | None) -> None:
        self.task.since = monotonic()
        if not isinstance(waiter, FileWaiter) or not waiter.files:
            call_out(self._sleep, deadline)
            return
        outer = self._bell
        self._bell = bell = Bell() if self.cooperative else None
        try:
            files = list(waiter.files)
            if bell is not None:
                if self._signal.wait(0):  # It was sent before there was a bell.
                    return
                files.append((bell.fd, select.POLLIN))
            reports = call_out(_poll, files, deadline)
            if any(bell is None or fd != bell.fd for fd, _ in reports):
                waiter.wake()
        finally:
            self._bell = outer

    def _sleep(self, deadline: float | None) -> None:
        for timeout in _stretches(deadline):
            try:
                self._signal.bare_wait(timeout)
            except Empty:
                continue
            return


def _poll(files: Sequence[tuple[int, int]], deadline: float | None) -> list[tuple[int, int]]:
    poller = select.poll()
    for fd, events in files:
        poller.register(fd, events)
    bare_poll = partial(unpatched.poll, poller)
    for timeout in _stretches(deadline):
        if reports := bare_poll(timeout and 1000 * timeout):
            return reports
    return []
