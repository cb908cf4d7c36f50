"""Ways to raise an exception at the nth place where one can come in a call.

Each takes `n`, the call and the trial that it belongs to. It returns False if the call has fewer
than `n` such places. It asserts that an exception which it has injected comes out.
"""

import ctypes
import signal
import sys
from functools import partial

import vthreads
from vthreads._config import FREE_THREADED
from vthreads._core import atomic_step, current_host, current_task
from vthreads._core.monitor import forcing, preemption
from vthreads._cpython import signals
from vthreads._cpython.sections import get_ident, is_marked


class InjectedError(Exception):
    pass


_swallowed = []


def _on_unraisable(report):
    """A finalizer may happen to run during a call, and CPython drops what is raised inside one."""
    if report.exc_type is not InjectedError:
        return sys.__unraisablehook__(report)
    _swallowed.append(report.exc_traceback.tb_frame.f_globals["__name__"])


def _point():
    """CPython runs signal handlers on entering a function."""


class _Retrip:
    """Marks a signal as having come. CPython would look for it at once after a call."""

    __getitem__ = staticmethod(ctypes.pythonapi["PyErr_SetInterruptEx"])


def _signal(n, call, before_raising):
    """A chain of signals visits each point at which CPython runs handlers. The nth one raises."""
    retrip, number, raised, active = _Retrip(), int(signal.SIGUSR1), [], [True]

    def handler(number, frame):
        raised.append(True)
        before_raising()
        raise InjectedError

    signal.signal(number, handler)
    guard = signals._get_in_c(number)

    @atomic_step
    def count(number, frame):
        nonlocal n
        n -= bool(active)
        if active and n == 0:
            guard(number, frame)
        elif active:
            retrip[number]

    signals._set_in_c(number, count)
    sys.unraisablehook, _swallowed[:] = _on_unraisable, []
    try:
        try:
            retrip[number]
            call()
        finally:
            del active[:]
        _point()
        if FREE_THREADED:  # CPython may have put off the pending call until the next wait.
            signals.run_deferred()
    except InjectedError:
        return True
    if _swallowed and not _swallowed[0].startswith("vthreads"):
        return True
    assert not raised and n > 0, "the signal's exception was lost"
    return False


def raising_signal(n, call, trial):
    return _signal(n, call, int)


def signal_that_races_a_wake_up(n, call, trial):
    """The call's partner acts while the handler is running."""
    return _signal(n, call, trial.release_partner)


def _hook(install, n, call, trial):
    def hook(frame, event, argument):
        nonlocal n
        if "tests" not in frame.f_globals["__name__"]:
            n -= 1
            if n == 0:
                raise InjectedError
        return hook

    trial.from_a_hook = True
    sys.unraisablehook, _swallowed[:] = _on_unraisable, []
    try:
        install(hook)
        call()
        install(None)
    except InjectedError:
        return True
    finally:
        install(None)
    assert n > 0 or _swallowed, "the hook's exception was lost"
    return n <= 0


trace_hook = partial(_hook, sys.settrace)
profile_hook = partial(_hook, sys.setprofile)


def forced_interrupt(n, call, trial):
    """A preemption request is answered at each function entry from the nth on, until it raises."""
    task, carrier = current_task(), current_host()

    def hook(frame, event, argument):
        nonlocal n
        n -= 1
        if n == 0:
            vthreads.interrupt(task.thread, force=True)
        preemption._passes[get_ident()] = forcing.MOST_PASSES - 1  # It has given up on loops.
        if (
            n <= 0
            and not is_marked(frame.f_code)
            and (error := preemption.on_request(carrier, frame))
        ):
            raise error

    try:
        sys.settrace(hook)
        call()
        sys.settrace(None)
        vthreads.yield_now()
    except vthreads.Interrupted:
        return True
    finally:
        sys.settrace(None)
    assert n > 0, "the interrupt was lost"
    return False


def _room():
    try:
        return _room() + 1
    except RecursionError:
        return 0


def _descend(levels, call):
    return _descend(levels - 1, call) if levels else call()


def recursion_limit(n, call, trial):
    """Make the call with room for `n` frames. Deeper calls than the first that works may fail."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit - _room() + 60)
    try:
        _descend(_room() - n + 1, call)
    except RecursionError:
        pass
    finally:
        sys.setrecursionlimit(limit)
    return n < 20


ON_MAIN = {
    "signal": raising_signal,
    "signal and wake-up": signal_that_races_a_wake_up,
    "trace hook": trace_hook,
    "recursion": recursion_limit,
}
ON_VIRTUAL = {
    "virtual, forced interrupt": forced_interrupt,
    "virtual, trace hook": trace_hook,
    "virtual, profile hook": profile_hook,
    "virtual, recursion": recursion_limit,
}
