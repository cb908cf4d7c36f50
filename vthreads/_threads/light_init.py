"""`threading.Thread.__init__` without what only an OS thread needs, which is most of its cost.

Those fields are made when they are first read. Unusual arguments go to the stdlib's method.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vthreads._core import current_task
from vthreads._cpython.threads import stdlib
from vthreads._threads import launch

_general: Callable[..., None] = threading.Thread.__init__


def init(
    self: Any,
    group: None = None,
    target: Callable[..., object] | None = None,
    name: str | None = None,
    args: Iterable[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    daemon: bool | None = None,
    **others: object,
) -> None:
    if group is not None or others or self._initialized:
        self._vthreads_task = None  # `__init__` makes a used thread new again.
        return _general(self, group, target, name, args, kwargs, daemon=daemon, **others)
    if name:
        name = str(name)
    else:
        purpose = getattr(target, "__name__", None)
        name = (
            f"Thread-{stdlib._counter()}"
            if purpose is None
            else f"Thread-{stdlib._counter()} ({purpose})"
        )
    self._target = target
    self._name = name
    self._args = args
    self._kwargs = {} if kwargs is None else kwargs
    if daemon is None:
        parent = current_task()
        daemon = launch.is_daemon(parent) if parent.carrier is None else parent.daemon
    self._daemonic = daemon
    self._ident = None
    self._initialized = True
    self._stderr = sys.stderr
