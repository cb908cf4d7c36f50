"""Finds the calls that hold up a carrier, and tells them from a machine that is merely busy.

A call that has released the GIL is seen at one instruction, look after look, while the preemption
request stays silent. A call that keeps the GIL stops the monitor too, so it shows only afterwards,
as the time that the monitor waited for the GIL. Either way the time is a lower bound: it leaves out
what the carrier spent waiting for a core or for the GIL, and any time that the whole process stood
still. Only the monitor's thread runs this code.
"""

import sys
from types import CodeType
from typing import NamedTuple

from vthreads._config import PACKAGE, gil_enabled
from vthreads._core.blocking_calls import shadows
from vthreads._core.monitor.pins import SHORTEST_STALL, Stall
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.scheduler.pool import Pool
from vthreads._core.task import HALTED
from vthreads._cpython.patching import original
from vthreads._cpython.preemption_requests import PreemptionRequest
from vthreads._os import thread_usage
from vthreads._os.thread_usage import Usage
from vthreads._os.unpatched import get_native_id

_CLOSE_LOOK = 0.001  # Looks are this far apart during a young stall, and for a while after one.
_CLOSE_FOR = 0.25
_OVERSLEEP = 0.002  # The monitor may wake this late without the process having stood still.
_FEW_JOURNEYS = 2  # A carrier that has travelled more often than this is unlikely to stay put.
_FRAMES = 40
_NEVER = float("inf")

_switch_interval = original(sys.getswitchinterval)


class Interval(NamedTuple):
    """The time from one look to the next, as the monitor lived it."""

    now: float
    watched: float  # The process is known not to have stood still for this long.
    gil_wait: float  # The monitor is known to have waited for the GIL for this long.
    contended: bool  # Another thread had the GIL when the monitor woke.
    process: Usage  # This is of all threads, less the monitor's sleeps.


class Stopwatch:
    """A thread that waits for the GIL wakes once every switch interval, which the kernel counts."""

    def __init__(self) -> None:
        self._then = self._queued = 0.0
        self._sleeps, self._process = thread_usage.own_sleeps(), thread_usage.of_process()

    def lap(self, now: float, pause: float) -> Interval:
        """`pause` is how long the monitor meant to sleep."""
        sleeps, queued = thread_usage.own_sleeps(), thread_usage.queued(get_native_id())
        # One sleep was the pause, and the last wait for the GIL was cut short by getting it.
        timeouts = max(sleeps - self._sleeps - 2, 0) if gil_enabled() else 0
        elapsed = now - self._then
        explained = pause + queued - self._queued
        late = max(elapsed - explained, 0)
        gil_wait = min(late, timeouts * _switch_interval())
        process = thread_usage.of_process()
        used = process.since(self._process).since(Usage(sleeps=sleeps - self._sleeps))
        self._then, self._sleeps, self._queued, self._process = now, sleeps, queued, process
        watched = min(elapsed, explained + gil_wait + _OVERSLEEP)
        return Interval(now, watched, gil_wait, gil_enabled() and late > _OVERSLEEP, used)


def time_in_call(interval: Interval, usage: Usage | None) -> float:
    """For a carrier that was in one call, without the GIL, for the whole interval."""
    if usage is None:
        return 0 if interval.contended else interval.watched
    if usage.runnable:  # It may have been queueing for a core all along.
        return usage.cpu
    waiting_for_gil = 2 * usage.sleeps * _switch_interval() if interval.contended else 0
    return max(usage.cpu, interval.watched - usage.queued - waiting_for_gil)


def time_with_gil(interval: Interval, usage: Usage, turn: float) -> float:
    """How long a carrier, `turn` seconds into a turn, kept the GIL after being asked for it."""
    switch = _switch_interval()
    kept = min(interval.gil_wait, turn) - switch - usage.queued
    others = interval.process.since(usage)
    if others.sleeps <= 0 and others.cpu < switch / 2:  # No other thread can have had the GIL.
        doubt = 0.0
    # A carrier that took turns with other threads, or only waited for them, has slept often.
    elif usage.cpu >= 0.8 * kept:
        doubt = max(usage.sleeps - 2, 0) * switch / 2
    else:
        doubt = 2 * usage.sleeps * switch
    return kept if kept - doubt >= SHORTEST_STALL else 0


