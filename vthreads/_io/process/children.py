"""Waiting for child processes: on a pidfd where there is one, else by asking now and then."""

import operator
import resource
from collections.abc import Callable
from typing import TypeVar

from vthreads._core import WaitKind, current_host, wait_fd
from vthreads._os.pidfd import pidfd_open
from vthreads._os.poller import READ
from vthreads._os.unpatched import monotonic, os
from vthreads._sync.waits import poll_until

T = TypeVar("T")
Status = TypeVar("Status", bound=tuple[object, ...])
_waitpid = os.waitpid
_FIRST_LOOK, _LONGEST_LOOK = 0.005, 1.0  # These are seconds between looks for a traced stop.
_watching: list[None] = []  # It has an entry for each open pidfd.


def _pidfd(pid: int) -> int | None:
    """An OS thread waits without a descriptor, so we take no more than a sixteenth of them."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return pidfd_open(pid) if pid > 0 and len(_watching) < limit // 16 else None


def _await(attempt: Callable[[], T | None], pid: int) -> T | None:
    """`attempt` gives None while there is nothing to report. `pid` is 0 unless an exit is meant."""
    result = attempt()
    if result is None and (fd := _pidfd(operator.index(pid))) is not None:
        _watching.append(None)
        try:
            # A pidfd tells only of an exit, but a traced child's stops end the wait too.
            pause, has_exited = _FIRST_LOOK, False
            while (result := attempt()) is None and not has_exited:
                has_exited = bool(wait_fd(fd, READ, monotonic() + pause, f"child process {pid}"))
                pause = min(1.5 * pause, _LONGEST_LOOK)
        finally:
            _watching.pop()
            os.close(fd)
    return result or poll_until(attempt, WaitKind.CHILD_PROCESS)


def _parks(options: object) -> bool:
    return (
        bool(current_host().cooperative) and isinstance(options, int) and not options & os.WNOHANG
    )


def _reported(result: Status) -> Status | None:
    return result if result[0] else None


def waitpid(pid: int, options: int, /) -> object:
    if not _parks(options):
        return _waitpid(pid, options)
    return _await(lambda: _reported(_waitpid(pid, options | os.WNOHANG)), 0 if options else pid)


def wait(original: Callable[..., Status]) -> Callable[..., object]:
    return lambda: waitpid(-1, 0) if current_host().cooperative else original()


def wait3(original: Callable[..., Status]) -> Callable[..., object]:
    return lambda options: wait4(os.wait4)(-1, options)


def wait4(original: Callable[..., Status]) -> Callable[..., object]:
    def call(pid: int, options: int) -> object:
        if not _parks(options):
            return original(pid, options)
        return _await(lambda: _reported(original(pid, options | os.WNOHANG)), 0 if options else pid)

    return call


def waitid(original: Callable[..., object]) -> Callable[..., object]:
    def call(kind: int, ident: int, options: int, /) -> object:
        by_pidfd = kind == getattr(os, "P_PIDFD", None) and isinstance(ident, int)
        if not _parks(options) or (by_pidfd and not os.get_blocking(ident)):
            return original(kind, ident, options)
        exit_of_one = kind == os.P_PID and not options & (os.WSTOPPED | os.WCONTINUED)
        return _await(
            lambda: original(kind, ident, options | os.WNOHANG), ident if exit_of_one else 0
        )

    return call
