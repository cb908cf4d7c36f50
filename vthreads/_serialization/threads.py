"""All that saving and resuming know about threads.

A thread's stack begins with the frames of whatever runs it: vthreads, `threading`, an executor or
Celery. Those are not saved. They receive `Serialized` as they would any error from the target.
"""

import copyreg
import functools
import threading
import types
from collections.abc import Callable
from types import FrameType

from vthreads._core import BlockingCall, current_task
from vthreads._cpython.frames import call_path, continuation
from vthreads._cpython.frames.call_path import NotResumableError
from vthreads._cpython.threads import LAZY_FIELDS
from vthreads._errors import Serialized
from vthreads._threads.thread import Thread

_CELERY_TASK = "vthreads._servers.job", "guarded"  # the frame that calls a task's body
_TARGET_FIELDS = {"_target", "_args", "_kwargs"}
_STDLIB_FIELDS = {*vars(threading.Thread(name="sample")), *LAZY_FIELDS}
_ORIGINAL_CLASS = "_vthreads_original_class"


def _place(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _is_runtime(frame: FrameType) -> bool:
    return _place(frame)[0].partition(".")[0] == "vthreads"


def _is_runner(frame: FrameType) -> bool:
    module, function = _place(frame)
    if module == "threading":
        return function in ("_bootstrap", "_bootstrap_inner", "run")
    return module == "concurrent.futures.thread" or _is_runtime(frame)


def own_frames(last: FrameType) -> list[FrameType]:
    """The frames from that of the thread's target to `last`."""
    frames = [last]
    while frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    frames.reverse()
    places = list(map(_place, frames))
    if _CELERY_TASK in places:
        first = places.index(_CELERY_TASK) + 1
    else:
        first = next(
            (n for n, frame in enumerate(frames) if not _is_runner(frame)), len(frames) - 1
        )
    thread = threading.current_thread()
    if thread is threading.main_thread():
        raise NotResumableError(
            "it is the main thread, whose first frame is a module's; call the function through"
            " vthreads.run or vthreads.spawn"
        )
    if any(frame.f_code is BlockingCall.run.__code__ for frame in frames[:first]):
        raise NotResumableError("it is inside vthreads.blocking, which runs on another stack")
    for frame in frames[first:-1]:
        if _is_runtime(frame) and frame.f_code is not Thread.run.__code__:  # `super().run()`
            raise NotResumableError(
                f"it is inside {call_path.describe(frame)}, a part of vthreads that cannot be saved"
            )
    # These two may be called from C, by a context or by the scheduler.
    targets = type(thread).run, current_task().fn
    if not any(call_path.forwards_to(target, frames[first]) for target in targets):
        if not first:
            raise NotResumableError(f"C code has called {call_path.describe(frames[first])}")
        continuation.require_plain_call(frames[first - 1], frames[first])
    return frames[first:]


def outcome(first: FrameType) -> BaseException:
    """The exception that ends a saved thread, whose first own frame this is."""
    runner = first.f_back
    thread = threading.current_thread()
    has_result = isinstance(thread, Thread) or current_task().virtual
    if not has_result and (runner is None or _place(runner)[0] == "threading"):
        return SystemExit()  # the only one that the stdlib's own threads do not report
    return Serialized(f"{thread.name} was saved by park_and_serialize, and has ended")


def saved_class(thread: threading.Thread) -> type | None:
    """The thread's class, if that is the user's."""
    kind = original_class(type(thread))
    return None if kind.__module__.partition(".")[0] in ("threading", "vthreads") else kind


def own_attributes(thread: threading.Thread) -> tuple[dict[str, object], dict[str, object]]:
    """What the user has stored on the thread: in its `__dict__`, and in slots."""
    if saved_class(thread) is not None:
        skipped = _STDLIB_FIELDS - _TARGET_FIELDS  # a subclass's `run` may use its target
    elif type(thread) in (Thread, threading.Thread):
        skipped = _STDLIB_FIELDS
    else:
        return {}, {}
    attributes = {
        name: value
        for name, value in vars(thread).items()
        if name not in skipped and not name.startswith("_vthreads_")
    }
    slots: list[str] = copyreg._slotnames(type(thread))  # type: ignore[attr-defined]
    return attributes, {name: getattr(thread, name) for name in slots if hasattr(thread, name)}


@functools.lru_cache
def resumable_class(kind: type) -> type:
    """A subclass of `threading.Thread`, with the methods of `vthreads.Thread` if it lacks them."""
    if issubclass(kind, Thread):
        return kind
    fields = {_ORIGINAL_CLASS: kind, "__module__": kind.__module__}
    return types.new_class(
        kind.__name__, (kind, Thread), exec_body=lambda body: body.update(fields)
    )


def original_class(kind: type) -> type:
    original: type = vars(kind).get(_ORIGINAL_CLASS, kind)
    return original


def blank(kind: type | None, name: str, daemon: bool) -> Thread[object]:
    """An unstarted thread. Its class's `__init__` is not run, since its attributes were saved."""
    thread: Thread[object] = object.__new__(resumable_class(kind or Thread))
    Thread.__init__(thread, name=name, daemon=daemon)
    return thread


def start(thread: Thread[object], resume: Callable[[], object]) -> None:
    """Start the thread with `resume` in place of its `run`."""

    def run() -> None:
        del thread.run
        value = resume()
        if value is not None:
            thread._vthreads_value = value

    thread.run = run  # type: ignore[method-assign]
    Thread.start(thread)
