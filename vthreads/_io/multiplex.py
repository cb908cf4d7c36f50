"""`select`, `poll`, `epoll` and `kqueue`: ask without waiting, park on the descriptors, repeat.

In C the descriptors are read once, so what other threads do to the lists, the objects in them or a
poll object does not reach a call in progress. The same holds here.

A carrier's poller cannot wait for every descriptor. It always reports a hang-up, which `select`
ignores in two of its lists. And it would use up the event of a file such as /proc/mounts, which
tells only the first to ask. A call with such a descriptor waits on a compensating carrier.
"""

import errno
import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from stat import S_ISREG
from typing import Any, Protocol, Self, SupportsFloat, SupportsIndex, TypeVar

from vthreads._core import (
    Duplicate,
    before_close,
    blocking_unbounded,
    current_host,
    wait_fd,
    wait_fds,
)
from vthreads._cpython import objects
from vthreads._cpython.objects import id_of
from vthreads._io.readiness import is_ready
from vthreads._os import unpatched
from vthreads._os.poller import READ, URGENT, WRITE
from vthreads._os.unpatched import monotonic, os
from vthreads._sync.waits import wait_until


class _Queue(Protocol):
    """An epoll or kqueue object."""

    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...

    def fileno(self) -> int: ...

    @classmethod
    def fromfd(cls, fd: int, /) -> Self: ...


Answer = TypeVar("Answer", bound=Sequence[object])
_select: Callable[..., Sequence[list[object]]] = unpatched.select.select
_polling: set[int] = set()  # It has the id of each poll object that a thread is parked in.
_compensated: set[int] = set()  # It has each epoll descriptor that watches a file of the kernel's.
_SELECT_EVENTS = READ, WRITE, URGENT
_SLICE = 0.05  # A compensated wait looks for an interrupt this often.
_LONGEST = 9_223_372_036  # CPython counts nanoseconds in 64 bits, which hold this many seconds.
# From 3.15 `poll` calls `ppoll`, whose timeout is not a C int of milliseconds.
_HAS_PPOLL = sys.version_info >= (3, 15) and sys.platform != "darwin"
_LARGEST_INT = 2**31 - 1
_LONGEST_POLL = 1000 * _LONGEST if _HAS_PPOLL else _LARGEST_INT


def _parks() -> bool:
    host = current_host()
    # On a carrier with no virtual thread mounted, the caller is its own `SelectorPoller`.
    return host.task.virtual if host.is_carrier else bool(host.cooperative)


def _number(timeout: object) -> float:
    """`timeout` as C would read it. One that C refuses becomes 0, which is also left to C."""
    if isinstance(timeout, (float, int)):
        return timeout
    if isinstance(timeout, SupportsIndex):
        return operator.index(timeout)
    if sys.version_info >= (3, 15) and isinstance(timeout, SupportsFloat):
        return float(timeout)
    return 0


def _in_whole_milliseconds(seconds: float) -> float:
    """Round up, as C does. A loop with a tiny timeout relies on that in order to sleep."""
    return max(math.ceil(round(1000 * seconds, 6)), 1) / 1000


def _is_kernel_file(fd: int, events: int) -> bool:
    """Whether this is a wait for a change in a file of /proc, /sys or a cgroup."""
    if events & READ or (events & WRITE and not events & URGENT):
        return False
    try:
        status = os.fstat(fd)
    except OSError:
        return False
    return S_ISREG(status.st_mode) and not status.st_blocks


def _compensate(ask: Callable[[float], Answer], deadline: float | None, on: str) -> Answer:
    """Let the kernel do the waiting. `ask(seconds)` makes the call with that timeout."""
    while True:
        wait_until(0, on)  # This raises any pending interrupt.
        seconds = _SLICE if deadline is None else min(max(deadline - monotonic(), 0), _SLICE)
        answer = blocking_unbounded(ask, seconds)
        if any(answer) or seconds < _SLICE:
            return answer


def _repeat(
    ask: Callable[[float], Answer], files: dict[int, int], seconds: float | None, on: str
) -> Answer:
    """Make the rest of a call that has found nothing ready so far."""
    deadline = None if seconds is None else monotonic() + seconds
    can_park = not any(map(_is_kernel_file, files, files.values()))
    while can_park:
        wait_fds(files, deadline, on)
        answer = ask(0)
        if any(answer) or (deadline is not None and monotonic() >= deadline):
            return answer
        can_park = not any(is_ready(fd, 0) for fd in files)  # Only a hang-up or an error counts.
    return _compensate(ask, deadline, on)


