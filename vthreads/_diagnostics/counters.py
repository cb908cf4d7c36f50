"""`stats`: counts that are worked out when asked for, so that they cost the hot paths nothing."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from vthreads._core import runtime, stalls, status
from vthreads._cpython import threads
from vthreads._cpython.threads import stdlib
from vthreads._threads.thread import ThreadState, state_of


@dataclass(frozen=True, slots=True)
class Stats:
    """All schedulers together. The last seven fields are totals, which only grow."""

    threads: int  # virtual threads that have been started and have not ended; the next four's sum
    runnable: int
    blocked: int
    waiting: int
    timed_waiting: int
    platform_threads: int  # the main thread, and those that `threading` has started
    carriers: int  # spares included
    pinned_carriers: int
    compensating_carriers: int
    scheduling_delay: float  # seconds from runnable to running: the median of the last 5 s' samples
    max_scheduling_delay: float  # the longest of them
    started: int
    steals: int
    preemptions: int
    compensations: int
    pins: int  # calls that held up a carrier for 0.1 s or more
    stalls: int  # those that did for 5 ms or more
    hand_offs: int  # C calls that went on beside their carrier


def platform_threads() -> dict[int, threading.Thread]:
    """By ident, without the stand-ins for other OS threads. `enumerate` would take a lock."""
    known = threads.platform_threads().items()
    return {ident: thread for ident, thread in known if type(thread) is not stdlib._DummyThread}


def stats() -> Stats:
    """Count the threads by state, the carriers, and what the schedulers have done so far."""
    found = list(map(state_of, runtime.tasks()))
    return stats_with(found.count)


def stats_with(count: Callable[[ThreadState], int]) -> Stats:
    """`count(state)` says how many threads are in a state, which is the slow part to find out."""
    names = "RUNNABLE", "BLOCKED", "WAITING", "TIMED_WAITING"
    states = [count(ThreadState[name]) for name in names]
    totals, carriers = status.totals(), status.carriers()
    events, delays = totals.events, totals.delays or [0.0]
    return Stats(
        sum(states),
        *states,  # type: ignore[misc]
        platform_threads=len(platform_threads()),
        carriers=len(carriers),
        pinned_carriers=sum(carrier.is_pinned for carrier in carriers),
        compensating_carriers=totals.compensating_carriers,
        scheduling_delay=delays[len(delays) // 2],
        max_scheduling_delay=delays[-1],
        started=runtime.idents.used,
        steals=events["steals"],
        preemptions=events["preemptions"],
        compensations=events["compensations"],
        pins=events["pins"],
        stalls=events["stalls"],
        hand_offs=sum(place.count for place in stalls.handed_off.copy().values()),
    )
