"""What must stay flat, read between laps, when no round is running."""

import gc
import sys
from time import monotonic
from typing import NamedTuple

import psutil

from tests.support import lasting_descriptors
from vthreads._config import FREE_THREADED
from vthreads._core import runtime
from vthreads._gates import gating
from vthreads._os import unpatched

SETTLING = 10  # seconds for idle carriers to retire
# Bounded caches (idle greenlets, spent timers, the allocator's arenas) may still be filling.
# Without the GIL the allocator also keeps freed pages, in segments of 32 MB, so that the resident
# size swings by more than one of those from lap to lap while the count of blocks stays level.
_SPARE_BLOCKS, _SPARE_MEGABYTES = 30_000, 30 + 2 * 32 * FREE_THREADED
_IDLE_SHADOWS = 32


class Reading(NamedTuple):
    virtual_threads: int
    os_threads: int  # Idle shadows are left out, as far as their cap.
    descriptors: int
    blocks: int
    megabytes: int
    kept_shadows: int = 0

    def __str__(self):
        return ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in self._asdict().items())


def read():
    if FREE_THREADED:  # CPython keeps copies of the bytecode for the most OS threads it has seen.
        sys._clear_internal_caches()
    gc.collect()
    process, shadows = psutil.Process(), gating.status()
    return Reading(
        runtime.thread_count(),
        process.num_threads() - min(shadows.shadows, _IDLE_SHADOWS),
        lasting_descriptors(),
        sys.getallocatedblocks(),
        process.memory_info().rss >> 20,
        shadows.kept_shadows,
    )


def leaked_handles(reading, idle):
    """Threads and descriptors have no allowance: each lap must give back all that it took."""
    return [
        f"{name} went from {getattr(idle, name)} to {getattr(reading, name)}"
        for name in ("virtual_threads", "os_threads", "descriptors", "kept_shadows")
        if getattr(reading, name) > getattr(idle, name)
    ]


def read_settled(idle):
    deadline = monotonic() + SETTLING
    while leaked_handles(reading := read(), idle) and monotonic() < deadline:
        unpatched.sleep(0.05)
    return reading


def leaked_memory(readings):
    """Compare the lowest of the last third with the highest of the first, which is warm-up."""
    third = max(len(readings) // 3, 1)
    leaks = []
    for name, spare in (("blocks", _SPARE_BLOCKS), ("megabytes", _SPARE_MEGABYTES)):
        values = [getattr(reading, name) for reading in readings]
        early, late = max(values[:third]), min(values[-third:])
        if late > early + spare:
            leaks.append(f"{name} grew from {early} to {late}")
    return leaks
