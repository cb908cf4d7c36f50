"""The methods of `io.FileIO`, on which `open` builds every file.

Opening a path must first ask whether it is a FIFO. The answer also gives a regular file's size,
with which reading a small file whole takes one system call and not four, and that pays for asking.
"""

from __future__ import annotations

import gc
import sys
import warnings
import weakref
from collections.abc import Callable
from io import BufferedRandom, BufferedReader, BufferedWriter, FileIO
from stat import S_IFIFO, S_IFREG, S_ISREG
from typing import TYPE_CHECKING

from vthreads._core import (
    Shield,
    atomic,
    blocking,
    blocking_unbounded,
    checkpoint,
    current_host,
    current_task,
    postpone,
    raise_later,
)
from vthreads._cpython.buffers import filled
from vthreads._errors import Interrupted
from vthreads._io.files import buffered, descriptors
from vthreads._io.files.descriptors import HUGE, read_into
from vthreads._io.files.os_calls import LARGEST_READ, before_close, ordinary, size_of, status_of
from vthreads._io.files.pace import SLOW, metadata, transfers
from vthreads._os import nowait
from vthreads._os.nowait import NOWAIT, UNSUPPORTED
from vthreads._os.unpatched import monotonic, os

if TYPE_CHECKING:
    from _typeshed import FileDescriptorOrPath, ReadableBuffer, WriteableBuffer

    class _File(FileIO):
        """A raw file, with the attributes that patching adds to its class."""

        _vthreads_opener: int
        _vthreads_reader: weakref.ref[BufferedReader] | None
        _vthreads_size: int


SIZE = "_vthreads_size"  # This attribute has a regular file's size when a virtual thread opened it.
_init, _close, _fileno = FileIO.__init__, FileIO.close, FileIO.fileno
_readable, _writable = FileIO.readable, FileIO.writable
_read, _readall, _readinto, _write = FileIO.read, FileIO.readall, FileIO.readinto, FileIO.write
_is_closed, _closes_fd = (vars(FileIO)[name].__get__ for name in ("closed", "closefd"))
_KIND = 0o170000  # These bits of a mode give the kind of file.
_STREAM_CHUNK = 1 << 16
_PAGE = 4096  # Every real page size is a multiple of this.


def init(
    self: _File,
    /,
    file: FileDescriptorOrPath,
    mode: str = "r",
    closefd: bool = True,
    opener: Callable[[str, int], int] | None = None,
) -> None:
    host = current_host()
    self._vthreads_opener = host.task.ident
    if opener is not None or isinstance(file, int) or not host.is_carrier:
        if sys.version_info >= (3, 13) and type(file) is bool:  # C's warning would name this file.
            warnings.warn("bool is used as a file descriptor", RuntimeWarning, stacklevel=2)
            file = int(file)
        _init(self, file, mode, closefd, opener)
        return
    slow = metadata.owed
    began = monotonic()
    try:  # `Pace.wrap` is inlined here, which saves a tenth of a small file's time.
        status = status_of(file) if slow else os.stat(file)
    except (OSError, TypeError, ValueError):
        status = None
    kind = status[0] & _KIND if status else 0
    if kind == S_IFIFO:
        blocking_unbounded(_init, self, file, mode, closefd)
    elif slow:
        metadata.pay()
        blocking(metadata.timed, _init, self, file, mode, closefd)
    else:
        try:
            _init(self, file, mode, closefd)
        finally:
            if monotonic() - began > SLOW:
                metadata.ended_late(began)
    if status and kind == S_IFREG:
        self._vthreads_size = status[6]


def close(self: _File, /) -> None:
    # No thread parks on a regular file, so only a compensated call can be using one.
    in_use = self._vthreads_size < 0 or descriptors.compensated
    if in_use and _closes_fd(self) and not _is_closed(self):
        before_close(_fileno(self))
    _close(self)


# A buffered stream takes an exception from `readinto` or `write` to mean that no data has moved,
# and would lose data or write it twice. So no signal handler may run between the system call and
# the return: the call is either the last step, or is made in an atomic section.


def _as_last_step(method: Callable[..., int], self: _File, buffer: ReadableBuffer) -> int:
    (count,) = map(method, (self,), (buffer,))  # CPython runs handlers after a call, but not here.
    return count


def readinto(self: _File, buffer: WriteableBuffer, /) -> int | None:
    if current_host().cooperative and _readable(self):
        return _readinto_cooperatively(self, buffer)
    return _as_last_step(_readinto, self, buffer)


