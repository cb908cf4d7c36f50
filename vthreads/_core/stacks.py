"""The stacks of virtual threads, which CPython cannot see while they are parked."""

import itertools
from collections.abc import Generator
from types import FrameType

from vthreads._core.blocking_calls import shadows
from vthreads._core.current import hosts
from vthreads._core.runtime import runtime
from vthreads._core.task import Task
from vthreads._cpython import deferred_references, interpreter, tracking


def _waiting_for_a_carrier() -> Generator[None, None, None]:
    yield


_UNSTARTED = _waiting_for_a_carrier()  # It lends its frame to threads that have none yet.


def parked_frame(task: Task) -> FrameType | None:
    """The innermost frame of a task that has started and is not mounted."""
    return task.greenlet.gr_frame if hasattr(task, "greenlet") else None


def parked_exception(task: Task) -> BaseException | None:
    """The exception that a parked thread is handling is the only one that its greenlet holds."""
    held = tracking.referents(task.greenlet) if parked_frame(task) else []
    return next((each for each in held if isinstance(each, BaseException)), None)


def innermost_frames(running: dict[int, FrameType]) -> dict[int, FrameType]:
    """Each thread's innermost frame by ident, given those of the OS threads."""
    lent: FrameType = _UNSTARTED.gi_frame  # type: ignore[attr-defined]
    found = {task.ident: parked_frame(task) or lent for task in runtime.tasks()}
    callers = shadows.callers_among(running)
    for os_ident, frame in running.items():
        if os_ident not in callers:
            host = hosts.get(os_ident)
            found[os_ident if host is None else host.task.ident] = frame
    # A shadow has the frames of its callbacks on top of its caller's.
    found.update({task.ident: running[ident] for ident, task in callers.items() if task})
    return found


def hold_parked_references() -> None:
    """As a collection begins: keep alive what parked frames use without counting it."""
    held: dict[int, object] = {}
    deferred_references.holds.append(held)
    started = [task for task in runtime.tasks() if task.carrier]
    with interpreter.world_stopped():
        # A running thread may park before the collection starts.
        running = (
            each.preemption_request.frame()
            for each in runtime.carriers()
            if each.preemption_request
        )
        held.update(
            deferred_references.uncounted(itertools.chain(map(parked_frame, started), running))
        )
