"""`queue.SimpleQueue`, which waits in C."""

from functools import partial
from types import ModuleType

from vthreads._adapters.late_imports import when_imported
from vthreads._config import FREE_THREADED
from vthreads._core import ParkingLot, atomic, atomic_step, current_host
from vthreads._cpython import signals
from vthreads._cpython.fast_wrappers import direct_call
from vthreads._cpython.objects import id_of
from vthreads._cpython.patching import replace
from vthreads._sync.lock import deadline_of
from vthreads._sync.side_table import SideTable

_consumers: SideTable[ParkingLot] = SideTable()
_wake = ParkingLot.wake_least_busy if FREE_THREADED else ParkingLot.wake_one


def _patch(module: ModuleType) -> None:
    kind = module.SimpleQueue
    get_in_c, put_in_c, is_empty, size = kind.get, kind.put, kind.empty, kind.qsize

    @atomic
    def put(self: object, /, item: object, block: bool = True, timeout: object = None) -> None:
        put_in_c(self, item)
        consumers = _consumers.get(id_of(self))
        if consumers:
            _wake(consumers)

    def put_nowait(self: object, /, item: object) -> None:
        put(self, item)

    @atomic
    def wait_and_get(self: object, deadline: float | None) -> object:
        expired = False
        while True:
            if expired or not is_empty(self):
                try:
                    return get_in_c(self, False)
                except module.Empty:
                    if expired:
                        raise
            if (consumers := _consumers.get(id_of(self))) is None:
                consumers = _consumers.ensure(self, ParkingLot)
            expired = not consumers.wait(self, partial(size, self), deadline)

    # After a call of a method in C, a signal handler could run before the item has been stored.
    @atomic_step
    def get(self: object, /, block: bool = True, timeout: float | None = None) -> object:
        if timeout is None and not is_empty(self):
            try:
                return get_in_c(self, False)
            except module.Empty:  # Another thread has taken it.
                pass
        in_c = not (current_host().cooperative or signals.is_main_thread())
        if in_c or not block or (timeout is not None and not timeout > 0):
            return get_in_c(self, block, timeout)
        return wait_and_get(self, None if timeout is None else deadline_of(True, timeout))

    replace(kind, "put_nowait", direct_call("simple_put", kind.put_nowait, put_nowait, _consumers))
    replace(kind, "put", direct_call("simple_put", put_in_c, put, _consumers))
    replace(kind, "get", get)


def install() -> None:
    when_imported("_queue", _patch)