@atomic
def _readinto_cooperatively(self: _File, buffer: WriteableBuffer) -> int | None:
    if type(buffer) is memoryview and buffer.c_contiguous and not buffer.readonly:
        size = buffer.nbytes
    else:
        size = size_of([buffer], writable=True)
    if not size:
        return _readinto(self, buffer)
    try:
        if self._vthreads_reader is None:
            return read_into(_fileno(self), (buffer,), size)
        return _fill_reader(self, self._vthreads_reader, buffer, size)
    except BlockingIOError:
        return None


def _fill_reader(
    self: _File, reader: weakref.ref[BufferedReader], buffer: WriteableBuffer, size: int
) -> int | None:
    """Read for a buffered reader that may be unguarded. It asks again if it gets too little."""
    try:
        count = nowait.preadv(_fileno(self), (buffer,), -1, NOWAIT)
        if count or descriptors.is_at_end(_fileno(self)):
            return count
    except BlockingIOError:
        pass
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        if not transfers.owed:
            return transfers.in_place(_readinto, self, buffer)
    return buffered.may_park(reader, read_into, _fileno(self), (buffer,), size)


def read(self: _File, size: int | None = -1, /) -> bytes | None:
    host = current_host()
    if not host.cooperative or not _readable(self):
        return _read(self, size)
    if size is None or (type(size) is int and -LARGEST_READ < size < 0):
        return readall(self)
    if not ordinary(size) or not size:
        return _read(self, size)
    try:
        return descriptors.read(_fileno(self), min(size, LARGEST_READ))
    except BlockingIOError:
        return None


def readall(self: _File, /) -> bytes | None:
    host = current_host()
    if not host.cooperative:
        return _readall(self)
    size = self._vthreads_size
    start = b""
    # Cached data stops short only at the end of a page, so any other short read ends the file.
    if 0 < size < HUGE and size % _PAGE:
        try:  # noqa: SIM105 (`suppress` would add a tenth to a small file's time)
            start = filled(size + 1, nowait.preadv, _fileno(self), -1, NOWAIT)
        except OSError:
            pass
        if len(start) == size:
            return start
    if not _readable(self):
        return _readall(self)
    if self._vthreads_reader is None:
        rest = _read_to_end(self)
    else:
        rest = buffered.may_park(self._vthreads_reader, _read_to_end, self)
    return start + (rest or b"") if start else rest


def _read_to_end(self: _File) -> bytes | None:
    fd = _fileno(self)
    status = os.fstat(fd)
    size = _STREAM_CHUNK
    if S_ISREG(status.st_mode) and status.st_size:
        size = min(max(status.st_size - os.lseek(fd, 0, os.SEEK_CUR), 1), LARGEST_READ)
    elif not os.get_blocking(fd):
        return _readall(self)
    chunks = []
    try:
        while chunk := descriptors.read(_fileno(self), size):
            chunks.append(chunk)
            size = 512 if len(chunks) == 1 and len(chunk) == size else _STREAM_CHUNK
    except BlockingIOError:  # A socket's timeout has run out.
        if not chunks:
            return None
    return b"".join(chunks)


def write(self: _File, data: ReadableBuffer, /) -> int | None:
    if current_host().cooperative and _writable(self):
        return _write_cooperatively(self, data)
    return _as_last_step(_write, self, data)


@atomic
def _write_cooperatively(self: _File, data: ReadableBuffer) -> int | None:
    size = len(data) if type(data) is bytes else size_of([data], writable=False)
    if not size:
        return _write(self, data)
    if (size >= HUGE or transfers.owed) and _empties_buffer(self, data, size):
        with Shield():
            return descriptors.paced(_fileno(self), size, _write, self, data)
    if self._vthreads_size >= 0:
        return descriptors.paced(_fileno(self), size, _write, self, data)
    try:
        return descriptors.write(_fileno(self), [data], size, _write, self, data)
    except BaseException as error:
        if written := descriptors.written_before(error):
            # As in the kernel, the count comes first and the exception follows.
            if isinstance(error, Interrupted):
                postpone(error)
            else:
                raise_later(current_task(), error)
            return written
        if isinstance(error, BlockingIOError):  # A socket's timeout has run out.
            return None
        raise


def _empties_buffer(self: _File, data: ReadableBuffer, size: int) -> bool:
    """Whether an interrupt could lose what a buffered or text stream has accepted for a disk.

    Such a stream passes a view that no object owns. One that is larger than its buffer can only
    hold the data of the present call.
    """
    task = current_task()
    if not task.is_cancellable:
        return False
    if type(data) is not memoryview or data.obj is not None:
        return False
    if not descriptors.is_storage(_fileno(self)):
        return False
    try:
        checkpoint(task)
    except Interrupted as interrupt:
        streams = gc.get_referrers(self) if size >= HUGE else []
        writers = [each for each in streams if isinstance(each, BufferedWriter | BufferedRandom)]
        if writers and all(each.__sizeof__() < size for each in writers):
            raise
        postpone(interrupt)
    return True
