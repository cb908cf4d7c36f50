"""`select`, `poll`, `epoll` and `kqueue`: ask without waiting, park on the descriptors, repeat.

In C the descriptors are read once, so what other threads do to the lists, the objects in them or a
poll object does not reach a call in progress. The same holds here.
"""

import errno
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self, TypeVar

from vthreads._core import Duplicate, before_close, current_host, wait_fd, wait_fds
from vthreads._cpython import objects
from vthreads._io.readiness import is_ready
from vthreads._os import unpatched
from vthreads._os.poller import READ, URGENT, WRITE
from vthreads._os.unpatched import monotonic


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
_polling: set[int] = set()  # ids of the poll objects that some thread is parked in
_LONGEST = 9_223_372_036  # CPython counts nanoseconds in 64 bits, which hold this many seconds.
# From 3.15 `poll` calls `ppoll`, whose timeout is not a C int of milliseconds.
_HAS_PPOLL = sys.version_info >= (3, 15) and sys.platform != "darwin"
_LONGEST_POLL = 1000 * _LONGEST if _HAS_PPOLL else 2**31 - 1


def _parks() -> bool:
    host = current_host()
    # With no task mounted, the caller is a carrier's own `SelectorPoller`.
    return bool(host.cooperative) and host.task is not getattr(host, "idle_task", None)


def _waiting_time(timeout: Any, longest: float) -> float | None:
    """`timeout` as a number, if it is a valid positive one; anything else is for C to handle."""
    try:
        length = timeout if isinstance(timeout, float) else operator.index(timeout)
    except TypeError:
        return None
    return length if 0 < length <= longest else None


def _is_negative(timeout: object) -> bool:
    return isinstance(timeout, (int, float)) and -(2**31) <= timeout < 0


def _repeat(
    ask: Callable[[], Answer], files: dict[int, int], seconds: float | None, on: str
) -> Answer:
    """The first asking has found nothing."""
    deadline = None if seconds is None else monotonic() + seconds
    while True:
        wait_fds(files, deadline, on)
        answer = ask()
        if any(answer) or (deadline is not None and monotonic() >= deadline):
            return answer


def select(
    readers: Iterable[object],
    writers: Iterable[object],
    urgent: Iterable[object],
    timeout: object = None,
    /,
) -> Sequence[list[object]]:
    seconds = _waiting_time(timeout, _LONGEST)
    if not _parks() or (seconds is None and timeout is not None):
        return _select(readers, writers, urgent, timeout)
    given: list[list[Any]] = [
        each if type(each) is list else list(each) for each in (readers, writers, urgent)
    ]
    answer = _select(*given, 0)
    if any(answer):
        return answer
    groups = [[(f if isinstance(f, int) else f.fileno(), f) for f in group] for group in given]
    numbers = [[fd for fd, _ in group] for group in groups]
    files: dict[int, int] = {}
    for group, events in zip(numbers, (READ, WRITE, URGENT), strict=True):
        for fd in group:
            files[fd] = files.get(fd, 0) | events

    def ask() -> tuple[list[object], ...]:
        try:
            ready = _select(*numbers, 0)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            # A descriptor that is closed during the call counts as ready, as in the kernel.
            kinds = zip(numbers, (READ, WRITE, URGENT), strict=True)
            ready = [[fd for fd in group if is_ready(fd, events)] for group, events in kinds]
        pairs = zip(groups, map(set, ready), strict=True)
        return tuple([file for fd, file in group if fd in found] for group, found in pairs)

    return _repeat(ask, files, seconds, "select")


def poll(poller: "unpatched.select.poll", timeout: float | None = None, /) -> list[tuple[int, int]]:
    if id(poller) in _polling:
        raise RuntimeError("concurrent poll() invocation")
    milliseconds = _waiting_time(timeout, _LONGEST_POLL)
    endless = timeout is None or _is_negative(timeout)
    if not _parks() or not (milliseconds or endless):
        return unpatched.poll(poller, timeout)
    if answer := unpatched.poll(poller, 0):
        return answer
    files = objects.registered_in(poller)
    snapshot = unpatched.select.poll()
    for fd, events in files.items():
        snapshot.register(fd, events)
    _polling.add(id(poller))
    try:
        seconds = milliseconds and milliseconds / 1000
        return _repeat(lambda: unpatched.poll(snapshot, 0), files, seconds, "poll")
    finally:
        _polling.discard(id(poller))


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
        seconds = _waiting_time(timeout, (2**31 - 1) / 1000)
        if not _parks() or not (seconds or timeout is None or _is_negative(timeout)):
            return method(poller, timeout, maxevents)
        return method(poller, 0, maxevents) or _repeat_on(
            poller, lambda queue: method(queue, 0, maxevents), seconds, "epoll"
        )

    return poll


def kqueue_control(method: Callable[..., Answer]) -> Callable[..., Answer]:
    def control(
        queue: _Queue, changes: object, maxevents: int, timeout: object = None, /
    ) -> Answer:
        seconds = _waiting_time(timeout, _LONGEST)
        if not _parks() or not maxevents or (seconds is None and timeout is not None):
            return method(queue, changes, maxevents, timeout)
        return method(queue, changes, maxevents, 0) or _repeat_on(
            queue, lambda queue: method(queue, None, maxevents, 0), seconds, "kqueue"
        )

    return control


def closing(method: Callable[[_Queue], None]) -> Callable[[_Queue], None]:
    def close(queue: _Queue, /) -> None:
        if not queue.closed:
            before_close(queue.fileno())
        method(queue)

    return close
