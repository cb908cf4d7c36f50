"""`CountDownLatch`: a gate that opens for good when a count reaches zero."""

from vthreads._concurrent.slots import check_count
from vthreads._core import ParkingLot, atomic
from vthreads._os import unpatched
from vthreads._sync.waits import deadline_after


class CountDownLatch:
    """Lets threads wait until `count_down` has been called `count` times."""

    __module__ = "vthreads"
    __slots__ = ("__weakref__", "_count", "_mutex", "_waiters")

    def __init__(self, count: int) -> None:
        check_count("count", count, least=0, allows_none=False)
        self._count = count
        self._mutex = unpatched.Mutex()  # It guards changes to `_count`.
        self._waiters = ParkingLot()

    @property
    def count(self) -> int:
        return self._count

    @atomic
    def count_down(self) -> None:
        """Take one off the count, unless it is zero. This never waits."""
        with self._mutex:
            before = self._count
            if before:
                self._count = before - 1
        if before == 1:
            self._waiters.wake_all()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the count to reach zero. Return False if `timeout` seconds pass first."""
        deadline = deadline_after(timeout)
        if self._count:
            self._waiters.wait(self, lambda: not self._count, deadline)
        return not self._count

    def __repr__(self) -> str:
        return f"<CountDownLatch (count {self._count}) at {id(self):#x}>"
