"""Whether the monitor is asleep, as it is while every carrier dozes."""

from collections.abc import Callable

from vthreads._core import lifecycle
from vthreads._core.monitor import pacing
from vthreads._os import unpatched


class Standby:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.signal = unpatched.Signal()  # The monitor sleeps on this.
        self._mutex = unpatched.Mutex()  # It guards `asleep`.
        self.asleep = True

    def wake(self) -> None:
        """A carrier calls this before it runs anything, unless it has seen `asleep` false."""
        with self._mutex:
            pacing.take_over()
            self.asleep = False
        self.signal.send()

    def fall_asleep(self, all_dozing: Callable[[], bool]) -> bool:
        if not all_dozing():
            return False
        with self._mutex:
            self.asleep = True  # A carrier that wakes from now on is seen below, or calls `wake`.
            if all_dozing():
                pacing.hand_back()
            else:
                self.asleep = False
            return self.asleep


standby = Standby()
lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, standby.reset)
