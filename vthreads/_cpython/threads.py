"""The private names of `threading`, which differ from release to release."""

import _thread
import contextvars
import sys
import threading
from collections.abc import Callable
from typing import Any

stdlib: Any = threading  # This reaches the module's private names.
INHERITS_CONTEXT = bool(getattr(sys.flags, "thread_inherit_context", False))
_HANDLE = "_os_thread_handle" if sys.version_info >= (3, 14) else "_handle"


class _MadeWhenRead:
    def __init__(self, name: str, make: Callable[[threading.Thread], object]) -> None:
        self._name, self._make = name, make

    def __get__(self, thread: threading.Thread | None, owner: object = None) -> object:
        return self if thread is None else vars(thread).setdefault(self._name, self._make(thread))


def _new_started_event(thread: threading.Thread) -> threading.Event:
    stdlib._dangling.add(thread)  # A fork resets the events of the threads listed there.
    return threading.Event()


STARTED_EVENT = _MadeWhenRead("_started", _new_started_event)
# These class attributes stand in for the fields that `Thread.__init__` makes for an OS thread.
LAZY_FIELDS: dict[str, object] = {
    "_started": STARTED_EVENT,
    "_invoke_excepthook": staticmethod(stdlib._make_invoke_excepthook()),
    "_native_id": None,
}
if sys.version_info >= (3, 13):
    LAZY_FIELDS[_HANDLE] = _MadeWhenRead(_HANDLE, lambda thread: stdlib._ThreadHandle())
else:
    LAZY_FIELDS.update(_tstate_lock=None, _is_stopped=False)
if sys.version_info >= (3, 14):
    LAZY_FIELDS["_context"] = None


def given_context(thread: threading.Thread) -> contextvars.Context | None:
    """The `context` argument of a thread. Before 3.14 the field's name is free for subclasses."""
    context = getattr(thread, "_context", None) if sys.version_info >= (3, 14) else None
    return context if type(context) is contextvars.Context else None


def platform_threads() -> dict[int, threading.Thread]:
    """The OS threads that `threading` knows, by ident, read without taking its lock."""
    return dict(dict.items(stdlib._active))


def platform_thread(ident: int) -> threading.Thread | None:
    found: threading.Thread | None = dict.get(stdlib._active, ident)
    return found


def become_main_thread(
    thread: threading.Thread, ident: int, allocate: Callable[[], object]
) -> None:
    """In a forked child: give the virtual thread that forked what a main thread must have."""
    fields = vars(thread)
    fields.update(_name=thread.name, _daemonic=thread.daemon, _ident=ident, _is_stopped=False)
    fields["_native_id"] = threading.get_native_id()
    if sys.version_info >= (3, 13):
        fields[_HANDLE] = _thread._make_thread_handle(threading.get_ident())  # type: ignore[attr-defined]
    else:
        fields["_tstate_lock"] = allocate()
    stdlib._active[threading.get_ident()] = thread


def report_unraisable(error: BaseException, fn: object) -> None:
    """Tell of the failure of a thread from `_thread.start_new_thread`, as C does."""
    message = "Exception ignored in thread started by"
    origin = (f"{message} {fn!r}", None) if sys.version_info >= (3, 13) else (message, fn)
    # No global may hold this type. Ours last to the end, when CPython expects it to be unused.
    kind: Any = next(c for c in tuple.__subclasses__() if c.__name__ == "UnraisableHookArgs")
    report = kind((type(error), error, error.__traceback__, *origin))
    try:
        sys.unraisablehook(report)
    except BaseException:
        sys.__unraisablehook__(report)
