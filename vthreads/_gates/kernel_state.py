"""What the kernel keeps for a thread belongs to the virtual thread.

That is its id, clock, signal mask, affinity, priority and namespaces. The stdlib's calls that use
them are of three kinds:

- One that changes them, or reads the clock, binds the thread. The thread then *resides* on its
  shadow's kernel thread: all its code runs there, and not only its calls into C.
- One that asks for the id, or waits for a signal, only binds it.
- One that reads them, or passes them on to a child process, runs as the thread's shadow if it has
  one. Otherwise it runs at the carrier's home, unless the thread has inherited other settings.

A new thread's task takes its starter's `kernel_settings`, and they are applied when it is bound.
"""

import _posixsubprocess
import _signal  # type: ignore[import-not-found]
import _thread
import functools
import os
import posix
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from vthreads._core import (
    Task,
    atomic,
    binding,
    current_task,
    host_if_known,
    lifecycle,
    number_of,
    runtime,
    shadows,
)
from vthreads._cpython import signals
from vthreads._cpython.patching import built_in, wrap
from vthreads._gates import gating
from vthreads._os import own_threads, thread_settings, unpatched
from vthreads._os.unpatched import get_native_id

Call = Callable[..., Any]

_LOAN_THREAD, _LOAN_SETTINGS = 2, 4  # These are values of `Loan` in gates.h.
_GATED = [
    (_signal, "pause sigwait sigwaitinfo sigtimedwait", _LOAN_THREAD),
    (_signal, "sigpending raise_signal", _LOAN_SETTINGS),
    (posix, "getpriority sched_getaffinity sched_getscheduler sched_getparam", _LOAN_SETTINGS),
    (posix, "fork forkpty", _LOAN_THREAD),  # The child may tie itself to its parent thread.
    (posix, "posix_spawn posix_spawnp system execv execve", _LOAN_SETTINGS),
    (_posixsubprocess, "fork_exec", _LOAN_SETTINGS),
]
_FIRST_MADE_UP_ID = 1 << 22  # Linux gives no thread an id as large as this.
_MADE_UP_IDS = 1 << 30
_SIGNALS = frozenset(_signal.valid_signals())

_is_installed = False


def _bind() -> Any:
    """Return the current thread's `Binding`, or None if it can have none."""
    compiled = gating.compiled_if_loaded()
    if compiled is None and (host := host_if_known()) is not None and host.task.virtual:
        compiled = gating.compiled_if_possible()
    return compiled and compiled.visit(_LOAN_THREAD)


def _reside() -> None:
    if shadow := _bind():
        shadow.reside()


def visit_own_settings() -> None:
    """Go to a kernel thread that has the current thread's settings, until it next unmounts."""
    if compiled := gating.compiled_if_loaded():
        compiled.visit(_LOAN_SETTINGS)


# Inheriting.


def note_settings() -> None:
    """Read the current thread's settings for its children, since C may have changed them."""
    if _is_installed and (not (task := current_task()).virtual or task.shadow is not None):
        _note_settings(task)


@atomic
def _note_settings(task: Task) -> None:
    if task.virtual:
        visit_own_settings()
    settings = thread_settings.read()
    task.kernel_settings = None if settings == binding.usual() else settings
    if task.kernel_settings is not None and own_threads.native_ids:
        gating.compiled_if_possible()  # Its children need the gates in `_GATED`.
    if settings.mask != own_threads.mask and signals.is_main_thread():
        _share_mask(settings.mask)


def _share_mask(mask: set[int]) -> None:
    """Have the runtime's own threads block what the main thread blocks."""
    own_threads.mask = mask
    unpatched.sleep_until(lambda: not own_threads.starting, 0.0001)
    own_threads.starting.clear()
    if compiled := gating.compiled_if_loaded():
        compiled.share_mask(own_threads.native_ids, mask != binding.usual().mask)


def _take_as_usual() -> None:
    """The runtime's threads are about to be started by this one, and to inherit its settings."""
    binding.take_as_usual(thread_settings.read())
    if (host := host_if_known()) is not None:
        host.task.kernel_settings = None
    _share_mask(binding.usual().mask)


# Changing and reading.


def _changing(original: Call) -> Call:
    def call(*args: object, **kwargs: object) -> object:
        _reside()
        try:
            return original(*args, **kwargs)
        finally:
            note_settings()

    return call


def _reading_clock(*question: object) -> Callable[[Call], Call]:
    """For a call that reads the thread's clock if its arguments are those in `question`."""

    def make(original: Call) -> Call:
        def call(*args: object) -> object:
            if args == question:
                _reside()
            return original(*args)

        return call

    return make


def _spawning(original: Call) -> Call:
    """A `preexec_fn` can tie the child to its parent thread, as `ptrace` and `prctl` do."""

    def fork_exec(*args: object) -> object:
        has_preexec_fn = any(map(callable, args[-2:]))
        if has_preexec_fn and gating.compiled_if_loaded():
            _bind()
        return original(*args)

    return fork_exec


