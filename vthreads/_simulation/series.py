"""A series of runs on one stepped carrier, and the caller's watch over it.

The carrier goes from one run to the next by itself, since a hand-over between OS threads takes as
long as a small run. The caller only arms the preemption request when a turn goes on for long.
"""

import contextvars
import math
from collections.abc import Iterator

from vthreads._config import gil_enabled
from vthreads._core import ParkingLot, Shield, atomic, current_task, new_stepped_pool
from vthreads._cpython import trace_errors
from vthreads._cpython.preemption_requests import WHOLE_STACK, jumps_to_itself
from vthreads._simulation import limits
from vthreads._simulation.clock import real_monotonic
from vthreads._simulation.errors import LimitError, Unwind
from vthreads._simulation.run import Run

__tracebackhide__ = True  # pytest leaves this module's frames out of a failure.

_LOOK = 0.05  # The caller looks this often at how the run is going.
_LONGEST_STOP = 2.0  # A caller that is interrupted waits this long for the threads to unwind.


def first_failure(runs: Iterator[Run]) -> Run | None:
    """Execute `runs` until one fails, and return it. The iterator is advanced on a carrier.

    This raises only what is raised in the caller's thread, such as Ctrl-C.
    """
    while (run := next(runs, None)) is not None:
        last = _Series(run, runs).execute()
        if last.has_failed:
            last.word_failure()
            return last
    return None


class _Series:
    """It ends early at a run that fails, or that leaves threads on the carrier."""

    def __init__(self, first: Run, rest: Iterator[Run]) -> None:
        self._run, self._rest = first, rest
        self._caller, self._context = current_task(), contextvars.copy_context()
        self._is_stopped = self._is_over = False
        self._watchers = ParkingLot()
        self._pool = new_stepped_pool()

    # The caller's thread runs these.

    def execute(self) -> Run:
        try:
            self._pool.begin(self._direct)
            self._watch(math.inf)
        except BaseException as error:
            self._stop(error)
            raise
        return self._run

    def _watch(self, deadline: float) -> None:
        progress = None
        while not self._is_over and (now := real_monotonic()) < deadline:
            run = self._run
            if progress == (progress := (id(run), run.turns, run.points)):
                self._arm(run)
            self._watchers.wait("a simulation", lambda: self._is_over, now + _LOOK)

    @atomic
    def _arm(self, run: Run) -> None:
        carrier = self._pool.carrier
        request = carrier.preemption_request
        if request is not None and not carrier.is_idle:
            request.arm(WHOLE_STACK)
            if gil_enabled() and (frame := request.frame()) and jumps_to_itself(frame):
                run.conclude(LimitError, limits.TOO_LONG)
                run.take_sightings(frame)
                trace_errors.asynchronously[carrier.ident] = Unwind  # It cannot leave the loop.

    def _stop(self, error: BaseException) -> None:
        self._interrupt_hub()
        with Shield():
            self._watch(real_monotonic() + _LONGEST_STOP)
        for task in self._pool.tasks():
            task.daemon = True  # One that is stuck in C must not keep the process from ending.
        if threads := self._run.stuck_threads():
            error.add_note(threads)

    @atomic
    def _interrupt_hub(self) -> None:
        self._is_stopped = True
        self._run.conclude(LimitError, "The simulation was stopped.")
        self._pool.carrier.wake()

    # The hub runs this.

    def _direct(self) -> None:
        try:
            while not self._is_stopped:
                run = self._run
                run.direct(self._pool, self._caller, self._context.copy())
                if run.has_failed or run.has_threads or not (successor := next(self._rest, None)):
                    break
                self._run = successor
        except BaseException as error:
            self._run.failure = error
        self._is_over = True
        self._watchers.wake_all()
        self._pool.close()
        self._run.leave()
