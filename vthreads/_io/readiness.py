"""Asking whether a descriptor is ready, without waiting."""

from vthreads._os import unpatched
from vthreads._os.unpatched import monotonic, select
from vthreads._sync.waits import wait_until

_READING_IS_SHUT_DOWN = getattr(select, "POLLRDHUP", 0)
_PAUSE = 0.005


def _reported(fd: int, events: int) -> int:
    poller = select.poll()
    poller.register(fd, events)
    reports = unpatched.poll(poller, 0)
    return reports[0][1] if reports else 0


def is_ready(fd: int, events: int) -> bool:
    """Whether `fd` has one of `events`, or has an error, or has hung up."""
    return fd < 0 or bool(_reported(fd, events))


def is_shut_down(fd: int) -> bool:
    """Whether a socket will receive no more, so that a blocking read returns at once.

    If it is a datagram socket, a non-blocking read goes on failing with `EAGAIN`.
    """
    return fd >= 0 and bool(_reported(fd, _READING_IS_SHUT_DOWN) & _READING_IS_SHUT_DOWN)


def pause_if_stuck(fd: int, events: int, deadline: float | None, on: object) -> None:
    """Call this after a wake-up that led to nothing, to keep the next waits from spinning.

    A socket reports an error for as long as its error queue is not empty. That wakes every wait for
    readiness, but it does not end a blocking call.
    """
    if fd >= 0 and (reported := _reported(fd, events)) and not reported & events:
        end = monotonic() + _PAUSE
        wait_until(end if deadline is None else min(end, deadline), on)
