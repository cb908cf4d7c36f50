"""Reads and writes that fail with `BlockingIOError` where they would wait, even for the disk.

Linux offers them as `RWF_NOWAIT`, which leaves the descriptor's blocking mode alone. Some builds
of Python lack the flag, so those call libc. Files and systems without it raise `ENOTSUP`.
"""

import contextlib
import ctypes
import errno
import struct
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vthreads._cpython.buffers import BYTES_DATA, held
from vthreads._cpython.objects import id_of
from vthreads._os.unpatched import os

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

NOWAIT = 8
UNSUPPORTED = frozenset({errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS})
_Transfer = Callable[[int, Sequence["ReadableBuffer"], int, int], int]

_HERE = ctypes.c_int64(-1)
_iovec, _first_byte = struct.Struct("PN").pack, ctypes.c_char.from_buffer
_libc = ctypes.CDLL(None, use_errno=True)  # As a global, it is known as ours and gets no gate.


def _unsupported(fd: int, buffers: Sequence["ReadableBuffer"], offset: int, flags: int) -> int:
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def _through_libc(name: str, writable: bool) -> _Transfer:
    call = getattr(_libc, name, None)
    if sys.platform != "linux" or call is None:
        return _unsupported
    call.restype = ctypes.c_ssize_t

    def scattered(
        fd: int, buffers: Sequence["ReadableBuffer"], position: object, flags: int
    ) -> int:
        with contextlib.ExitStack() as stack:
            spans = [_iovec(*stack.enter_context(held(each, writable))) for each in buffers]
            count: int = call(fd, b"".join(spans), len(spans), position, flags)
        return count

    def transfer(fd: int, buffers: Sequence["ReadableBuffer"], offset: int, flags: int) -> int:
        position = _HERE if offset < 0 else ctypes.c_int64(offset)
        only = buffers[0] if len(buffers) == 1 else None
        # The usual cases take a third of the time of the general one.
        if type(only) is bytes and not writable:
            count: int = call(fd, _iovec(id_of(only) + BYTES_DATA, len(only)), 1, position, flags)
        elif (type(only) is bytearray and (size := len(only))) or (
            type(only) is memoryview and not only.readonly and (size := only.nbytes)
        ):
            first = _first_byte(only)  # This keeps the buffer from being resized.
            count = call(fd, _iovec(ctypes.addressof(first), size), 1, position, flags)
            del first
        else:
            count = scattered(fd, buffers, position, flags)
        if count < 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        return count

    return transfer


# Each takes (fd, buffers, offset or -1, NOWAIT).
preadv: _Transfer
pwritev: _Transfer
if hasattr(os, "RWF_NOWAIT"):
    preadv, pwritev = os.preadv, os.pwritev
else:
    preadv, pwritev = _through_libc("preadv2", True), _through_libc("pwritev2", False)
