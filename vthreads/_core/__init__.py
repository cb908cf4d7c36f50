"""The scheduler. The names here are the only way in, and only this package knows greenlet.

Locks, sockets and the toolkit are built on them as a user could build them:

    @atomic
    def wait_for_it():
        waiter = Waiter(current_host(), "it")
        publish(waiter)  # Another thread will call `waiter.wake()`, in a section of its own.
        if not has_happened():
            waiter.wait(deadline)
"""

from vthreads._core import forking, lifecycle, notices, status, sweeping, thread_exits  # noqa: F401
from vthreads._core.blocking_calls import binding, shadows
from vthreads._core.blocking_calls.calls import blocking, blocking_unbounded
from vthreads._core.blocking_calls.compensation import BlockingCall
from vthreads._core.cancellation import (
    Alarm,
    NoPreemption,
    Shield,
    checkpoint,
    is_clean_up,
    postpone,
)
from vthreads._core.current import (
    Pinned,
    current_host,
    current_task,
    host_if_known,
    known_hosts,
    task_of_platform_thread,
)
from vthreads._core.descriptors import (
    Duplicate,
    before_close,
    before_receiving,
    note_sending,
    reactor_of,
    take_duplicate,
    wait_fd,
    wait_fds,
)
from vthreads._core.monitor import collector, pacing, stalls
from vthreads._core.monitor.preemption import allow_while_holding_locks
from vthreads._core.parking_lot import ParkingLot, WaiterShare, join, take_permit, unpark
from vthreads._core.runtime import next_ident, number_of, runtime
from vthreads._core.scheduler import bound_carrier, finalizers
from vthreads._core.scheduler.carrier import Carrier, call_on_mount, use_context
from vthreads._core.scheduler.pool import Pool
from vthreads._core.spawning import (
    bind_new_threads,
    carrier_of,
    pool_for,
    spawn,
    yield_if_overrun,
)
from vthreads._core.stacks import (
    innermost_frames,
    parked_exception,
    parked_frame,
    prepare_collection,
)
from vthreads._core.stepping import (
    SteppedCarrier,
    SteppedPool,
    current_director,
    new_stepped_pool,
    unstepped_tasks,
)
from vthreads._core.task import SLEEP, Host, Task, TaskState, Wait, WaitKind, name_of
from vthreads._core.waiter import FileWaiter, Waiter, raise_later
from vthreads._cpython.sections import atomic, atomic_step, call_out

__all__ = [
    "SLEEP",
    # Who is running.
    "Host",
    "Task",
    "TaskState",
    "current_host",
    "current_task",
    "host_if_known",
    "task_of_platform_thread",
    # Atomic sections.
    "atomic",
    "atomic_step",
    "call_out",
    "raise_later",
    # Starting work.
    "Pool",
    "bind_new_threads",
    "blocking",
    "blocking_unbounded",
    "next_ident",
    "pool_for",
    "spawn",
    "use_context",
    # Waiting.
    "ParkingLot",
    "Wait",
    "WaitKind",
    "Waiter",
    "WaiterShare",
    "join",
    "take_permit",
    "unpark",
    "sweeping",
    "yield_if_overrun",
    # Waiting for descriptors.
    "Duplicate",
    "FileWaiter",
    "before_close",
    "before_receiving",
    "note_sending",
    "reactor_of",
    "take_duplicate",
    "wait_fd",
    "wait_fds",
    # Cancellation and preemption.
    "Alarm",
    "NoPreemption",
    "Pinned",
    "Shield",
    "allow_while_holding_locks",
    "call_on_mount",
    "checkpoint",
    "is_clean_up",
    "postpone",
    # Choosing each turn.
    "SteppedCarrier",
    "SteppedPool",
    "current_director",
    "new_stepped_pool",
    "unstepped_tasks",
    # The process.
    "binding",
    "collector",
    "prepare_collection",
    "lifecycle",
    "notices",
    "finalizers",
    "pacing",
    "runtime",
    "thread_exits",
    # Looking inside.
    "BlockingCall",
    "Carrier",
    "bound_carrier",
    "carrier_of",
    "innermost_frames",
    "known_hosts",
    "name_of",
    "number_of",
    "parked_exception",
    "parked_frame",
    "shadows",
    "stalls",
    "status",
]
