"""The memory behind bytes and other buffers, for system calls that Python does not offer."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from io import BytesIO
from mmap import mmap
from types import FunctionType
from typing import TYPE_CHECKING

from vthreads._config import FREE_THREADED
from vthreads._cpython import capi
from vthreads._cpython.objects import id_of

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

BYTES_DATA = bytes.__basicsize__ - 1  # The contents of `bytes` start this far from its `id`.
_COPIED = 1 << 14  # Up to this size, copying what is read costs less than avoiding the copy.
_PyBuffer = ctypes.c_size_t * 11  # It starts with the address, the owner and the length.

_new_bytes: Callable[[None, int], bytes] = capi.function(
    "PyBytes_FromStringAndSize", ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t
)
_get_buffer = capi.function(
    "PyObject_GetBuffer", ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int
)
_has_buffer = capi.function("PyObject_CheckBuffer", ctypes.c_int, ctypes.c_void_p)
_release_buffer = capi.function("PyBuffer_Release", None, ctypes.c_void_p)


def filled(size: int, read_into: Callable[..., int], fd: int, *args: object) -> bytes:
    """What `read_into(fd, buffers, *args)` puts in one buffer of `size` bytes."""
    if size <= _COPIED:
        buffer = bytearray(size)
        count = read_into(fd, (buffer,), *args)
        return bytes(buffer if count == size else buffer[:count])
    # Clearing the bytes first would cost as much as the read. `BytesIO` lends them with no copy.
    store = BytesIO(_new_bytes(None, size))
    with store.getbuffer() as view:
        count = read_into(fd, (view,), *args)
    store.truncate(count)
    return store.getvalue()


# This is `memoryview` for a program's buffer, which other threads may be using too.
view_of: Callable[["ReadableBuffer"], memoryview] = memoryview

if FREE_THREADED:
    from pickle import PickleBuffer

    def view_of(buffer: "ReadableBuffer", /) -> memoryview:
        """Two threads that make views of one view can release it by accident.

        A wrapper gives the new view a count of its own.
        """
        return memoryview(PickleBuffer(buffer) if type(buffer) is memoryview else buffer)


def is_exported_in_c(value: object) -> bool:
    """Whether `value` is a buffer that can be asked for its memory without running Python code."""
    if not _has_buffer(id_of(value)):
        return False
    return type(getattr(type(value), "__buffer__", None)) is not FunctionType


@contextlib.contextmanager
def held(buffer: object, writable: bool) -> Iterator[tuple[int, int]]:
    """The address and length of a buffer, which cannot be resized until the block ends."""
    view = _PyBuffer()
    _get_buffer(buffer, view, int(writable))
    try:
        yield view[0], view[2]
    finally:
        _release_buffer(view)


def hold_forever(memory: mmap) -> int:
    """Keep a mapping until the process ends, and return its address."""
    view = _PyBuffer()
    _get_buffer(memory, view, 1)
    return int(view[0])
