"""Without gates: threads that are bound from birth, each to a carrier of its own.

A C library that keeps state for each thread needs a real thread. With gates, a thread is bound to
a shadow by its first call into one. Without them no call is seen, so once such a library has been
loaded, every thread that has yet to begin is bound: it gets an OS thread that runs nothing else.

That carrier never switches, and waits as a platform thread does. Its task is virtual all the same,
and is listed in its pool. The monitor looks at it only when it may have to be stopped.
"""

import _thread
import itertools
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType

from greenlet import getcurrent

from vthreads import _config
from vthreads._core import lifecycle
from vthreads._core.current import hosts, whole_life
from vthreads._core.monitor.standby import standby
from vthreads._core.platform_host import PlatformHost
from vthreads._core.scheduler import ending
from vthreads._core.scheduler.carrier import CarrierPool
from vthreads._core.task import GONE, STARTED, Task
from vthreads._cpython.async_exceptions import Error
from vthreads._cpython.patching import built_in
from vthreads._cpython.preemption_requests import PreemptionRequest
from vthreads._cpython.sections import atomic_step, call_out
from vthreads._cpython.thread_state import MovableState
from vthreads._os import thread_limit, unpatched
from vthreads._os.unpatched import get_ident

OnRequest = Callable[["BoundCarrier", FrameType], Error | None]

# Any thread may change these.
cause: str | None = None  # This is the first library to have asked for real threads.
alive: dict[Task, "BoundCarrier | None"] = {}  # A task has None until its carrier has begun.
watched: set["BoundCarrier"] = set()  # The monitor removes those that no longer need it.
_names = itertools.count()

if sys.version_info >= (3, 13):
    _start_os_thread = built_in(_thread, "start_joinable_thread")  # It gives a handle to join.
else:

    def _start_os_thread(function: Callable[[], object]) -> object:
        return unpatched.start_thread(function, ())


def is_in_effect() -> bool:
    return cause is not None and _config.setting("max_shadows") != 0


class BoundCarrier(PlatformHost):
    __slots__ = ("_os_thread", "answered_at", "ident", "name", "pool", "preemption_request")

    answered_at: float

    def __init__(self, task: Task, pool: CarrierPool, os_thread: list[object]) -> None:
        super().__init__(task)
        self.cooperative = 1
        self.ident = get_ident()  # This is its OS thread's, as `Carrier.ident` is.
        self.pool, self._os_thread = pool, os_thread
        self.name = f"bound-{next(_names)}"
        self.preemption_request: PreemptionRequest | None = None

    def expect_force(self) -> None:
        watched.add(self)
        if standby.asleep:
            standby.wake()

    def await_exit(self) -> None:
        """From 3.13, joining a thread also waits for its C destructors."""
        if sys.version_info >= (3, 13) and self._os_thread and not unpatched.is_finalizing():
            self._os_thread[0].join()  # type: ignore[attr-defined]


def start(task: Task, pool: CarrierPool, on_request: OnRequest) -> None:
    """Give a queued task its OS thread, or raise RuntimeError. Call it inside a section."""
    chosen = _config.setting("max_shadows")
    os_thread: list[object] = []
    alive[task] = None
    try:
        if chosen is not None and len(alive) > chosen:
            raise _refusal(f"max_shadows is {chosen}. Raise that")
        try:
            if len(alive) > thread_limit.most_threads():
                raise RuntimeError("the process would run out of memory mappings")
            os_thread.append(_start_os_thread(partial(_run, task, pool, os_thread, on_request)))
        except (RuntimeError, MemoryError) as error:
            raise _refusal("the system allows no more. Raise its limit") from error
    except BaseException:
        del alive[task]
        raise


def _refusal(limit: str) -> RuntimeError:
    return RuntimeError(
        f"can't start new thread: {cause} keeps state for each thread and gates are off, so each"
        f" thread needs an OS thread. {len(alive) - 1} have one, and {limit}, run fewer threads at"
        " once, or turn the gates on (see `vthreads doctor`). With max_shadows=0 threads share OS"
        " threads, and so the library's state."
    )


@whole_life
@atomic_step
def _run(task: Task, pool: CarrierPool, os_thread: list[object], on_request: OnRequest) -> None:
    carrier = hosts[get_ident()] = alive[task] = BoundCarrier(task, pool, os_thread)
    state = MovableState()
    carrier.preemption_request = PreemptionRequest(state, partial(on_request, carrier))
    task.carrier, task.state = carrier, STARTED
    if task.scopes or task.interruption is not None or _config.FREE_THREADED:
        carrier.expect_force()  # Without the GIL, the monitor must also wake to time collections.
    try:
        if (value := call_out(task.fn, *task.args)) is not None:  # type: ignore[arg-type]
            task.thread._vthreads_value = value  # type: ignore[union-attr]
            del value
    except BaseException as error:
        ending.report_failure(task, error)
    ending.release_all(task, carrier, getcurrent(), state)
    carrier.preemption_request.close()
    carrier.preemption_request = carrier.bell_group = None  # The task still names its carrier.
    carrier.state = GONE
    del task.registry[task.ident], alive[task]
    task.finish()


def _after_fork() -> None:
    alive.clear()
    watched.clear()


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _after_fork)
