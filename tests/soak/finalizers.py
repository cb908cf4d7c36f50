"""The soak's workload for garbage whose finalizers log, sleep, take locks and resurrect objects."""

import collections
import gc
import io
import logging
import os
import queue
import threading
import time
import weakref

import vthreads
from tests.soak.rounds import dawdle, expect_once_each, results, start, workload

_LITTERERS, _EACH = 3, 20
_log = logging.Logger("finalizers")
_log.addHandler(logging.StreamHandler(_logged := io.StringIO()))


def _at_depth(levels, call):
    """Each level takes C stack, so that threads use each other's addresses for different things."""
    return next(map(_at_depth, [levels - 1], [call])) if levels else call()


@workload
def finalizers(rng):
    lock, finalized, resurrected = threading.RLock(), [], collections.deque()
    _logged.truncate(_logged.seek(0))

    def hold_lock():
        with lock:
            time.sleep(0)

    waits = [
        int,
        hold_lock,
        vthreads.yield_now,
        lambda: _log.info("closing"),
        lambda: time.sleep(0.0001),
        lambda: vthreads.blocking(time.sleep, 0),
        lambda: vthreads.spawn(int).join(),
        gc.collect,
    ]

    class Part:
        """It is finalized last, as the collector breaks its owner's cycle."""

        def __init__(self, wait):
            self.wait = wait

        def __del__(self):
            self.wait()

    class Cycle:
        def __init__(self, number, rng):
            self.number, self.cycle, self.buffer = number, self, [[], {}]
            self.wait, self.fate = rng.choice(waits), rng.random()
            self.part = Part(rng.choice(waits))
            if rng.random() < 0.2:
                weakref.finalize(self, rng.choice(waits)).atexit = False

        def __del__(self):
            if self.fate < 0.5:
                resurrected.append(vars(self).pop("buffer"))
            elif self.fate < 0.7:
                resurrected.append(vars(self).pop("cycle"))
            self.wait()
            finalized.append(self.number)

    def litter(rng, first):
        for number in range(first, first + _EACH):
            _at_depth(rng.randrange(12), lambda number=number: Cycle(number, rng))
            with lock:
                dawdle(rng)
            [[] for _ in range(rng.choice([0, 300]))]  # This sets off automatic collections.

    def drop(rng):
        """It frees objects that are on the lists of a collection whose thread is parked."""
        while len(finalized) < _LITTERERS * _EACH:
            _at_depth(rng.randrange(25), resurrected.clear)
            time.sleep(0.0002)

    dropper = start(rng, drop)
    results([start(rng, litter, n * _EACH) for n in range(_LITTERERS)])
    while len(finalized) < _LITTERERS * _EACH:
        time.sleep(0.05)  # This leaves the automatic collector a chance.
        if len(finalized) < _LITTERERS * _EACH:
            gc.collect()
    dropper.join()
    expect_once_each(finalized, range(_LITTERERS * _EACH))


@workload
def dropped_elsewhere(rng):
    """Objects are made on one thread and dropped on another, and their finalizers may wait."""
    lock, jobs, finalized, parent = threading.RLock(), queue.Queue(5), [], os.getpid()

    class Job:
        def __init__(self, number, rng):
            self.number, self.rng = number, rng

        def __del__(self):
            if os.getpid() != parent:  # Another workload's fork may have left the lock held.
                return
            with lock:
                dawdle(self.rng)
            finalized.append(self.number)

    def produce(rng, first):
        for number in range(first, first + _EACH):
            jobs.put(vthreads.blocking(Job, number, rng) if number % 7 == 0 else Job(number, rng))
            with lock:
                dawdle(rng)

    def consume(rng):
        for _ in range(_EACH):
            jobs.get()
            with lock:
                dawdle(rng)

    producers = [start(rng, produce, n * _EACH) for n in range(_LITTERERS)]
    results(producers + [start(rng, consume) for _ in producers])
    while len(finalized) < _LITTERERS * _EACH:
        time.sleep(0.001)
    expect_once_each(finalized, range(_LITTERERS * _EACH))
