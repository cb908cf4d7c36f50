"""The scheduler's side of calls through gates. `vthreads/_gates` opens with the whole story.

A short call never comes here. One that is handed off parks its caller in `_park` until the shadow
calls `_finish`.

The call is never abandoned, since it may be writing into the caller's buffers, and its result is
never thrown away, since that may be a lock or a message. So an interrupt or a timeout ends only the
waits in its callbacks. One that is due is raised before a call that is expected to be handed off,
as by any other call that leaves the carrier.
"""

import sys
from _ctypes import CFuncPtr
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

from vthreads import _config
from vthreads._core import current, forking
from vthreads._core.blocking_calls import binding
from vthreads._core.blocking_calls.shadow_host import ShadowHost
from vthreads._core.cancellation import checkpoint, is_clean_up
from vthreads._core.current import hosts
from vthreads._core.monitor import stalls
from vthreads._core.task import Host, Task
from vthreads._cpython import callees, sections, signals
from vthreads._cpython.sections import atomic
from vthreads._os import own_threads, thread_limit
from vthreads._os.unpatched import get_ident, monotonic

__all__ = ["ShadowHost"]

_SETTLING = 0.0001  # A shadow needs a moment to finish after it has woken its caller.
_USUAL_SLICE = 0.01


class Whereabouts(NamedTuple):
    """A carrier may be running on a shadow's kernel thread."""

    kernel_id: int  # The id of the kernel thread that it is on now.
    journeys: int


_compiled: ModuleType  # `start` sets it, before anything here can be called.
_is_started = False


def start(compiled: ModuleType) -> str | None:
    """Connect the extension to the scheduler. Return why not, if its self-test fails."""
    global _compiled, _is_started
    _compiled = compiled
    binding.start(compiled)
    _apply_settings()
    fault: str | None = compiled.start(
        hosts,
        vars(Host)["task"],
        _interrupt_due,
        _park,
        _take_turn,
        _finish,
        binding.inherit,
        binding.await_end,
        _adopt_child,
    )
    if fault is None:
        _is_started = True
        _config.listeners.append(_apply_settings)
        hosts.adopt = _with_shadows(hosts.adopt)
        current.host_of_shadow = _host_of_shadow
        own_threads.go_home, own_threads.go_back = compiled.go_home, binding.go_back
        forking.guards.append(_CallerStandingBy)
    return fault


def _apply_settings() -> None:
    chosen = _config.setting("max_shadows")
    _compiled.set_limits(
        sys.maxsize if chosen is None else chosen,
        thread_limit.most_threads(),
        _config.usable_cores(),
        _config.setting("time_slice") or _USUAL_SLICE,  # With none, the caller holds its carrier.
    )


def _host_of(shadow_ident: int, task: Task) -> ShadowHost:
    host = hosts.get(shadow_ident)
    host = host or hosts.setdefault(shadow_ident, ShadowHost(task, _compiled, shadow_ident))
    assert isinstance(host, ShadowHost)
    return host


@atomic
def _host_of_shadow() -> Host | None:
    task = _compiled.task_of(get_ident())
    return _host_of(get_ident(), task) if task else None


def _with_shadows(adopt_thread: Callable[[], Host]) -> Callable[[], Host]:
    return sections.atomic_step(lambda: _host_of_shadow() or adopt_thread())


def calls_in_progress() -> dict[Task, ShadowHost]:
    """The calls that have been handed off. `sys._current_frames` has their stacks."""
    shadows = [host for host in hosts.copy().values() if isinstance(host, ShadowHost)]
    return {host.task: host for host in shadows if host.since is not None and not host.finished}


def callers_among(os_idents: Iterable[int]) -> dict[int, Task | None]:
    """Those of these OS threads that are shadows, each with the task that is calling it, if any."""
    found = {ident: _compiled.task_of(ident) for ident in os_idents} if _is_started else {}
    return {ident: task or None for ident, task in found.items() if task is not None}


def whereabouts(os_ident: int) -> Whereabouts | None:
    """None for an OS thread that has had nothing to do with gates."""
    found = _compiled.whereabouts(os_ident) if _is_started else None
    return found and Whereabouts(*found)


def processor_time(os_ident: int) -> float | None:
    """An OS thread's seconds, on whichever kernel threads. None if gates have no part in that."""
    nanoseconds = _compiled.processor_time(os_ident) if _is_started else None
    return None if nanoseconds is None else nanoseconds / 1e9


def kernel_id_of(os_ident: int, home: int) -> int:
    found = whereabouts(os_ident)
    return home if found is None else found.kernel_id


class _CallerStandingBy:
    """A block round a fork. If that is made as a shadow, its caller must be there in the child."""

    def __enter__(self) -> None:
        shadow = hosts[get_ident()]
        self._is_recalled = isinstance(shadow, ShadowHost) and _compiled.hand_off()
        if self._is_recalled and isinstance(shadow, ShadowHost):
            shadow.recalled = True
            shadow.wake_caller()
            _compiled.await_caller()

    def __exit__(self, *exc_info: object) -> None:
        if self._is_recalled:
            _compiled.dismiss_caller()


# The extension calls the rest, each inside an atomic section.


def _interrupt_due(task: Task, function: object) -> BaseException | None:
    """As the caller, before a call that is expected to be handed off. `function` is its first
    argument, which for ctypes is what is being called."""
    frame = sys._getframe().f_back
    if frame is not None and is_clean_up(callees.name_called_by(frame)):
        return None
    if isinstance(function, CFuncPtr) and is_clean_up(getattr(function, "__name__", "")):
        return None
    try:
        checkpoint(task)
    except BaseException as error:
        return error.with_traceback(None)
    return None


def _park(shadow_ident: int, in_section: bool) -> None:
    """As the caller. It is called again for as long as the shadow has not finished."""
    carrier = hosts[get_ident()]
    shadow = _host_of(shadow_ident, carrier.task)
    shadow.in_section = in_section
    if shadow.since is not None:
        return shadow.block_caller(carrier, _SETTLING)
    shadow.since, site = monotonic(), ("<built-in>", 0, "")
    if (frame := sys._getframe().f_back) is not None:
        site = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    while not shadow.finished:
        shadow.block_caller(carrier, None)
        if shadow.recalled:
            shadow.recalled = False
            if _compiled.stand_by(shadow_ident):
                return  # This is the child of the fork, and the call has ended.
    seconds, place = monotonic() - shadow.since, stalls.handed_off.count_call([site])
    place.seconds += seconds
    place.longest = max(place.longest, seconds)


def _take_turn() -> None:
    hosts[get_ident()].keep_carrier()


def _finish() -> None:
    shadow = hosts[get_ident()]
    assert isinstance(shadow, ShadowHost)
    shadow.finished = True
    shadow.wake_caller()


def _adopt_child() -> None:
    """As the caller of a call that has forked, which now becomes the main thread."""
    signals.add_main_thread()
    sections.register_thread()
