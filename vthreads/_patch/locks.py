"""Locks and conditions: new ones are virtual, and existing C ones are adopted."""

import _thread
import threading
from collections.abc import Callable

from vthreads._cpython.patching import rebind, replace
from vthreads._os import unpatched
from vthreads._speedups import fast_paths
from vthreads._sync import adopted, condition
from vthreads._sync.lock import Lock, RLock


def install() -> None:
    for name in ("acquire", "acquire_lock", "__enter__"):
        replace(unpatched.LockType, name, adopted.acquire)
    for name in ("release", "release_lock", "__exit__"):
        replace(unpatched.LockType, name, adopted.release)
    methods: dict[str, Callable[..., object]] = {
        "acquire": adopted.acquire_reentrant,
        "__enter__": adopted.acquire_reentrant,
        "release": adopted.release_reentrant,
        "__exit__": adopted.release_reentrant,
        "_is_owned": adopted.is_owned,
        "_recursion_count": adopted.recursion_count,
        "_release_save": adopted.release_save,
        "_acquire_restore": adopted.acquire_restore,
        "_at_fork_reinit": adopted.reinit_reentrant,
    }
    for name, method in methods.items():
        replace(unpatched.RLockType, name, method)

    replace(_thread, "allocate_lock", Lock)
    replace(_thread, "allocate", Lock)
    rebind(_thread, "LockType", Lock)
    rebind(_thread, "RLock", RLock)
    rebind(threading, "Lock", Lock)
    rebind(threading, "_CRLock", RLock)
    replace(threading.Condition, "wait", condition.wait)
    replace(threading.Condition, "notify", condition.notify)
    enter, leave = threading.Condition.__enter__, threading.Condition.__exit__
    if fast_paths.ENTERS_IN_C:
        replace(threading.Condition, "__enter__", fast_paths.instead_of(enter, "condition_enter"))
    replace(threading.Condition, "__exit__", fast_paths.instead_of(leave, "condition_exit"))
