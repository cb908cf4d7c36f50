"""Decides, on a carrier whose tripwire has gone off, whether to switch its task out."""

import _imp
import dis
import os
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING

from vthreads._core.host import hosts
from vthreads._core.task import NO_PREEMPTION
from vthreads._os import c_stack
from vthreads._os.native import get_ident
from vthreads._os.patching import original
from vthreads._os.sections import is_marked

if TYPE_CHECKING:
    from vthreads._core.carrier import Carrier

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_import_lock_held = original(_imp.lock_held)

# Until then, a task switched out with a C lock in hand would block the carrier for good.
locks_are_virtual = False


def on_trip(carrier: "Carrier", frame: FrameType) -> bool:
    if is_marked(frame.f_code):
        return False
    carrier.tripwire.disarm()
    if carrier.frozen:
        carrier.halt()
    now = carrier.answered_at = monotonic()  # Python code is running, so this is no pin
    time_slice = carrier.pool.settings.time_slice
    task = carrier.task
    overrun = 0 < time_slice <= now - carrier.mounted_at
    if (
        (overrun or not isinstance(task.interrupted, bool))
        and task.masks < NO_PREEMPTION
        and hosts.get(get_ident()) is carrier
        and not _import_lock_held()
        and _can_switch_at(frame, carrier)
        and c_stack.is_safe_to_switch()
    ):
        if overrun:
            carrier.pool.count("preemptions")
            carrier.preempted.append(task)
            carrier.hub_due = 0.0
            carrier.block(None, None)
        if not isinstance(task.interrupted, bool):
            error, task.interrupted = task.interrupted, False
            carrier.tripwire.raises(error)
    return True


def _can_switch_at(top: FrameType, carrier: "Carrier") -> bool:
    if carrier.task is carrier.idle_task:
        return False
    frame: FrameType | None = top
    while frame is not None:
        code = frame.f_code
        if is_marked(code):
            return False
        is_ours = code.co_filename.startswith(PACKAGE)
        if not (locks_are_virtual or is_ours) and _may_hold_lock(
            frame
        ):
            return False
        frame = frame.f_back
    return True


def _may_hold_lock(frame: FrameType) -> bool:
    """Whether the frame is inside a `with` or `try` block."""
    entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    # 3.13 leaves a loop's backward jump out of the block around it, so allow for one.
    return any(entry.start <= frame.f_lasti < entry.end + 4 for entry in entries)
