"""One sample of a profile: where each thread is, what it waits for, and the time that stands for.

Threads that are on an OS thread are all read. Of the others only a few are, different ones each
time, so a sample costs about the same however many there are.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from vthreads._config import PACKAGE
from vthreads._core import Carrier, Host, Task, known_hosts, runtime, shadows
from vthreads._cpython import threads
from vthreads._diagnostics import stacks
from vthreads._diagnostics.snapshot import Record, Snapshot
from vthreads._diagnostics.spread import spread
from vthreads._diagnostics.stacks import Frame, StackTable
from vthreads._os import thread_usage
from vthreads._os.unpatched import time

# A thread's state in a profile is one of these, or the kind of its wait as a dump gives it.
RUNNING, READY, PINNED, BLOCKING_CALL = "running", "ready", "pinned", "blocking call"

_UNMOUNTED = 24  # So many of the threads that are not on an OS thread are read in each sample.
_MAY_COMPUTE = (BLOCKING_CALL, "C call")
_SCHEDULER = (Frame("<vthreads>", 0, "scheduler"),)
_BUSY = 0.25  # An OS thread is busy if it has used this share of a core since the last sample.


class _OsThread(NamedTuple):
    ident: int
    host: Host | None
    task: Task | None
    frame: FrameType
    used: float  # This is its processor time since the last sample.

    @property
    def thread_ident(self) -> int:
        """That of the virtual or platform thread which is on it."""
        return self.ident if self.task is None else self.task.ident


def _processor_time(os_ident: int, host: Host | None) -> float | None:
    """An OS thread's total so far, where the system tells."""
    if (seconds := shadows.processor_time(os_ident)) is not None:
        return seconds
    native_id = getattr(host, "native_id", None)
    if native_id is None:
        native_id = getattr(threads.platform_thread(os_ident), "_native_id", None)
    if native_id is None or sys.platform != "linux":
        return None
    # `pthread_getcpuclockid` makes this same number, but can crash if the thread has just ended.
    try:
        return time.clock_gettime(~native_id << 3 | 6)
    except OSError:
        return None


class Sampler:
    """Use it on an OS thread of the runtime's own, with collection paused."""

    def __init__(self, cpu: bool) -> None:
        self.table = StackTable()
        self.seconds: defaultdict[tuple[int, str], float] = defaultdict(float)  # by stack and state
        self.busy_threads = 0
        self._cpu = cpu
        self._turn = 0
        # These two are by OS thread.
        self._clocks: dict[int, float] = {}
        self._unplaced: defaultdict[int, float] = defaultdict(float)

    def take(self, elapsed: float) -> None:
        """Add to `seconds` a sample that stands for the last `elapsed` seconds."""
        os_threads = list(self._os_threads(elapsed))
        self.busy_threads = sum(each.used > _BUSY * elapsed for each in os_threads)
        self._turn += 1
        weights: defaultdict[Task, float] = defaultdict(float)
        if not self._cpu:
            for task, weight in spread(runtime.tasks(), _UNMOUNTED, self._turn):
                weights[task] += weight
        mounted = [each.task for each in os_threads if each.task is not None and each.task.virtual]
        records = Snapshot([*mounted, *weights], table=self.table).records
        for each in os_threads:
            record = records.pop(each.thread_ident, None)
            if self._cpu:
                self._place_processor_time(each, record, elapsed)
            elif record is not None:
                self.seconds[record.stack, _state_of(each, record, elapsed)] += elapsed
        for task, weight in weights.items():
            if (record := records.get(task.ident)) is not None:
                state = READY if record.wait is None else record.wait.kind
                self.seconds[record.stack, state] += weight * elapsed

    def _os_threads(self, elapsed: float) -> Iterator[_OsThread]:
        hosts = known_hosts()
        for ident, task, frame in stacks.running():
            host = hosts.get(ident)
            total = _processor_time(ident, host)
            if total is None:
                used = elapsed if task is not None and task.virtual else 0
            else:
                # The ident may be new, or have passed to a new thread.
                earlier, self._clocks[ident] = self._clocks.get(ident, float("inf")), total
                used = total - earlier if earlier <= total else min(total, elapsed)
            yield _OsThread(ident, host, task, frame, used)

    def _place_processor_time(self, each: _OsThread, record: Record | None, elapsed: float) -> None:
        """The time of an OS thread that is waiting now goes to where it is next seen to run."""
        self._unplaced[each.ident] += each.used
        if record is None:
            if not isinstance(each.host, Carrier) or each.host.is_asleep:
                return
            stack = self.table.number(_SCHEDULER)
        elif _state_of(each, record, elapsed) == RUNNING or (
            record.wait is not None and record.wait.kind in _MAY_COMPUTE and each.used
        ):
            stack = record.stack
        else:
            return
        self.seconds[stack, RUNNING] += self._unplaced.pop(each.ident)


def _state_of(each: _OsThread, record: Record, elapsed: float) -> str:
    if record.wait is not None:
        return record.wait.kind
    if each.used > _BUSY * elapsed:
        return RUNNING
    if isinstance(each.host, Carrier):
        if each.used:
            return RUNNING
        # It may only have been waiting for a core.
        usage = thread_usage.of(shadows.kernel_id_of(each.ident, each.host.native_id))
        return RUNNING if usage is not None and usage.runnable else PINNED
    # A platform thread waits inside C, and a patched call leaves a frame of ours above that.
    in_patched_call = each.frame.f_code.co_filename.startswith(PACKAGE)
    return RUNNING if each.used and not in_patched_call else BLOCKING_CALL
