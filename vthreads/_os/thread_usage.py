"""What the kernel knows of an OS thread's time: whether it ran, queued for a core, or slept.

Only Linux tells. Elsewhere the answers are None or zero.
"""

import re
import resource
from typing import NamedTuple

from vthreads._cpython.patching import original
from vthreads._os import libc

_STATUS = re.compile(rb"\nState:\s+(\w).*\nvoluntary_ctxt_switches:\s+(\d+)", re.DOTALL)
_THIS_THREAD: int | None = getattr(resource, "RUSAGE_THREAD", None)
_getrusage = original(resource.getrusage)


class Usage(NamedTuple):
    """Totals since the thread began, or the difference between two readings."""

    cpu: float = 0.0
    queued: float = 0.0  # seconds of waiting for a core, not counting a wait that still goes on
    sleeps: int = 0
    runnable: bool = False  # at the later reading

    def since(self, earlier: "Usage") -> "Usage":
        cpu, queued = self.cpu - earlier.cpu, self.queued - earlier.queued
        return Usage(cpu, queued, self.sleeps - earlier.sleeps, self.runnable)


def _times(native_id: int) -> tuple[float, float]:
    cpu, queued, _ = libc.read_start(f"/proc/self/task/{native_id}/schedstat").split()
    return int(cpu) / 1e9, int(queued) / 1e9


def of(native_id: int) -> Usage | None:
    try:
        cpu, queued = _times(native_id)
        status = _STATUS.search(libc.read_start(f"/proc/self/task/{native_id}/status"))
    except ValueError:
        return None
    if status is None:
        return None
    return Usage(cpu, queued, int(status[2]), status[1] == b"R")


def queued(native_id: int) -> float:
    """`Usage.queued` alone, which is cheaper."""
    try:
        return _times(native_id)[1]
    except ValueError:
        return 0.0


def of_process() -> Usage:
    """All threads together, without `queued`."""
    total = _getrusage(resource.RUSAGE_SELF)
    return Usage(total.ru_utime + total.ru_stime, sleeps=total.ru_nvcsw)


def own_sleeps() -> int:
    """How many times the calling thread has slept."""
    return 0 if _THIS_THREAD is None else _getrusage(_THIS_THREAD).ru_nvcsw
