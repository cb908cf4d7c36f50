"""Namespaces, capabilities and seccomp filters, which only an OS thread can inherit.

A thread takes them from the kernel thread that starts it, and they cannot be copied later. So when
a thread has others than the carriers, `threading.Thread` starts OS threads for it. Comparing takes
a dozen reads of /proc, so it is done only in a program that has reached for such a call.
"""

import ctypes
import posix
import sys
from collections.abc import Callable

from vthreads._core import current_task, status
from vthreads._cpython.patching import wrap
from vthreads._gates import kernel_state
from vthreads._os import libc
from vthreads._os.unpatched import os

_CALLS_IN_C = {"setns", "unshare", "capset", "cap_set_proc", "setfsuid", "seccomp_load"}
_STATUS_LINES = (b"Uid", b"Gid", b"Cap", b"NoNewPrivs", b"Seccomp")

_may_differ = False


def _confinement_of(thread: str) -> list[object]:
    """`thread` is its folder in /proc."""
    links = [os.readlink(f"{thread}/ns/{name}") for name in os.listdir(f"{thread}/ns")]
    lines = libc.read_start(f"{thread}/status").splitlines()
    return [*links, *(line for line in lines if line.startswith(_STATUS_LINES))]


def differs_from_carriers() -> bool:
    """Whether the current thread is confined otherwise than a new virtual thread would be."""
    if not _may_differ or (current_task().virtual and current_task().shadow is None):
        return False
    carriers = status.carriers()
    if not carriers:  # They will be started by this thread.
        return False
    kernel_state.visit_own_settings()
    try:
        own = _confinement_of("/proc/thread-self")
        return own != _confinement_of(f"/proc/self/task/{carriers[0].native_id}")
    except OSError:  # The thread has left /proc behind, or has a PID namespace with no process yet.
        return True


def _noting_call(original: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        global _may_differ
        _may_differ = True
        return original(*args, **kwargs)

    return call


def _noting_look_up(original: Callable[..., object]) -> Callable[..., object]:
    def look_up(library: ctypes.CDLL, name: object) -> object:
        global _may_differ
        _may_differ = _may_differ or (isinstance(name, str) and name in _CALLS_IN_C)
        return original(library, name)

    return look_up


def install() -> None:
    if sys.platform == "linux":
        wrap(posix, "setns", _noting_call)
        wrap(posix, "unshare", _noting_call)
        wrap(ctypes.CDLL, "__getitem__", _noting_look_up)
