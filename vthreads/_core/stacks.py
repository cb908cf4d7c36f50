"""The stacks of virtual threads, which CPython cannot see while they are parked."""

from collections.abc import Generator
from types import FrameType

from vthreads._core.blocking_calls import shadows
from vthreads._core.current import hosts
from vthreads._core.runtime import runtime
from vthreads._core.scheduler import finalizers
from vthreads._core.task import Task
from vthreads._cpython import deferred_references, interpreter, merge_queues, tracking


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


def prepare_collection() -> None:
    """Without the GIL: show the collector what parked frames and merge queues refer to."""
    held: dict[int, object] = {}
    deferred_references.holds.append(held)
    with interpreter.world_stopped():
        merge_queues.hand_over_all()
        hold_parked(finalizers.registry, held)
        for pool in runtime.pools:
            for carrier in pool.regular:
                hold_parked(carrier.registry, held)
        # A running thread may park before the collection starts.
        requests = filter(None, (each.preemption_request for each in runtime.carriers()))
        held.update(deferred_references.uncounted(each.frame() for each in requests))


def hold_parked(registry: dict[int, Task], held: dict[int, object]) -> None:
    """Add what these tasks' frames use without counting it. The compiled part replaces this."""
    held.update(deferred_references.uncounted(map(parked_frame, list(registry.values()))))
