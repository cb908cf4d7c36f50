"""The calls of `os` that read, write, open and close.

Arguments that are out of the ordinary go to the original, which raises what it always did.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from stat import S_ISFIFO
from typing import TYPE_CHECKING, Any

from vthreads._core import atomic, blocking_unbounded, current_host
from vthreads._cpython.buffers import view_of
from vthreads._cpython.fast_wrappers import direct_call
from vthreads._io.calls import Call
from vthreads._io.files import descriptors, pace
from vthreads._io.files.descriptors import read_into
from vthreads._io.net import connections
from vthreads._os.unpatched import os

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, StrOrBytesPath, WriteableBuffer

_open, _pread, _readv = os.open, os.pread, os.readv
_preadv, _writev, _dup2 = os.preadv, os.writev, os.dup2
_paced_stat, _paced_open = pace.metadata.wrap(os.stat), pace.metadata.wrap(_open)
LARGEST_READ = 0x7FFF_F000  # Linux moves no more than this in one call.


def size_of(buffers: Sequence[ReadableBuffer], *, writable: bool) -> int:
    """The total size of a valid list of buffers, else 0."""
    try:
        views = [view_of(buffer) for buffer in buffers] if type(buffers) in (list, tuple) else []
    except (TypeError, ValueError):
        return 0
    valid = all(view.c_contiguous and not (writable and view.readonly) for view in views)
    return sum(view.nbytes for view in views) if valid else 0


def ordinary(number: object) -> bool:
    return type(number) is int and 0 <= number < 1 << 62


def _is_fd(fd: object) -> bool:
    return type(fd) is int and 0 <= fd < 1 << 31


def status_of(path: object, dir_fd: int | None = None) -> os.stat_result | None:
    """None if there is no such file, or `path` is no path: opening it will say so."""
    try:
        return None if isinstance(path, int) else _paced_stat(path, dir_fd=dir_fd)
    except (OSError, TypeError, ValueError, OverflowError):
        return None


def before_close(fd: object) -> None:
    if type(fd) is int:
        connections.private_listeners.pop(fd, None)
        descriptors.before_close(fd)


def directly(kind: str, python: Call, original: Call) -> Call:
    """`python`, which wraps a write; but C tries the direct call `kind` unless the data is huge."""
    attempt = direct_call(kind, original, python, pace.transfers)
    return direct_call("if_small", attempt, python, 1, descriptors.HUGE, ())


def read(fd: int, size: int, /) -> bytes:
    host = current_host()
    if host.cooperative and _is_fd(fd) and ordinary(size) and size:
        return descriptors.read(fd, min(size, LARGEST_READ))
    return os.read(fd, size)


def pread(fd: int, size: int, offset: int, /) -> bytes:
    host = current_host()
    if host.is_carrier and _is_fd(fd) and ordinary(size) and ordinary(offset) and size:
        return descriptors.read(fd, min(size, LARGEST_READ), offset)
    return _pread(fd, size, offset)


def readv(fd: int, buffers: Sequence[WriteableBuffer], /) -> int:
    host = current_host()
    if host.cooperative and _is_fd(fd) and (size := size_of(buffers, writable=True)):
        return read_into(fd, buffers, size)
    return _readv(fd, buffers)


def readinto(original: Callable[..., int]) -> Callable[..., int]:
    def call(fd: int, buffer: WriteableBuffer, /) -> int:
        return readv(fd, [buffer]) if size_of([buffer], writable=True) else original(fd, buffer)

    return call


def preadv(fd: int, buffers: Sequence[WriteableBuffer], offset: int, flags: int = 0, /) -> int:
    host = current_host()
    plain = host.is_carrier and flags == 0 and _is_fd(fd) and ordinary(offset)
    if plain and (size := size_of(buffers, writable=True)):
        return read_into(fd, buffers, size, offset)
    return _preadv(fd, buffers, offset, flags)


def write(fd: int, data: ReadableBuffer, /) -> int:
    host = current_host()
    if host.cooperative and _is_fd(fd) and (size := size_of([data], writable=False)):
        return descriptors.write(fd, [data], size, os.write, fd, data)
    return os.write(fd, data)


def writev(fd: int, buffers: Sequence[ReadableBuffer], /) -> int:
    host = current_host()
    if host.cooperative and _is_fd(fd) and (size := size_of(buffers, writable=False)):
        return descriptors.write(fd, buffers, size, _writev, fd, buffers)
    return _writev(fd, buffers)


def write_at(original: Callable[..., int]) -> Callable[..., int]:
    def call(fd: int, data: Any, /, *args: object) -> int:
        size = size_of(data if type(data) in (list, tuple) else [data], writable=False)
        return descriptors.paced(fd if _is_fd(fd) else -1, size, original, fd, data, *args)

    return directly("if_quick", call, original)


def open_(path: StrOrBytesPath, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    """No signal handler or hook may raise here once the file is open, or its descriptor leaks."""
    if current_host().is_carrier:
        return _open_on_carrier(path, flags, mode, dir_fd)
    # CPython runs handlers and hooks after a call, but not after unpacking.
    (fd,) = map(partial(_open, dir_fd=dir_fd), (path,), (flags,), (mode,))
    return fd


@atomic
def _open_on_carrier(path: StrOrBytesPath, flags: int, mode: int, dir_fd: int | None) -> int:
    if isinstance(flags, int) and not flags & (os.O_NONBLOCK | os.O_DIRECTORY | os.O_EXCL):
        status = status_of(path, dir_fd)
        if status is not None and S_ISFIFO(status.st_mode):
            return blocking_unbounded(_open, path, flags, mode, dir_fd=dir_fd)
    return _paced_open(path, flags, mode, dir_fd=dir_fd)


def close(fd: int) -> None:
    before_close(fd)
    os.close(fd)


def dup2(fd: int, fd2: int, inheritable: bool = True) -> int:
    if fd != fd2:
        before_close(fd2)
    return _dup2(fd, fd2, inheritable)


def sync(original: Callable[..., None]) -> Callable[..., None]:
    def call(fd: object) -> None:
        return descriptors.on_disk(fd if type(fd) is int else -1, original, fd)

    return call
