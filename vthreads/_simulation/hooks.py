"""All that is patched while a simulation runs. Threads outside it are passed through."""

import _posixsubprocess
import _socket
import contextlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator

from vthreads._core import atomic, lifecycle
from vthreads._cpython.temporary_patches import Function, Maker, TemporaryPatches
from vthreads._os import unpatched
from vthreads._simulation import points, time_calls
from vthreads._simulation.errors import Unwind
from vthreads._simulation.outside import GRACE_LEFT
from vthreads._simulation.run import current_run
from vthreads._sync import adopted


def _noting(note: Function) -> Maker:
    """After each call by a simulated thread, call `note(the run's outside, result, *args)`."""

    def make(real: Function) -> Function:
        def call(*args: object, **kwargs: object) -> object:
            result = real(*args, **kwargs)
            if (run := current_run()) is not None:
                note(run.outside, result, *args)
            return result

        return call

    return make


def _failing_the_run(real: Function) -> Function:
    def excepthook(args: threading.ExceptHookArgs, /) -> None:
        run = current_run()
        if run is None or args.exc_value is None:
            real(args)
        elif not isinstance(args.exc_value, SystemExit):
            run.fail(args.exc_value)

    return excepthook


def _never_when_simulated(real: Function) -> Function:
    """Looking again at a lock from before patching would keep the clock going in a deadlock."""
    return lambda lock: real(lock) if current_run() is None else None


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """An executor's worker would log that it was unwound."""
    return not (record.exc_info and isinstance(record.exc_info[1], Unwind))


_patches = TemporaryPatches()
time_calls.add_to(_patches)
_patches.add(threading, "excepthook", _failing_the_run)
_patches.add(adopted._AdoptedLock, "_recheck", _never_when_simulated)
_patches.add(adopted._AdoptedRLock, "_recheck", _never_when_simulated)

_NOTES: list[tuple[object, str, Function]] = [
    (socket.socket, "__init__", lambda outside, _, sock, *rest: outside.endpoints.add_socket(sock)),
    (
        socket.socket,
        "sendto",
        lambda outside, _, sock, *rest: outside.endpoints.add_destination(sock, rest[-1]),
    ),
    (
        _socket,
        "socketpair",
        lambda outside, pair, *_: outside.endpoints.add_pair(end.fileno() for end in pair),
    ),
    (os, "pipe pipe2", lambda outside, fds, *_: outside.endpoints.add_pair(fds)),
    (os, "eventfd", lambda outside, fd, *_: outside.endpoints.add_pair([fd])),
    (os, "fork posix_spawn posix_spawnp", lambda outside, pid, *_: outside.children.add(pid)),
    (_posixsubprocess, "fork_exec", lambda outside, pid, *_: outside.children.add(pid)),
    (os, "waitpid", lambda outside, _, pid, *rest: pid > 0 and outside.children.add(pid)),
    (threading.Condition, "__init__", lambda outside, _, made, *rest: setattr(made, GRACE_LEFT, 0)),
]
for _owner, _names, _note in _NOTES:
    for _name in _names.split():
        _patches.add(_owner, _name, _noting(_note))

_EXECUTORS_LOG = logging.getLogger("concurrent.futures")


def _switch_on() -> None:
    time_calls.patch_datetime()
    _patches.switch_on()
    _EXECUTORS_LOG.addFilter(_is_worth_logging)


def _switch_off() -> None:
    _EXECUTORS_LOG.removeFilter(_is_worth_logging)
    _patches.switch_off()


class _Switch:
    """It is on for as long as any thread needs it."""

    def __init__(self, on: Callable[[], None], off: Callable[[], None]) -> None:
        self._on, self._off = on, off
        self._users = 0
        self._new_mutex()
        lifecycle.reset_in_child.add(lifecycle.Stage.TOOLS, self._new_mutex)

    def _new_mutex(self) -> None:
        self._mutex = unpatched.Mutex()

    @atomic
    def __enter__(self) -> None:
        with self._mutex:
            if not self._users:
                self._on()
            self._users += 1

    @atomic
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with self._mutex:
            self._users -= 1
            if not self._users:
                self._off()


simulating = _Switch(_switch_on, _switch_off)
_points = _Switch(points.switch_on, points.switch_off)


@contextlib.contextmanager
def exploring() -> Iterator[None]:
    """As `simulating`, with switch points."""
    with simulating, _points:
        yield
