"""Locks that the kernel keeps on files.

A free one is taken in place. For a held one a compensating carrier queues in the kernel, which
keeps fairness between processes and deadlock detection. Such a wait cannot be abandoned, so a
thread that has a timeout or can be cancelled polls instead, as does one for which no OS thread can
be started.
"""

import errno
import fcntl
from collections.abc import Callable
from functools import partial

from vthreads._core import Host, blocking_unbounded, current_host
from vthreads._io.calls import Call, Policy
from vthreads._os.unpatched import os
from vthreads._sync.waits import poll_until

_HELD = (errno.EAGAIN, errno.EACCES)


def _file_lock(without_waiting: Callable[[int], int | None]) -> Policy:
    """`without_waiting(command)` gives the same command but for the wait, if it has one."""

    def policy(original: Call) -> Call:
        def attempt(*args: object) -> list[object]:
            try:
                return [original(*args)]
            except OSError as error:
                if error.errno not in _HELD:
                    raise
                return []

        def wait_for_lock(host: Host, command: int, args: tuple[object, ...]) -> object:
            def wait() -> object:
                if current_host() is host and (host.is_carrier or host.task.has_alarms):
                    again = partial(attempt, args[0], command, *args[2:])
                    return poll_until(again, "a file lock")[0]
                return original(*args)

            wait.__qualname__ = original.__name__  # A dump shows this.
            return wait() if host.task.has_alarms else blocking_unbounded(wait)

        def call(*args: object, **kwargs: object) -> object:
            host = current_host()
            if not host.cooperative or kwargs or len(args) < 2 or not isinstance(args[1], int):
                return original(*args, **kwargs)
            command = without_waiting(args[1])
            if command is None:
                return original(*args)

            taken = attempt(args[0], command, *args[2:])
            return taken[0] if taken else wait_for_lock(host, command, args)

        return call

    return policy


_FCNTL_COMMANDS = {
    getattr(fcntl, name + "W"): getattr(fcntl, name)
    for name in ("F_SETLK", "F_OFD_SETLK")
    if hasattr(fcntl, name)
}
by_flags = _file_lock(
    lambda flags: flags | fcntl.LOCK_NB if flags in (fcntl.LOCK_SH, fcntl.LOCK_EX) else None
)
by_fcntl_command = _file_lock(_FCNTL_COMMANDS.get)
by_lockf_command = _file_lock({os.F_LOCK: os.F_TLOCK}.get)
