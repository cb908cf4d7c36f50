"""Unpatched originals, and all that differs by operating system or CPython version."""

import os
import sys

if os.name != "posix" or sys.implementation.name != "cpython":
    raise ImportError(
        "vthreads needs CPython on Linux, macOS or BSD. Windows is not supported; use WSL there."
    )
if getattr(sys.modules.get("gevent.monkey"), "saved", None) or getattr(
    sys.modules.get("eventlet.patcher"), "already_patched", None
):
    raise ImportError("gevent or eventlet has patched this process; remove that to use vthreads.")

from vthreads._os import layout  # noqa: F401 (It refuses an unchecked Python.)
