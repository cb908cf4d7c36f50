"""Keeps garbage collections off a thread that is describing the process.

A collection runs finalizers on whichever thread set it off, and they may need a stuck thread's
lock. Reading a great many threads would also set off many, each of them slow.

There is no lock here, since a collection could start, and stick, in the thread that held it.
"""

import contextlib
from collections.abc import Iterator

from vthreads._os import unpatched
from vthreads._os.unpatched import gc

_HEADROOM = 200  # objects that the thread can make afterwards without setting one off
_PATIENCE = 0.2

_pauses: list[None] = []  # one for each in progress
_owed: list[None] = []  # not empty if collection was on, and so must be turned on again


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    _pauses.append(None)
    try:
        if gc.isenabled():
            _owed.append(None)
            gc.disable()
        yield
    finally:
        with contextlib.suppress(IndexError):  # a fork has ended it
            _pauses.pop()
        if _owed and not _pauses:
            if 0 < gc.get_threshold()[0] < gc.get_count()[0] + _HEADROOM:
                _resume_elsewhere()
            else:
                _resume()


def _resume() -> None:
    if _owed and not _pauses:
        _owed.clear()
        gc.enable()


def _resume_elsewhere() -> None:
    """A collection is due. If it sticks on another thread, no second one can start on this."""
    begun, collected = unpatched.Signal(), unpatched.Signal()

    def set_off() -> None:
        begun.send()
        _resume()
        _ = [set[None]() for _ in range(_HEADROOM)]
        collected.send()

    try:
        unpatched.start_thread(set_off, ())
    except RuntimeError:
        _resume()
    else:
        begun.wait(10 * _PATIENCE)
        collected.wait(_PATIENCE)


def after_fork() -> None:
    _pauses.clear()
    _resume()
