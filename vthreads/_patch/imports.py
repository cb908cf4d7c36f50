"""The import system's global lock. Its per-module locks stand on the patched `_thread`."""

import _imp

from vthreads._core import atomic_step, lifecycle
from vthreads._cpython.patching import original, replace
from vthreads._sync.lock import RLock

# The C lock belongs to an OS thread. A finder that parks with it would stop other carriers dead.
_lock = RLock()
_release_in_c, _held_in_c = original(_imp.release_lock), original(_imp.lock_held)


@atomic_step
def _acquire() -> None:
    if not _lock.acquire(False):
        _lock._acquire_regardless()


@atomic_step
def _release() -> None:
    try:
        _lock.release()
    except RuntimeError:
        if _lock._is_owned():
            raise
        _release_in_c()  # taken before patching, or not at all


def _after_fork() -> None:
    if not _lock._is_owned():
        _lock._at_fork_reinit()


def install() -> None:
    replace(_imp, "acquire_lock", _acquire)
    replace(_imp, "release_lock", _release)
    replace(_imp, "lock_held", lambda: _lock.locked() or _held_in_c())
    lifecycle.reset_in_child.add(lifecycle.Stage.LOCKS, _after_fork)
