"""The scheduler's side of the C fast paths, whose mechanism is in `native/`."""

from functools import partial
from types import ModuleType

from vthreads._core import spin_wait, stacks
from vthreads._core.current import hosts
from vthreads._core.monitor import collector, untracking
from vthreads._core.parking_lot import ParkingLot, join
from vthreads._core.platform_host import PlatformHost
from vthreads._core.runtime import runtime
from vthreads._core.scheduler import carrier, locality
from vthreads._core.scheduler.reactor import Reactor
from vthreads._core.scheduler.run_queues import RunQueues
from vthreads._core.task import DONE, GONE, QUEUED, SLEEP, STARTED, Host, Task
from vthreads._core.waiter import Waiter
from vthreads._cpython import (
    dead_locals,
    fast_wrappers,
    gc_state,
    lazy_imports,
    object_locks,
    sections,
    thread_state,
)
from vthreads._os import floating_point


def start(compiled: ModuleType, objects: dict[str, object]) -> None:
    """Connect the extension to the scheduler, and to the `objects` of the layers above."""
    own = {
        "Carrier": carrier.Carrier,
        "Host": Host,
        "PlatformHost": PlatformHost,
        "Reactor": Reactor,
        "RunQueues": RunQueues,
        "Task": Task,
        "Waiter": Waiter,
        "BRIEF": locality.BRIEF,
        "DONE": DONE,
        "Dummy": dead_locals.Dummy,
        "GONE": GONE,
        "MARK": thread_state._MARK,
        "QUEUED": QUEUED,
        "SLEEP": SLEEP,
        "STARTED": STARTED,
        "USUAL_ENVIRONMENT": floating_point.USUAL_ENVIRONMENT,
        "USUAL_MODE": floating_point.USUAL,
        "blank_task": Task(None, None, (), None, False, 0),
        "calls_on_mount": carrier._calls_on_mount,
        "LAZY_IMPORTS": lazy_imports.WORD,
        "collecting": memoryview(gc_state.in_progress),
        "declined": fast_wrappers.DECLINED,
        "discard_waiter": ParkingLot.discard,
        "hosts": hosts,
        "ident_batches": runtime.idents._batches,
        "ident_count": runtime.idents._count,
        "ident_in_new_batch": runtime.idents.in_new_batch,
        "make_calls_on_mount": carrier.make_calls_on_mount,
        "nothing": (),
        "sweep_dead_locals": dead_locals.sweep,
        "unfinished": fast_wrappers.UNFINISHED,
        "wait": fast_wrappers.copy_of(Waiter.wait),
    }
    compiled.connect(own | objects)
    fast_wrappers.add_fast_path(carrier.Carrier.block, compiled.path("block"))
    fast_wrappers.add_fast_path(Waiter.wait, compiled.path("wait"))
    fast_wrappers.add_fast_path(join, compiled.path("join"))
    carrier.chain_in_c = compiled.path("chain")
    collector.unseen = lambda callback: [partial(compiled.call_unseen, callback)]
    sections.find_thread_state_with(compiled.thread_state)
    stacks.hold_parked = compiled.hold_parked
    floating_point.mode = compiled.floating_point_mode
    untracking.untrack = compiled.untrack
    object_locks.unlock_at_fork = compiled.unlock_at_fork
    spin_wait.spin_in_c = compiled.spin
