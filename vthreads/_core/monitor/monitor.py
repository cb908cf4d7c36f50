"""The monitor: an OS thread that watches the carriers, and sleeps when they all do.

It arms the tripwire of a carrier whose task has overrun its slice. A tripwire that stays silent
means that no Python code is running there: the carrier is pinned.
"""

from collections.abc import Callable, Sequence

from vthreads._config import gil_enabled
from vthreads._core import notices
from vthreads._core.monitor import collector
from vthreads._core.monitor.pins import Pin
from vthreads._core.monitor.standby import standby
from vthreads._core.scheduler.carrier import Carrier, PoolState
from vthreads._core.scheduler.pool import Pool
from vthreads._core.task import DOZING, HALTED
from vthreads._cpython import sections
from vthreads._cpython.tripwire import Tripwire
from vthreads._os.unpatched import monotonic

_TICK = 0.01
_SHORTEST_TICK = 0.0005
# These count how often a thread is seen at one instruction, a tick or so apart.
_PINNED_AFTER, _WORTH_REPORTING = 2, 8
_ALONE = 0.05  # A task that keeps nobody waiting is checked only for pins, and less often.
# Without the GIL a tripwire stops every core, which may then take milliseconds to get going. So
# tasks that only compute take longer turns, and those end together on every carrier.
_SLICES_AMONG_PEERS, _LONGEST_BEAT = 10, 0.1


def _due(carrier: Carrier, progress: float, now: float) -> float:
    """When to arm the tripwire for a task that has been running since `progress`."""
    time_slice = carrier.pool.settings.time_slice
    if carrier.pool.state is PoolState.EXITING:
        return progress
    if not time_slice and carrier.queues.unstarted:
        return progress + _TICK
    timer_is_due = any(deadline <= now for deadline, _ in carrier.timers.heap[:1])
    queues = carrier.queues
    awaited = queues.unstarted or queues.ready or queues.yielded or carrier.reactor.table
    if time_slice and (awaited or timer_is_due):
        return progress + min(time_slice, 2 * _TICK)
    has_peers = time_slice and carrier.queues.preempted
    if gil_enabled():
        return progress + (min(time_slice, _ALONE) if has_peers else _ALONE)
    beat = min(time_slice * _SLICES_AMONG_PEERS, _LONGEST_BEAT) if has_peers else _LONGEST_BEAT
    return (round(progress / beat) + 1) * beat


class _Overrun:
    """A carrier with an armed tripwire."""

    def __init__(self, progress: float) -> None:
        self.progress = progress  # It last ran Python code then, as far as we know.
        self.looks = self.sightings = 0
        self.looked_at = 0.0
        self.place: object = None
        self.pin: Pin | None = None


class Monitor:
    def __init__(self, pools: Callable[[], Sequence[Pool]]) -> None:
        self._pools = pools
        self._overruns: dict[Carrier, _Overrun] = {}

    def run(self) -> None:
        sections.stay_inside()
        standby.signal.wait()
        notices.keep_running("monitor", self._watch)

    def _watch(self) -> None:
        while True:
            pause = _TICK
            now = monotonic()
            for pool in self._pools():
                for carrier in pool.carriers:
                    if carrier.tripwire is not None:
                        pause = min(pause, self._look_at(pool, carrier, carrier.tripwire, now))
                pool.rebalance()
            collector.tick(now)
            asleep = standby.fall_asleep(self._all_dozing)
            standby.signal.wait(None if asleep else max(pause, _SHORTEST_TICK))

    def _all_dozing(self) -> bool:
        return not self._overruns and all(
            carrier.state is DOZING for pool in self._pools() for carrier in pool.carriers
        )

    def _look_at(self, pool: Pool, carrier: Carrier, tripwire: Tripwire, now: float) -> float:
        """Return how soon to look again."""
        time_slice = carrier.pool.settings.time_slice or _TICK
        progress = max(carrier.mounted_at, carrier.answered_at)
        idle = carrier.task is carrier.idle_task or carrier.state is HALTED
        overrun = self._overruns.get(carrier)
        if overrun is not None and (idle or progress != overrun.progress):
            self._settle(carrier, tripwire, now)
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
            self._check_for_pin(pool, carrier, tripwire, now)
        tripwire.arm(overrun.looks)
        return time_slice if overrun.looks < 3 else _TICK

    def _check_for_pin(self, pool: Pool, carrier: Carrier, tripwire: Tripwire, now: float) -> None:
        overrun = self._overruns[carrier]
        # Count sightings, not time: a collection or a busy machine can stop every thread at once.
        place = tripwire.call_in_progress()
        overrun.sightings = overrun.sightings + 1 if place and place == overrun.place else 1
        overrun.place, overrun.looked_at = place, now
        if overrun.pin is None and overrun.sightings >= _PINNED_AFTER:
            overrun.pin = Pin(pool, carrier, tripwire.stack(40), overrun.progress)
            carrier.pinned = True
        elif overrun.pin is not None and overrun.sightings >= _WORTH_REPORTING:
            overrun.pin.lasts(now)

    def _settle(self, carrier: Carrier, tripwire: Tripwire, now: float) -> None:
        pin = self._overruns.pop(carrier).pin
        tripwire.disarm()
        carrier.pinned = False
        if pin is not None:
            pin.ends(now)

    def report_open_pins(self) -> None:
        for overrun in list(self._overruns.values()):
            if overrun.pin is not None:
                overrun.pin.ends(monotonic())
