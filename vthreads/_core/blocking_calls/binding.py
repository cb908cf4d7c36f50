"""The two ends of a bound thread's life: it inherits its starter's settings, and awaits its shadow.

Until it is bound, a thread has no kernel thread to keep its signal mask, affinity and priority. So
its task keeps them, and the signals that are pending for it.
"""

import math
import sys
from types import ModuleType

from vthreads._core import lifecycle
from vthreads._core.cancellation import Shield
from vthreads._core.current import hosts
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.task import Binding, Task
from vthreads._core.waiter import Waiter
from vthreads._cpython.sections import atomic
from vthreads._os import thread_settings
from vthreads._os.thread_settings import Settings
from vthreads._os.unpatched import get_ident, monotonic

# A shadow with no destructors ends well within the first of these, for which the carrier is held.
# Without a time slice it is held for longer, so that a simulation is repeatable.
_USUAL_END, _UNSLICED_END, _LONGEST_PAUSE = 0.0005, 0.1, 0.01
# Before 3.13, `join` does not wait for C destructors, so one may be waiting for the joiner.
_LONGEST_END = math.inf if sys.version_info >= (3, 13) else 1.0

_compiled: ModuleType  # `start` sets it, before anything here needs it.
_usual: Settings  # `take_as_usual` sets it, as `patch_all` begins.
_pending: dict[Task, list[int]] = {}


def start(compiled: ModuleType) -> None:
    global _compiled
    _compiled = compiled


def take_as_usual(settings: Settings) -> None:
    global _usual
    _usual = settings


def usual() -> Settings:
    """The settings that the runtime's own threads began with."""
    return _usual


def settings_of(task: Task) -> Settings:
    return task.kernel_settings or _usual


def inherit(task: Task, shadow: Binding) -> None:
    """On the kernel thread of a shadow that is being bound."""
    thread_settings.apply(settings_of(task), _usual)
    task.shadow = shadow
    _send_pending(task, shadow)


@atomic
def leave_pending(task: Task, number: int) -> None:
    """Keep a signal that a thread blocks, until it has a kernel thread to be sent to."""
    for ended in [each for each in _pending if each.done]:
        _pending.pop(ended, None)
    task.kernel_settings = settings_of(task)  # This makes sure that `inherit` is called.
    _pending.setdefault(task, []).append(number)
    if task.shadow is not None:
        _send_pending(task, task.shadow)


def _send_pending(task: Task, shadow: Binding) -> None:
    for number in _pending.pop(task, ()):
        _compiled.send_signal(shadow.native_id, number)


def go_back() -> None:
    """After the runtime has taken the current thread's carrier home."""
    host = hosts.get(get_ident())
    if host is not None and host.task.shadow is not None:
        host.task.shadow.mount()


def await_end(shadow_ident: int) -> None:
    """As the thread that is ending, inside a section: wait for its C destructors."""
    host, pause, end = hosts[get_ident()], _USUAL_END, monotonic() + _LONGEST_END
    is_unsliced = isinstance(host, Carrier) and not host.pool.settings.time_slice
    has_ended = False
    try:
        has_ended = _compiled.join_shadow(shadow_ident, _UNSLICED_END if is_unsliced else pause)
        while not has_ended and monotonic() < end:
            with Shield():
                Waiter(host, "its C destructors").wait(monotonic() + pause)
            has_ended = _compiled.join_shadow(shadow_ident, 0.0)
            pause = min(2 * pause, _LONGEST_PAUSE)
    finally:
        if not has_ended:
            _compiled.join_shadow(shadow_ident, None)


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _pending.clear)
