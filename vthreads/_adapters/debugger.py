"""pydevd, the debugger inside debugpy and PyCharm."""

import sys
import threading

from vthreads._core import lifecycle
from vthreads._cpython.threads import stdlib


def is_its_own(thread: threading.Thread) -> bool:
    """Its own threads must be OS threads, so that it answers while a carrier is held up."""
    return getattr(thread, "is_pydev_daemon_thread", False) is True


def _show_virtual_threads() -> None:
    """It ignores threads that are not in `threading._active` as that was when it started."""
    find = getattr(sys.modules.get("pydevd"), "get_global_debugger", None)
    if find is not None and (debugger := find()) is not None:
        debugger.threading_active = stdlib._active


lifecycle.carrier_start.add(lifecycle.Stage.TOOLS, _show_virtual_threads)
