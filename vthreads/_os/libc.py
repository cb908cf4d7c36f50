"""Calls through libc, for code that runs inside the scheduler. Patching cannot reach them.

Those that read files keep the GIL, and never park. Use them only on files that the kernel already
holds in memory: `/proc`, and libraries that are loaded.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator

_PATH_MAX = 4096
_CHUNK = 1 << 13  # files in `/proc` give about a page at a time
_READ_ONLY = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK

_libc = ctypes.PyDLL(None)
_open, _close, _realpath, _pread = _libc.open, _libc.close, _libc.realpath, _libc.pread
_realpath.restype = ctypes.c_char_p
_pread.restype = ctypes.c_ssize_t
_pread.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.

_Chunk = ctypes.c_char * _CHUNK
ReadAt = Callable[[int, int], bytearray]


@contextlib.contextmanager
def opened(path: str) -> Iterator[ReadAt]:
    """Give `read_at(offset, size)`, which may return fewer bytes. Failures raise `OSError`."""

    def read_at(offset: int, size: int) -> bytearray:
        buffer = bytearray(size + 1)  # ctypes takes no address of an empty buffer
        count = _pread(fd, ctypes.byref(ctypes.c_char.from_buffer(buffer)), size, offset)
        if count < 0:
            raise OSError(f"cannot read {path}")
        del buffer[count:]
        return buffer

    fd = _open(os.fsencode(path), _READ_ONLY)
    if fd < 0:
        raise OSError(f"cannot open {path}")
    try:
        yield read_at
    finally:
        _close(fd)


def read_file(path: str) -> bytes:
    content = bytearray()
    with opened(path) as read_at:
        while chunk := read_at(len(content), _CHUNK):
            content += chunk
    return bytes(content)


def read_start(path: str) -> bytes:
    """A text file's first few kilobytes, or nothing if it cannot be read."""
    buffer = _Chunk()
    if (fd := _open(path.encode(), _READ_ONLY)) >= 0:
        _pread(fd, buffer, _CHUNK - 1, 0)
        _close(fd)
    return buffer.value


def real_path(path: str) -> str:
    """The path with its symbolic links resolved, or as it is if the file is gone."""
    resolved = _realpath(os.fsencode(path), ctypes.create_string_buffer(_PATH_MAX))
    return os.fsdecode(resolved) if resolved else path


def trim_heap() -> None:
    """Return the C heap's free pages to the system."""
    if _malloc_trim is not None:
        _malloc_trim(0)
