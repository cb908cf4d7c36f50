"""Pins a virtual thread for the moment of its fork.

Before any hook runs in the child, CPython frees what the other OS threads held. If a finalizer then
waited on the carrier, that would run the parent's threads a second time. The gates add a guard of
their own, which also holds the carrier.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager

from vthreads._core import lifecycle
from vthreads._core.current import Pinned
from vthreads._cpython import patching
from vthreads._cpython.sections import atomic, get_ident

guards: list[Callable[[], AbstractContextManager[None]]] = [Pinned]
_pins: dict[int, list[AbstractContextManager[None]]] = {}  # This is by OS thread.


@atomic
def _pin() -> None:
    pins = _pins[get_ident()] = [guard() for guard in guards]
    for pin in pins:
        pin.__enter__()


@atomic
def _unpin() -> None:
    if not lifecycle.is_new_child():
        for pin in _pins.pop(get_ident(), ()):
            pin.__exit__(None, None, None)


def _unpinned(show: Callable[[object], None]) -> Callable[[object], None]:
    def show_warning(message: object) -> None:
        _unpin()
        show(message)

    return show_warning


@functools.cache  # A child has a first thread of its own, but it has this patch already.
def _unpin_for_warnings() -> None:
    """Python 3.12 warns of threads before the parent's hooks run. Showing that may need a lock
    that another thread of this carrier holds."""
    patching.wrap(warnings, "_showwarnmsg", _unpinned)


lifecycle.last_before_fork.add(lifecycle.Stage.INTERPRETER, _pin)
lifecycle.first_after_fork_in_parent.add(lifecycle.Stage.INTERPRETER, _unpin)
lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _pins.clear)
if sys.version_info[:2] == (3, 12):
    lifecycle.first_thread.add(lifecycle.Stage.RUNTIME, _unpin_for_warnings)
