"""All that knows CPython's insides: its structures, and the private fields of its stdlib.

Check a new Python release against this package and the C. Importing it refuses an interpreter
that vthreads cannot run on.
"""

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

from vthreads._cpython import layout  # noqa: F401 (It refuses an unchecked version.)
