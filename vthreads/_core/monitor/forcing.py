"""Forced interrupts: when one is due, and where in a computation it may be raised.

A preemption request stops a thread at backward jumps and function entries. Jumps are the better
places: an exception at the entry of `release()` or `close()` would skip the clean-up that the call
stands for. So entries are used only in code that does not loop, such as a recursion.
"""

import dis
import math
import sys
from opcode import opmap
from types import CodeType, FrameType

from vthreads._config import PACKAGE
from vthreads._core.cancellation import Alarm
from vthreads._core.task import Task
from vthreads._cpython.exception_tables import target_at
from vthreads._errors import Interrupted, is_forced

# These count the places that have been passed over since the interrupt came due.
_PASSES_BEFORE_ENTRIES, MOST_PASSES = 32, 256
_RESUME = opmap["RESUME"]
_RESUME_KIND = 3  # These bits of its argument are 0 unless a generator is being resumed.

# Neither these modules nor the hooks that they call are interrupted. Locks and queues would be left
# half changed, and an exception in a weak reference's callback would be lost.
_SEALED = {"threading", "queue", "concurrent.futures._base", "weakref", "_weakrefset"}
_CALLERS_OF_USER_CODE = {"run", "_bootstrap", "_bootstrap_inner", "wait_for"}
# These packages take locks or send requests in several steps. The code that they call is stopped.
_DELICATE = {
    "asyncio",
    "concurrent",
    "contextlib",
    "importlib",
    "_frozen_importlib",
    "logging",
    "multiprocessing",
}
# Clients with pools expect an exception only where they wait, and not from their helpers.
_CLIENTS = {
    *("psycopg", "psycopg_binary", "psycopg_c", "psycopg_pool", "psycopg2", "sqlalchemy"),
    *("h11", "h2", "httpcore", "httpx", "requests", "urllib3"),
    *("bson", "pymongo", "redis"),
}
_HELPERS = {*sys.stdlib_module_names, "idna", "vthreads"}
_BLOCK_METHODS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "acquire", "release"}


def due_at(task: Task) -> float:
    """When the task's computation is to be interrupted; infinity for never. Any thread may ask."""
    if task.interruption is None and not task.scopes:
        return math.inf
    shielded, alarms = task.active_scopes()
    if is_forced(task.interruption) and not shielded:
        return 0.0
    times = [alarm.due_at() for alarm in alarms if isinstance(alarm, Alarm) and alarm.force]
    return min((time for time in times if time is not None), default=math.inf)


def may_come(task: Task) -> bool:
    """Whether the task has a forced interrupt or alarm, even one that is shielded or not due."""
    alarms = [each for each in task.scopes[:] if isinstance(each, Alarm) and each.force]
    return is_forced(task.interruption) or any(each.due_at() is not None for each in alarms)


def take(task: Task, now: float) -> Interrupted | None:
    """On the task's own thread: return the forced interrupt that is due, which must be raised."""
    shielded, alarms = task.active_scopes()
    error = task.interruption
    if isinstance(error, Interrupted) and is_forced(error) and not shielded:
        task.interruption = None
        return error
    for alarm in alarms:
        due = alarm.due_at()
        if isinstance(alarm, Alarm) and alarm.force and due is not None and due <= now:
            return alarm.deliver()
    return None


def may_raise_in(frame: FrameType, passes: int) -> bool:
    """Whether to raise at this place, after `passes` others have been refused."""
    code = frame.f_code
    if code.co_filename.startswith(PACKAGE) or _package_of(frame) in _DELICATE or _in_client(frame):
        return False
    opcode, argument = code.co_code[frame.f_lasti : frame.f_lasti + 2]
    if opcode != _RESUME:
        return not _is_sealed(frame) and _is_turn_of_loop(code, frame.f_lasti)
    is_plain_entry = not argument & _RESUME_KIND and code.co_name not in _BLOCK_METHODS
    return is_plain_entry and passes >= _PASSES_BEFORE_ENTRIES and not _is_sealed(frame)


def _is_turn_of_loop(code: CodeType, offset: int) -> bool:
    """Whether `offset` is either end of a backward jump that stays within one `with` or `try`.

    The jump that ends an `except` clause may land on the call of an `__exit__` method.
    """
    for jump in dis.get_instructions(code):
        is_backward = "BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname
        if not is_backward or offset not in (jump.offset, jump.argval):
            continue
        # From 3.13 only loops use this instruction. 3.12 may leave it out of the block around it.
        handler = None if sys.version_info >= (3, 13) else target_at(code, jump.offset)
        if handler in (None, target_at(code, jump.argval)):
            return True
    return False


def _is_sealed(frame: FrameType | None) -> bool:
    while frame is not None:
        name = frame.f_code.co_name
        if name == "__del__" or (
            _module_of(frame) in _SEALED and name not in _CALLERS_OF_USER_CODE
        ):
            return True
        frame = frame.f_back
    return False


def _in_client(frame: FrameType | None) -> bool:
    """Whether a client is at work, and not the program's own callback. A log handler is none."""
    in_callback = False
    while frame is not None:
        package = _package_of(frame)
        if package in _CLIENTS:
            return not in_callback
        if package == "logging":
            in_callback = False
        elif package not in _HELPERS and not package.startswith("namedtuple_"):
            in_callback = True
        frame = frame.f_back
    return False


def _package_of(frame: FrameType) -> str:
    return _module_of(frame).partition(".")[0]


def _module_of(frame: FrameType) -> str:
    """It runs no user code, even if the globals are a subclass of dict."""
    name = dict.get(frame.f_globals, "__name__")
    return name if type(name) is str else ""