def select(
    readers: Iterable[object],
    writers: Iterable[object],
    urgent: Iterable[object],
    timeout: object = None,
    /,
) -> Sequence[list[object]]:
    seconds = None if timeout is None else _number(timeout)
    if not _parks() or not (seconds is None or 0 < seconds <= _LONGEST):
        return _select(readers, writers, urgent, timeout)
    given: list[list[Any]] = [
        readers if type(readers) is list else list(readers),
        writers if type(writers) is list else list(writers),
        urgent if type(urgent) is list else list(urgent),
    ]
    answer = _select(*given, 0)
    if any(answer):
        return answer
    files: dict[int, int] = {}
    numbers: tuple[list[int], ...] = [], [], []
    listed: list[tuple[int, int, object]] = []  # Each file has its list's index and its descriptor.
    for index, events in enumerate(_SELECT_EVENTS):
        for file in given[index]:
            fd = file if isinstance(file, int) else file.fileno()
            files[fd] = files.get(fd, 0) | events
            numbers[index].append(fd)
            listed.append((index, fd, file))

    def ask(seconds: float) -> tuple[list[object], ...]:
        try:
            ready = _select(*numbers, seconds)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            # A descriptor that is closed during the call counts as ready, as in the kernel.
            kinds = zip(numbers, _SELECT_EVENTS, strict=True)
            ready = [[fd for fd in group if is_ready(fd, events)] for group, events in kinds]
        found = tuple(map(set, ready))
        answer: tuple[list[object], ...] = [], [], []
        for index, fd, file in listed:
            if fd in found[index]:
                answer[index].append(file)
        return answer

    return _repeat(ask, files, seconds, "select")


def poll(poller: "unpatched.select.poll", timeout: float | None = None, /) -> list[tuple[int, int]]:
    if id_of(poller) in _polling:
        raise RuntimeError("concurrent poll() invocation")
    milliseconds = -1 if timeout is None else _number(timeout)
    if not _parks() or not 0 < abs(milliseconds) <= _LONGEST_POLL:
        return unpatched.poll(poller, timeout)
    if answer := unpatched.poll(poller, 0):
        return answer
    files = objects.registered_in(poller)
    snapshot = unpatched.select.poll()
    for fd, events in files.items():
        snapshot.register(fd, events)
    seconds = None if milliseconds < 0 else milliseconds / 1000
    if seconds is not None and not _HAS_PPOLL:
        seconds = _in_whole_milliseconds(seconds)
    _polling.add(id_of(poller))
    try:
        return _repeat(lambda limit: unpatched.poll(snapshot, 1000 * limit), files, seconds, "poll")
    finally:
        _polling.discard(id_of(poller))


def _repeat_on(
    queue: _Queue, ask: Callable[[_Queue], Answer], seconds: float | None, on: str
) -> Answer:
    """For an epoll or kqueue object, which is itself a descriptor."""
    deadline = None if seconds is None else monotonic() + seconds
    given = queue
    try:
        while True:
            outcome = wait_fd(queue.fileno(), READ, deadline, on)
            if isinstance(outcome, Duplicate):
                queue, outcome = type(given).fromfd(unpatched.os.dup(outcome.fd)), True
            if (answer := ask(queue)) or not outcome:
                return answer
    finally:
        if queue is not given:
            queue.close()


def epoll_poll(method: Callable[..., Answer]) -> Callable[..., Answer]:
    def poll(poller: _Queue, /, timeout: object = None, maxevents: int = -1) -> Answer:
        length = -1 if timeout is None else _number(timeout)
        # C rounds up, so a negative timeout of under a millisecond is 0.
        if not _parks() or not 0 < abs(length) <= _LARGEST_INT / 1000 or -0.001 < length < 0:
            return method(poller, timeout, maxevents)
        if answer := method(poller, 0, maxevents):
            return answer
        seconds = None if length < 0 else _in_whole_milliseconds(length)
        if _compensated and poller.fileno() in _compensated:
            deadline = None if seconds is None else monotonic() + seconds
            return _compensate(lambda limit: method(poller, limit, maxevents), deadline, "epoll")
        return _repeat_on(poller, lambda queue: method(queue, 0, maxevents), seconds, "epoll")

    return poll


def epoll_register(method: Callable[..., None]) -> Callable[..., None]:
    """Wrap `register` or `modify`, to notice a file whose events only this epoll may ask for."""

    def register(poller: _Queue, /, *args: Any, **kwargs: Any) -> None:
        method(poller, *args, **kwargs)
        events = operator.index(args[1] if len(args) > 1 else kwargs.get("eventmask", READ))
        if not events & READ:
            file = args[0] if args else kwargs["fd"]
            if _is_kernel_file(file if isinstance(file, int) else file.fileno(), events):
                _compensated.add(poller.fileno())

    return register


def kqueue_control(method: Callable[..., Answer]) -> Callable[..., Answer]:
    def control(
        queue: _Queue, changes: object, maxevents: int, timeout: object = None, /
    ) -> Answer:
        seconds = None if timeout is None else _number(timeout)
        if not _parks() or not maxevents or not (seconds is None or 0 < seconds <= _LONGEST):
            return method(queue, changes, maxevents, timeout)
        return method(queue, changes, maxevents, 0) or _repeat_on(
            queue, lambda queue: method(queue, None, maxevents, 0), seconds, "kqueue"
        )

    return control


def closing(method: Callable[[_Queue], None]) -> Callable[[_Queue], None]:
    def close(queue: _Queue, /) -> None:
        if not queue.closed:
            _compensated.discard(queue.fileno())
            before_close(queue.fileno())
        method(queue)

    return close
