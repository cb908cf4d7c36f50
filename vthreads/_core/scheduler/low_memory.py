"""Low-memory mode: under a limit on memory, a carrier makes room before every switch.

It is a class of its own so that the usual carrier's switch stays as short as it is, and so that the
fast paths, which know only that one, stand aside.
"""

from vthreads._core.blocking_calls.compensation import BlockingCall
from vthreads._core.notices import RETRY_PAUSE
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.scheduler.memory import Reserve
from vthreads._core.task import Wait
from vthreads._os import unpatched


class LowMemoryCarrier(Carrier):
    __slots__ = ()

    reserve: Reserve

    def block(self, waiter: Wait | None, deadline: float | None) -> None:
        try:
            if self.reserve.make_room():
                Carrier.block(self, waiter, deadline)
            elif waiter is None or isinstance(waiter.on, BlockingCall):
                unpatched.sleep(RETRY_PAUSE)  # Neither a yield nor a call in progress can fail.
            else:
                raise MemoryError("no memory is left to park this thread")
        finally:
            self.reserve.refill()


def enter_low_memory_mode(carrier: Carrier) -> None:
    """From any thread."""
    if type(carrier) is Carrier:
        carrier.reserve = Reserve()
        carrier.__class__ = LowMemoryCarrier
