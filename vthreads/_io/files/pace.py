"""Calls that are nearly always quick: they run in place, and are compensated while they are slow.

Compensating a call costs as much as thirty `stat` calls, so it needs evidence of a slow device. A
slow call in place may only have waited for the GIL, so it makes just the next few calls
compensated. Those are timed without the wait for the GIL. If one is still slow, more calls are
compensated, in proportion to its duration.
"""

from collections.abc import Callable
from typing import TypeVar

from vthreads._core import blocking, current_host
from vthreads._cpython.fast_wrappers import direct_call
from vthreads._os.unpatched import monotonic, time

T = TypeVar("T")
SLOW = 0.002
_LOST_PER_CALL = 0.0005
_MOST_ON_SUSPICION, _MOST_OWED = 16, 1000


class Pace:
    """How one kind of call has been going. Any thread updates it; a lost update does no harm."""

    __slots__ = ("owed",)

    def __init__(self, owed: int = 0) -> None:
        self.owed = owed  # This many more calls are to be compensated.

    def _was_slow(self, seconds: float, most: int) -> None:
        self.owed = max(self.owed, min(int(seconds / _LOST_PER_CALL), most))

    def pay(self) -> None:
        """Count one of the calls that were to be compensated."""
        self.owed = max(self.owed - 1, 0)

    def timed(self, fn: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """Make a call that is on a compensating carrier."""
        began, by_all, by_this = monotonic(), time.process_time(), time.thread_time()
        try:
            return fn(*args, **kwargs)
        finally:
            # While any thread was computing, this one may just have been waiting for the GIL.
            waited = monotonic() - began - (time.process_time() - by_all)
            worked = time.thread_time() - by_this
            if worked > SLOW or waited > 2 * SLOW:
                self._was_slow(max(worked, waited), _MOST_OWED)

    def in_place(self, fn: Callable[..., T], /, *args: object) -> T:
        began = monotonic()
        try:
            return fn(*args)
        finally:
            if monotonic() - began > SLOW:
                self.ended_late(began)

    def wrap(self, fn: Callable[..., T]) -> Callable[..., T]:
        def call(*args: object, **kwargs: object) -> T:
            if self.owed and current_host().is_carrier:
                self.pay()
                return blocking(self.timed, fn, *args, **kwargs)
            began = monotonic()  # Inlining `in_place` saves a tenth of a `stat`.
            try:
                return fn(*args, **kwargs)
            finally:
                if monotonic() - began > SLOW:
                    self.ended_late(began)

        return direct_call("if_quick", fn, call, self)

    def ended_late(self, began: float) -> None:
        """Note a slow call in place. A platform thread's is ignored, since a FIFO may cause it."""
        if current_host().is_carrier:
            self._was_slow(monotonic() - began, _MOST_ON_SUSPICION)


# A path does not say which device it is on, so these are for all devices together.
metadata = Pace()
transfers = Pace()