def _finding_clock(original: Call) -> Call:
    def pthread_getcpuclockid(ident: int, /) -> object:
        task = runtime.find(ident) if isinstance(ident, int) else None
        if task is not None and task is current_task():
            _reside()
        if task is None or task.shadow is None:
            return original(ident)
        return ~task.shadow.native_id << 3 | 6  # This is how Linux names a thread's clock.

    return pthread_getcpuclockid


# Naming a thread.


def _own_native_id() -> int:
    shadow = _bind()
    return int(shadow.native_id) if shadow else get_native_id()


def _id_of_kernel_thread() -> int:
    host = host_if_known()
    is_bound = host is not None and host.task.virtual and host.task.shadow is not None
    return host.task.shadow.native_id if is_bound else get_native_id()  # type: ignore[union-attr]


def _made_up_id(task: Task) -> int:
    return _FIRST_MADE_UP_ID + number_of(task.ident) % _MADE_UP_IDS


def native_id_of(task: Task) -> int | None:
    """None without gates. A tool may ask this of every thread, so it binds only the current one."""
    if not _is_installed or gating.compiled_if_possible() is None:
        return None
    if task is current_task():
        return _own_native_id()
    return _made_up_id(task) if task.shadow is None else task.shadow.native_id


def _naming_a_thread(position: int, own: Callable[[Call], Call] | None) -> Callable[[Call], Call]:
    """For a call whose argument at `position` is a thread's id, or 0 for the current thread."""

    def make(original: Call) -> Call:
        for_current = original if own is None else own(original)

        def call(*args: object, **kwargs: object) -> object:
            named = args[position] if len(args) > position else kwargs.get("who")
            which = (args[0] if args else kwargs.get("which")) if position else os.PRIO_PROCESS
            if type(named) is not int or which != os.PRIO_PROCESS:
                return original(*args, **kwargs)
            if named in (0, _id_of_kernel_thread()):
                return for_current(*args, **kwargs)
            tasks = runtime.tasks() if named >= _FIRST_MADE_UP_ID else ()
            task = next((each for each in tasks if _made_up_id(each) == named), None)
            if task is None:
                return original(*args, **kwargs)
            real = 0 if task.shadow is None else task.shadow.native_id
            if len(args) > position:
                args = (*args[:position], real, *args[position + 1 :])
            else:
                kwargs["who"] = real
            make_call = functools.partial(original, *args, **kwargs)
            return make_call() if real else _call_with_settings_of(task, make_call)

        return call

    return make


def _call_with_settings_of(task: Task, call: Callable[[], object]) -> object:
    """A thread that is not bound has no kernel thread, so a new one takes its place."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            thread_settings.apply(binding.settings_of(task), binding.usual())
            before, result = thread_settings.read(), call()
            if (after := thread_settings.read()) != before:
                task.kernel_settings = after
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    unpatched.start_muted_thread(run, ())
    return outcome.result()


def send_signal(task: Task, number: int) -> bool:
    """`pthread_kill`, for a virtual thread. Return False if gates have no part in that."""
    if not (_is_installed and task.virtual and isinstance(number, int) and number in _SIGNALS):
        return False
    is_blocked = number in binding.settings_of(task).mask
    compiled = gating.compiled_if_possible() if is_blocked else gating.compiled_if_loaded()
    if compiled is None:
        return False
    if task.shadow is not None:
        compiled.send_signal(task.shadow.native_id, number)
    elif is_blocked:
        binding.leave_pending(task, number)
    else:
        # A handler is the whole process's. Only a call into C can tell which thread has run it.
        call = shadows.calls_in_progress().get(task)
        compiled.send_signal(0 if call is None else call.kernel_id(), number)
    return True


def _gate_calls(compiled: ModuleType) -> None:
    for module, names, loan in _GATED:
        for name in filter(vars(module).__contains__, names.split()):
            compiled.gate_function(built_in(module, name), loan)


def install() -> None:
    global _is_installed
    if sys.platform != "linux":
        return
    _is_installed = True
    _take_as_usual()
    lifecycle.first_thread.add(lifecycle.Stage.INTERPRETER, _take_as_usual)
    lifecycle.reset_in_child.add(lifecycle.Stage.INTERPRETER, own_threads.after_fork)
    wrap(_thread, "get_native_id", lambda original: _own_native_id)
    wrap(_posixsubprocess, "fork_exec", _spawning)
    wrap(_signal, "pthread_sigmask", _changing)
    for name in ("nice", "setns", "unshare"):
        wrap(os, name, _changing)
    for name in ("affinity", "scheduler", "param"):
        wrap(os, f"sched_set{name}", _naming_a_thread(0, _changing))
        wrap(os, f"sched_get{name}", _naming_a_thread(0, None))
    wrap(os, "setpriority", _naming_a_thread(1, _changing))
    wrap(os, "getpriority", _naming_a_thread(1, None))
    for suffix in ("", "_ns"):
        wrap(time, f"thread_time{suffix}", _reading_clock())
        wrap(time, f"clock_gettime{suffix}", _reading_clock(time.CLOCK_THREAD_CPUTIME_ID))
    wrap(resource, "getrusage", _reading_clock(resource.RUSAGE_THREAD))
    wrap(time, "pthread_getcpuclockid", _finding_clock)


gating.on_load.add(lifecycle.Stage.RUNTIME, _gate_calls)
