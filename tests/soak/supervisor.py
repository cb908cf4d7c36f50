"""Runs every workload at once, lap after lap, and fails on an error, a hang or a leak.

The supervisor is the main thread. It waits and writes through unpatched calls only, so that it can
still report when the runtime is stuck.
"""

import ctypes
import faulthandler
import logging
import os
import random
import sys
import threading
import traceback
from collections import Counter
from time import monotonic

import vthreads
from tests.soak import gauges
from vthreads._core import runtime
from vthreads._gates import gating
from vthreads._os import unpatched

_FEWEST_LAPS, _LONGEST_LAP = 3, 10


def say(text):
    unpatched.os.write(1, f"{text}\n".encode())


def fail(reason):
    say(f"FAILED: {reason}")
    os._exit(1)  # an orderly exit could wait for the threads that are stuck


def stacks():
    """The state of each carrier, and each distinct stack with how many threads have it."""
    lines = [
        f"{c.name}: sleeping={c.sleeping} dead={c.gone} pinned={c.pinned} ready={len(c.ready)}"
        f" unstarted={len(c.queues.unstarted)} preempted={len(c.queues.preempted)}"
        f" started={c.started}"
        for c in runtime.carriers()
    ]
    frames = sys._current_frames().values()
    found = Counter("".join(traceback.format_stack(frame, 12)) for frame in frames)
    return "\n".join(lines + [f"{count} thread(s) at:\n{stack}" for stack, count in found.items()])


class Driver:
    """Repeats one workload."""

    def __init__(self, name, workload, seed):
        self.name, self._workload, self._seed = name, workload, seed
        self.rounds = 0
        self.round_began = None  # None between laps

    def start_lap(self, end):
        self.round_began = monotonic()
        threading.Thread(target=self._lap, args=(end,), name=self.name, daemon=True).start()

    def _lap(self, end):
        while True:
            self._workload(random.Random(f"{self._seed} {self.name} {self.rounds}"))
            self.rounds += 1
            self.round_began = monotonic()
            if self.round_began >= end:
                self.round_began = None
                return


def _on_error(report):
    """Any exception that escapes a thread or a finalizer, the runtime's own included."""
    where = getattr(report, "thread", None) or getattr(report, "err_msg", None) or "a finalizer"
    fail(f"{where}\n{''.join(traceback.format_exception(report.exc_value))}")


def _watch(drivers, patience):
    while running := [(d, began) for d in drivers if (began := d.round_began) is not None]:
        stuck = [f"{d.name} round {d.rounds}" for d, t in running if monotonic() - t > patience]
        if stuck:
            say(stacks())
            fail(f"hang: no end to {', '.join(stuck)} in {patience} s")
        unpatched.sleep(0.05)


def soak(workloads, seconds, parallelism, seed, patience):
    os.environ["VTHREADS_KEEP_ALIVE"] = "0.05"  # so that carriers retire during the run
    vthreads.configure(parallelism=parallelism, time_slice=0.001)
    vthreads.patch_all()
    faulthandler.enable()
    threading.excepthook = sys.unraisablehook = _on_error
    logging.getLogger("vthreads").setLevel(logging.ERROR)  # Some workloads pin on purpose.

    laps = max(_FEWEST_LAPS, round(seconds / _LONGEST_LAP), min(int(seconds / 2), 9))
    # The last resort, for when this thread is stuck too. It has an OS thread, so it comes first.
    limit = seconds / laps + 2 * patience + 30
    faulthandler.dump_traceback_later(limit, exit=True)
    vthreads.run(ctypes.CDLL(None).usleep, 5000)  # This starts the threads that stay for good.
    idle, readings = gauges.read(), []
    drivers = [Driver(name, workload, seed) for name, workload in workloads.items()]
    for lap in range(1, laps + 1):
        faulthandler.dump_traceback_later(limit, exit=True)
        for driver in drivers:
            driver.start_lap(monotonic() + seconds / laps)
        _watch(drivers, patience)
        readings.append(gauges.read_settled(idle))
        say(f"lap {lap}/{laps}: {sum(d.rounds for d in drivers)} rounds, {readings[-1]}")
        if leaks := gauges.leaked_handles(readings[-1], idle):
            say(stacks())
            fail(f"leak: {'; '.join(leaks)}")
    if leaks := gauges.leaked_memory(readings):
        fail(f"leak: {'; '.join(leaks)}")
    say("rounds: " + ", ".join(f"{driver.name} {driver.rounds}" for driver in drivers))
    say("events: " + ", ".join(f"{name} {n}" for name, n in sorted(runtime.default.counts.items())))
    say(f"gates: {gating.status()}")
    say("passed")
