"""How long a call has held up a carrier, as opposed to a machine that is merely busy.

A call that has released the GIL is timed from one of the monitor's looks to the next. A call that
keeps the GIL stops the monitor too, so it shows only afterwards, as the time that the monitor
waited for the GIL. Either way the time is a lower bound: it leaves out what the carrier spent
waiting for a core or for the GIL, and any time that the whole process stood still.
"""

import sys
from typing import NamedTuple

from vthreads._config import gil_enabled
from vthreads._core.blocking_calls import shadows
from vthreads._core.monitor.stalls import SHORTEST_STALL
from vthreads._core.scheduler.carrier import Carrier
from vthreads._cpython.patching import original
from vthreads._os import thread_usage
from vthreads._os.thread_usage import Usage
from vthreads._os.unpatched import get_native_id

_OVERSLEEP = 0.002  # The monitor may wake this late without the process having stood still.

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


class UsageMeter:
    """It reads what the kernel knows of one carrier, which may travel among kernel threads."""

    def __init__(self, carrier: Carrier) -> None:
        self._ident = carrier.ident
        self._whereabouts = shadows.Whereabouts(carrier.native_id, 0)
        self._totals: Usage | None = Usage()

    def read(self) -> Usage | None:
        """The usage since the last reading, or None if the system does not tell."""
        before, earlier = self._whereabouts, self._totals
        now = self._whereabouts = shadows.whereabouts(self._ident) or before
        totals = self._totals = thread_usage.of(now.kernel_id)
        if now.journeys != before.journeys:  # The two readings are of different kernel threads.
            return Usage(
                sleeps=now.journeys - before.journeys, runnable=not totals or totals.runnable
            )
        return totals and totals.since(earlier or totals)
