"""Reading an address that may not be mapped.

The bytes go through a pipe, because `write` fails with EFAULT where a plain read would crash. The
pipe is opened in advance, since finalizers often run when a program is short of descriptors.
"""

import ctypes
import errno
import os

from vthreads._cpython import capi
from vthreads._cpython.patching import original
from vthreads._cpython.sections import Mutex

# These calls keep the GIL, which a caller that reads fifty addresses could not afford to wait for.
# They do without `use_errno`, which would overwrite the program's own `ctypes.get_errno()`.
_libc = ctypes.PyDLL(None)
_write, _read = _libc["write"], _libc["read"]
_write.restype = _read.restype = ctypes.c_ssize_t
_write.argtypes = _read.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
_open_pipe, _close = original(os.pipe), original(os.close)

_mutex = Mutex()  # It guards the pipe's contents, and `_word`.
_word = (ctypes.c_size_t * 1)()
_ends: list[int] = []


def open_pipe() -> None:
    if not _ends:
        _ends.extend(_open_pipe())


def after_fork() -> None:
    global _mutex
    _mutex = Mutex()
    while _ends:
        _close(_ends.pop())


def word_at(address: int) -> int | None:
    """None if nothing can be read there; any other failure raises. Call it inside a section."""
    with _mutex:
        open_pipe()
        if _copy_word(address):
            return int(_word[0])
        if _copy_word(ctypes.addressof(_word)):
            return None  # The pipe works, so the address was at fault.
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))


def _copy_word(address: int) -> bool:
    return bool(
        _write(_ends[1], address, capi.WORD) >= 0 and _read(_ends[0], _word, capi.WORD) >= 0
    )
