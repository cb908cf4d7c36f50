"""Where a run that would never end is stopped, and what it is told."""

from vthreads._os import unpatched

MOST_TURNS = 1_000_000
MOST_POINTS = 2_000_000
MOST_READINGS = 1_000_000
SLICE, LONGEST_COMPUTATION = 0.5, 10  # These are seconds of processor time.

_STILL = "Virtual time passes only while every thread waits, so a loop that polls must sleep."
TOO_MANY_POINTS = (
    f"The run has met its limit of {MOST_POINTS:,} lines and synchronisations.\n{_STILL}"
)
TOO_MANY_READINGS = (
    f"The run has met its limit of {MOST_READINGS:,} readings of a clock that stands still."
    f"\n{_STILL}"
)
TOO_LONG = (
    f"The run has met its limit of {LONGEST_COMPUTATION} s of computing without a wait.\n{_STILL}"
)
LEFT_WAITING = (
    "The function has returned, but a thread that is not a daemon can never end.\n"
    "Stop it, shut its executor down, or make it a daemon."
)


def too_many_turns(elapsed: float) -> str:
    return (
        f"The run has met its limit of {MOST_TURNS:,} waits, after {elapsed:,.0f} s of virtual"
        " time.\nA loop never ends, or one thread waits for ever while another keeps waking."
    )


class Computation:
    """One thread's processor time since it last waited, sampled at each preemption request."""

    __slots__ = ("_last", "_progress", "slice", "total")

    def __init__(self) -> None:
        self._progress: object = None
        self._last = self.slice = self.total = 0.0

    def sample(self, progress: object) -> None:
        """Only time in which the run has made no `progress` counts."""
        now = unpatched.time.thread_time()
        if progress == self._progress:
            self.slice += now - self._last
            self.total += now - self._last
        else:
            self.slice = 0.0
        self._progress, self._last = progress, now
