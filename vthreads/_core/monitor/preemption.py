"""Answers a preemption request, on the carrier: whether to interrupt or switch out its task."""

import _imp
from types import FrameType

from vthreads._config import PACKAGE
from vthreads._core import lifecycle
from vthreads._core.current import hosts
from vthreads._core.monitor import collector, forcing, pacing
from vthreads._core.scheduler.bound_carrier import BoundCarrier
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.task import Task
from vthreads._cpython.async_exceptions import Error
from vthreads._cpython.exception_tables import handlers
from vthreads._cpython.patching import original
from vthreads._cpython.sections import atomic, call_out
from vthreads._errors import Interrupted, is_forced
from vthreads._os.binaries import c_stack
from vthreads._os.unpatched import get_ident, monotonic

_import_lock_held = original(_imp.lock_held)
_locks_are_virtual = False
# For each OS thread, this counts the safe points that were unfit for a forced interrupt.
_passes: dict[int, int] = {}


def allow_while_holding_locks() -> None:
    """Call this once locks are patched. A thread switched out with a C lock would block its
    carrier as soon as a sibling wanted that lock."""
    global _locks_are_virtual
    _locks_are_virtual = True


@atomic
def on_request(carrier: Carrier | BoundCarrier, frame: FrameType) -> Error | None:
    """Return an exception to raise in `frame`, if another thread has asked for one."""
    if lifecycle.is_new_child():  # The preemption request was armed in the parent.
        return None
    now = carrier.answered_at = monotonic()  # Python code is running, so this is no pin.
    task, forced, passes = carrier.task, None, _passes.pop(get_ident(), 0)
    if forcing.due_at(task) <= now and _can_stop(carrier):
        if forcing.may_raise_in(frame, passes):
            forced = forcing.take(task, now)
        elif passes < forcing.MOST_PASSES:
            _passes[get_ident()] = passes + 1
            return None  # The request stays armed, until a better place for the exception.
    if carrier.preemption_request is not None:
        carrier.preemption_request.disarm()
    if isinstance(carrier, BoundCarrier):  # No other task waits for its carrier.
        return forced or (_take_async_exception(task) if _can_stop(carrier) else None)
    carrier.halt_if_exiting()
    if forced is not None:
        return forced
    if pacing.requests and can_switch_at(frame, carrier):
        call_out(pacing.answer)
    turn = now - carrier.mounted_at
    overrun = 0 < carrier.pool.settings.time_slice <= turn
    overrun = overrun and not collector.keeps_carrier(task, turn)
    if not (overrun or has_async_exception(task)) or not can_switch_at(frame, carrier):
        return None
    if overrun:
        carrier.pool.count("preemptions")
        carrier.hub_due = 0.0
        carrier.yield_to(carrier.queues.preempted)
    return _take_async_exception(task)


def _take_async_exception(task: Task) -> Error | None:
    if not has_async_exception(task):
        return None
    error, task.interruption = task.interruption, None
    return error


def has_async_exception(task: Task) -> bool:
    """Whether `PyThreadState_SetAsyncExc` has left an exception, which may be raised anywhere."""
    error = task.interruption
    return error is not None and error is not Interrupted and not is_forced(error)


def _can_stop(carrier: Carrier | BoundCarrier) -> bool:
    return (
        carrier.task.virtual
        and not carrier.task.no_preemption
        and hosts.get(get_ident()) is carrier
        and not _import_lock_held()
        and c_stack.is_safe_to_switch()
    )


def can_switch_at(frame: FrameType, carrier: Carrier) -> bool:
    return (_locks_are_virtual or not _may_hold_lock(frame)) and _can_stop(carrier)


def _may_hold_lock(frame: FrameType | None) -> bool:
    """Whether any frame of the program is inside a `with` or `try` block."""
    while frame is not None:
        rows = [] if frame.f_code.co_filename.startswith(PACKAGE) else handlers(frame.f_code)
        # 3.13 leaves a loop's backward jump out of the block around it, so allow for one.
        if any(row.start <= frame.f_lasti < row.end + 4 for row in rows):
            return True
        frame = frame.f_back
    return False
