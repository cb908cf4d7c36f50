"""The flag by which Python 3.12 refuses to start OS threads while the program is still running.

Python sets it before the `atexit` hooks, and until 3.12.3 even before it waits for the other
threads. Threads that exist go on working then, so virtual ones still need their spare and
compensating carriers. Other versions refuse only once no other thread can run.
"""

import ctypes
import sys

from vthreads._cpython import interpreter

_OFFSET = 44  # This is the field `finalizing` of `PyInterpreterState`.

_flag: ctypes.c_int | None = None
if sys.version_info[:2] == (3, 12):
    _flag = ctypes.c_int.from_address(interpreter.ADDRESS + _OFFSET)


def clear() -> bool:
    """Let OS threads start until `restore`. Return False if there is no such flag to clear."""
    if _flag is None:
        return False
    _flag.value = 0
    return True


def restore() -> None:
    """After the last `atexit` hook: refuse for good, since a new thread would never run."""
    global _flag
    flag, _flag = _flag, None
    if flag is not None:
        flag.value = 1
