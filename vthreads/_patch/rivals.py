"""gevent and eventlet patch the same calls as we do, so a process can have only one of us."""

import sys
from types import FunctionType, ModuleType
from typing import NoReturn

from vthreads._adapters.late_imports import when_imported
from vthreads._cpython.patching import rebind


def refuse_if_patched() -> None:
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if getattr(gevent, "saved", None) or getattr(eventlet, "already_patched", None):
        raise RuntimeError(
            "gevent or eventlet has patched this process; remove that to use vthreads."
        )


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "vthreads has patched this process, so gevent or eventlet cannot patch it too; remove"
        " that library's monkey patching."
    )


def _disarm(module: ModuleType) -> None:
    """A function's code is changed where it can be, since it may have been imported by name."""
    for name, value in vars(module).copy().items():
        if type(value) is FunctionType and name.startswith(("patch_", "monkey_patch")):
            if value.__closure__:
                rebind(module, name, _refuse)
            elif name != "patch_function":  # This one of eventlet's lasts only for one call.
                value.__code__ = _refuse.__code__


def install() -> None:
    for name in ("gevent.monkey", "eventlet.patcher"):
        when_imported(name, _disarm)
