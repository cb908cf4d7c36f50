"""The future of an executor's task."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from vthreads._core import atomic, atomic_step
from vthreads._sync.futures import ParkingFuture

T = TypeVar("T")
Call = tuple[Callable[..., T], tuple[object, ...], dict[str, object]]


class Unfinished(Protocol):
    """What a shutdown needs from a future, whatever the type of its result."""

    def cancel(self) -> bool: ...

    def _wait(self) -> None: ...


class Future(ParkingFuture[T]):
    """It holds its call until that is taken, once, to be run or cancelled."""

    def __init__(self, call: Call[T]) -> None:
        super().__init__()
        self._call = [call]

    @atomic
    def _take_call(self) -> Call[T] | None:
        """Return None if there is nothing to run."""
        try:
            call = self._call.pop()
        except IndexError:
            return None
        return call if self.set_running_or_notify_cancel() else None

    @atomic_step
    def cancel(self) -> bool:
        try:
            return super().cancel()
        finally:
            if self.cancelled():
                self._take_call()  # `wait` and `as_completed` hear now, not when its turn comes.

    def _wait(self) -> None:
        with self._condition:
            self._condition.wait_for(self.done)
