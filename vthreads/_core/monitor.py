"""The monitor: an OS thread that watches the carriers, and sleeps when they all do.

It arms the tripwire of a carrier whose task has overrun its slice. A tripwire that stays silent
means that no Python code is running there: the carrier is pinned.
"""

from time import monotonic
from typing import TYPE_CHECKING

from vthreads._config import gil_enabled
from vthreads._core import collector
from vthreads._core.carrier import Carrier
from vthreads._core.pins import Pin
from vthreads._os import native, thread_state

if TYPE_CHECKING:
    from vthreads._core.runtime import Runtime

_TICK = 0.01
_SHORTEST_TICK = 0.0005
_PINNED_AFTER, _WORTH_REPORTING = 2, 8  # sightings at one instruction, a tick or so apart
_ALONE = 0.05  # a task that keeps nobody waiting is checked only for pins, and less often
# Without the GIL a tripwire stops every core, which may then take milliseconds to get going. So
# tasks that only compute take longer turns, and those end together on every carrier.
_SLICES_AMONG_PEERS, _LONGEST_BEAT = 10, 0.1


def _due(carrier: Carrier, progress: float, now: float) -> float:
    """When to arm the tripwire for a task that has been running since `progress`."""
    time_slice = carrier.pool.settings.time_slice
    if carrier.frozen:
        return progress
    if not time_slice and carrier.fresh:
        return progress + _TICK
    timer_is_due = any(deadline <= now for deadline, _ in carrier.timers.heap[:1])
    awaited = carrier.fresh or carrier.ready or carrier.yielded or carrier.watches.table
    if time_slice and (awaited or timer_is_due):
        return progress + min(time_slice, 2 * _TICK)
    has_peers = time_slice and carrier.preempted
    if gil_enabled():
        return progress + (min(time_slice, _ALONE) if has_peers else _ALONE)
    beat = min(time_slice * _SLICES_AMONG_PEERS, _LONGEST_BEAT) if has_peers else _LONGEST_BEAT
    return (round(progress / beat) + 1) * beat


class _Overrun:
    """A carrier with an armed tripwire."""

    def __init__(self, progress: float) -> None:
        self.progress = progress  # when it last ran Python code, as far as we know
        self.looks = self.sightings = 0
        self.looked_at = 0.0
        self.place: object = None
        self.pin: Pin | None = None


class Monitor:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._signal = native.Signal()
        self._mutex = native.Mutex()  # guards `asleep`, and with it who collects garbage
        self._overruns: dict[Carrier, _Overrun] = {}
        self.asleep = True

    def wake(self) -> None:
        """A carrier calls this before it runs anything, unless it has seen `asleep` false."""
        with self._mutex:
            collector.take_over()
            self.asleep = False
        self._signal.send()

    def run(self) -> None:
        thread_state.hide_from_tools()
        self._signal.wait()
        while True:
            pause = _TICK
            now = monotonic()
            for pool in self._runtime.pools:
                for carrier in pool.carriers:
                    pause = min(pause, self._look_at(carrier, now))
                pool.rebalance()
            collector.tick(now)
            self._signal.wait(None if self._fall_asleep() else max(pause, _SHORTEST_TICK))

    def _fall_asleep(self) -> bool:
        if not self._all_dozing():
            return False
        with self._mutex:
            self.asleep = True  # first, so that a carrier that wakes now is seen or calls `wake`
            if self._all_dozing():
                collector.hand_back()
            else:
                self.asleep = False
            return self.asleep

    def _all_dozing(self) -> bool:
        return not self._overruns and all(
            carrier.dozing for pool in self._runtime.pools for carrier in pool.carriers
        )

    def _look_at(self, carrier: Carrier, now: float) -> float:
        """Return how soon to look again."""
        time_slice = carrier.pool.settings.time_slice or _TICK
        progress = max(carrier.mounted_at, carrier.answered_at)
        idle = carrier.task is carrier.idle_task or carrier.halted
        overrun = self._overruns.get(carrier)
        if overrun is not None and (idle or progress != overrun.progress):
            self._settle(carrier, now)
            overrun = None
        if idle:
            return time_slice
        due = _due(carrier, progress, now)
        if now < due:
            return min(due - now, time_slice)
        if overrun is None:
            overrun = self._overruns[carrier] = _Overrun(progress)
        overrun.looks += 1
        if overrun.looks > 1 and now - overrun.looked_at >= _TICK / 2:
            self._check_for_pin(carrier, overrun, now)
        carrier.tripwire.arm(overrun.looks)
        return time_slice if overrun.looks < 3 else _TICK

    def _check_for_pin(self, carrier: Carrier, overrun: _Overrun, now: float) -> None:
        # Count sightings, not time: a collection or a busy machine can stop every thread at once.
        place = carrier.tripwire.call_in_progress()
        overrun.sightings = overrun.sightings + 1 if place and place == overrun.place else 1
        overrun.place, overrun.looked_at = place, now
        if overrun.pin is None and overrun.sightings >= _PINNED_AFTER:
            overrun.pin = Pin(carrier, overrun.progress)
            carrier.pinned = True
        elif overrun.pin is not None and overrun.sightings >= _WORTH_REPORTING:
            overrun.pin.lasts(now)

    def _settle(self, carrier: Carrier, now: float) -> None:
        pin = self._overruns.pop(carrier).pin
        carrier.tripwire.disarm()
        carrier.pinned = False
        if pin is not None:
            pin.ends(now)

    def report_open_pins(self) -> None:
        for overrun in list(self._overruns.values()):
            if overrun.pin is not None:
                overrun.pin.ends(monotonic())
