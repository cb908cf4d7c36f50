"""Where each supported CPython keeps the fields that vthreads reads and writes.

Importing this module refuses an interpreter that is not in the table, before any of its memory is
touched. A wrong offset would not raise an error: it would corrupt the process.
"""

import os
import struct
import sys
from typing import NamedTuple

OVERRIDE = "VTHREADS_UNCHECKED_PYTHON"


class ThreadStateLayout(NamedTuple):
    """Byte offsets into `PyThreadState`. A field that a version lacks is None."""

    recursion_remaining: int
    c_recursion_remaining: int | None
    tracing: int
    profile_function: int  # The trace function follows, and then an object for each.
    dictionary: int
    generator_hooks: int  # The hook for the first iteration, and then the finalizer.
    local_key: int | None  # The key of `threading.local` data, and then its sentinel.
    cframe: int | None  # It points to the flag that says whether any hook is set.
    eval_breaker: int | None


_LAYOUTS = {
    (3, 11): ThreadStateLayout(32, None, 44, 64, 128, 208, None, 56, None),
    (3, 12): ThreadStateLayout(28, 36, 44, 64, 112, 192, None, None, None),
    (3, 13): ThreadStateLayout(44, 52, 60, 80, 128, 192, 288, None, 24),
    (3, 14): ThreadStateLayout(48, None, 60, 80, 128, 192, 288, None, 24),
    (3, 15): ThreadStateLayout(52, None, 64, 104, 152, 216, 328, None, 24),
}
_FREE_THREADED_VERSIONS = {(3, 14)}
THREAD_STATE_SIZE = 512  # This covers every field above.


def _what_is_unchecked() -> str | None:
    version = sys.version_info[:2]
    name = "Python {}.{}".format(*version)
    if version not in _LAYOUTS:
        return name
    if sys.version_info[3] in ("alpha", "beta"):
        return f"a preview of {name}"
    if "t" in sys.abiflags and version not in _FREE_THREADED_VERSIONS:
        return f"free-threaded {name}"
    if struct.calcsize("P") != 8:
        return f"a 32-bit build of {name}"
    if hasattr(sys, "getobjects"):
        return f"a build of {name} that traces references"
    return None


_is_overridden = os.environ.get(OVERRIDE, "").strip() == "1"
if (_unchecked := _what_is_unchecked()) and not _is_overridden:
    raise ImportError(
        f"vthreads writes to CPython's own structures, and has not been checked on {_unchecked}."
        " Use a 64-bit Python 3.11 to 3.15, or free-threaded 3.14."
        f" To try this one anyway, at the risk of a crash, set {OVERRIDE}=1."
    )
if "t" in sys.abiflags and sys.version_info < (3, 14, 4) and not _is_overridden:
    raise ImportError(
        "vthreads needs free-threaded Python 3.14.4 or later, because greenlet's wheel crashes on"
        f" earlier releases. Upgrade Python, or build greenlet from source and set {OVERRIDE}=1."
    )

THREAD_STATE = _LAYOUTS.get(sys.version_info[:2]) or _LAYOUTS[max(_LAYOUTS)]
