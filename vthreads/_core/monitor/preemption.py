"""Decides, on a carrier whose tripwire has gone off, whether to switch its task out."""

import _imp
import dis
from types import FrameType

from vthreads._config import PACKAGE
from vthreads._core.current import hosts
from vthreads._core.scheduler.carrier import Carrier
from vthreads._cpython.async_exceptions import Error
from vthreads._cpython.patching import original
from vthreads._cpython.sections import atomic
from vthreads._errors import Interrupted
from vthreads._os import c_stack
from vthreads._os.unpatched import get_ident, monotonic

_import_lock_held = original(_imp.lock_held)
_locks_are_virtual = False


def allow_while_holding_locks() -> None:
    """Call this once locks are patched. A thread switched out with a C lock would block its
    carrier as soon as a sibling wanted that lock."""
    global _locks_are_virtual
    _locks_are_virtual = True


@atomic
def on_trip(carrier: Carrier, frame: FrameType) -> Error | None:
    """Return an exception to raise in `frame`, if another thread has asked for one."""
    if carrier.tripwire is not None:
        carrier.tripwire.disarm()
    carrier.halt_if_exiting()
    now = carrier.answered_at = monotonic()  # Python code is running, so this is no pin.
    task = carrier.task
    overrun = 0 < carrier.pool.settings.time_slice <= now - carrier.mounted_at
    is_forced = task.interruption not in (None, Interrupted)
    if not (overrun or is_forced) or not _can_switch_at(frame, carrier):
        return None
    if overrun:
        carrier.pool.count("preemptions")
        carrier.hub_due = 0.0
        carrier.yield_to(carrier.queues.preempted)
    if task.interruption in (None, Interrupted):
        return None
    error, task.interruption = task.interruption, None
    return error


def _can_switch_at(frame: FrameType, carrier: Carrier) -> bool:
    return (
        carrier.task is not carrier.idle_task
        and not carrier.task.no_preemption
        and hosts.get(get_ident()) is carrier
        and not _import_lock_held()
        and (_locks_are_virtual or not _may_hold_lock(frame))
        and c_stack.is_safe_to_switch()
    )


def _may_hold_lock(frame: FrameType | None) -> bool:
    """Whether any frame of the program is inside a `with` or `try` block."""
    while frame is not None:
        if not frame.f_code.co_filename.startswith(PACKAGE):
            entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
            # 3.13 leaves a loop's backward jump out of the block around it, so allow for one.
            if any(entry.start <= frame.f_lasti < entry.end + 4 for entry in entries):
                return True
        frame = frame.f_back
    return False