class StallWatch:
    """It follows one carrier."""

    def __init__(self, pool: Pool, carrier: Carrier, request: PreemptionRequest) -> None:
        self._pool, self._carrier, self._request = pool, carrier, request
        self._whereabouts = shadows.Whereabouts(carrier.native_id, 0)
        self._totals: Usage | None = Usage()
        self._progress = 0.0  # The carrier last ran Python code then, as of the last look.
        # The preemption request was armed with the carrier at this instruction.
        self._place: tuple[CodeType, int] | None = None
        self._seconds = 0.0
        self._stall: Stall | None = None
        self._close_until = 0.0

    @property
    def is_following(self) -> bool:
        return self._place is not None

    def look(self, interval: Interval) -> float:
        """Return how soon to look again."""
        carrier = self._carrier
        progress = max(carrier.mounted_at, carrier.answered_at)
        idle = carrier.task is carrier.idle_task or carrier.state is HALTED
        moved, self._progress = progress != self._progress, progress
        usage = self._usage() if moved or not idle else None
        if self._place and not (idle or moved) and self._request.call_in_progress() == self._place:
            self._add(time_in_call(interval, usage), keeps_gil=False)
        else:
            self.finish()
            if not idle:
                self._begin(interval, usage)
        if self._stall is not None and not self._stall.is_pin:
            self._close_until = interval.now + _CLOSE_FOR
        is_young = self._place and self._stall is None
        return _CLOSE_LOOK if is_young or interval.now < self._close_until else _NEVER

    def _begin(self, interval: Interval, usage: Usage | None) -> None:
        turn = interval.now - self._progress
        worth_a_tripwire = _CLOSE_LOOK / 2 if interval.now < self._close_until else SHORTEST_STALL
        if usage is not None and (kept := time_with_gil(interval, usage, turn)):
            self._add(kept, keeps_gil=True)
            self.finish()
            self._close_until = interval.now + _CLOSE_FOR
        elif turn >= worth_a_tripwire and self._may_be_in_a_call(interval, usage):
            self._place = self._request.call_in_progress()
            if self._place:
                self._request.arm(2)
                # This call may end before it is proved long, so look closely for the next one.
                if turn >= SHORTEST_STALL and not self._place[0].co_filename.startswith(PACKAGE):
                    self._close_until = interval.now + _CLOSE_FOR

    def _may_be_in_a_call(self, interval: Interval, usage: Usage | None) -> bool:
        """A request slows the code that it is set on, so Python code should not get one."""
        if self._carrier.pinned or (gil_enabled() and not interval.contended):
            return True
        return (
            usage is not None and not usage.runnable and not (interval.contended and usage.sleeps)
        )

    def _add(self, seconds: float, keeps_gil: bool) -> None:
        self._seconds += seconds
        if self._stall is None and self._seconds >= SHORTEST_STALL:
            frames = self._request.stack(_FRAMES)
            self._stall = Stall(self._pool, self._carrier, frames, keeps_gil)
        if self._stall is not None:
            self._stall.has_lasted(self._seconds)

    def finish(self) -> None:
        if self._place is not None:
            self._request.disarm()
        if self._stall is not None:
            self._stall.ends()
        self._place, self._stall, self._seconds = None, None, 0.0

    def report_if_open(self) -> None:
        """Any thread may call this, as the process exits."""
        if (stall := self._stall) is not None:
            stall.ends()

    def _usage(self) -> Usage | None:
        """Since the last reading. A carrier may have travelled among shadows' kernel threads."""
        carrier, before = self._carrier, self._whereabouts
        now = self._whereabouts = shadows.whereabouts(carrier.idle_task.ident) or before
        journeys = now.journeys - before.journeys
        earlier, self._totals = self._totals, None
        if journeys <= _FEW_JOURNEYS:
            self._totals = thread_usage.of(now.kernel_id)
        if not journeys:
            return self._totals and self._totals.since(earlier or self._totals)
        return Usage(sleeps=journeys, runnable=not self._totals or self._totals.runnable)
