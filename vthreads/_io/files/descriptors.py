"""Reading and writing a descriptor of any kind, without changing its blocking mode.

- Data in the page cache is read on the carrier. Only a read that needs the disk is compensated.
- A write to a file goes to the page cache, so it stays on the carrier unless the device is slow.
  So does a read where the system cannot say what is cached.
- Pipes, sockets and terminals park.

A descriptor's kind is looked up afresh each time it matters, because `dup2` can change it.
"""

from __future__ import annotations

import errno
import select
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from stat import S_ISBLK, S_ISCHR, S_ISFIFO, S_ISREG, S_ISSOCK
from typing import TYPE_CHECKING, TypeVar, cast

from vthreads import _core
from vthreads._core import (
    Shield,
    blocking,
    blocking_unbounded,
    current_host,
    lifecycle,
)
from vthreads._cpython.buffers import filled, view_of
from vthreads._io.files import streams
from vthreads._io.files.pace import transfers
from vthreads._io.readiness import is_ready, is_shut_down
from vthreads._os import nowait
from vthreads._os.nowait import NOWAIT, UNSUPPORTED
from vthreads._os.poller import READ, WRITE
from vthreads._os.unpatched import os
from vthreads._sync.lock import Lock
from vthreads._sync.waits import poll_until

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

T = TypeVar("T")
_readv, _writev, _preadv = os.readv, os.writev, os.preadv
_TERMINAL_ROOM = 256  # A terminal that polls as writable is sure to take this many bytes.
HUGE = 1 << 24  # Even from the cache, moving this many bytes takes a whole time slice.
_WRITTEN = "_vthreads_written"
_MEMORY_DEVICES = 1  # This is Linux's major number for /dev/zero, /dev/urandom and the like.

# Where we check readiness and then make a call that could block, one of these locks covers both
# steps. Otherwise two threads could both find the file ready, and the second would block.
_turns = [Lock() for _ in range(16)]
# A write that goes in pieces keeps others out until it ends, as the kernel's would.
_writers: dict[int, Lock] = {}
compensated: list[int] = []  # It has the descriptor of each disk call on a compensating carrier.


def on_disk(fd: int, fn: Callable[..., T], *args: object) -> T:
    """Make a call on `fd` on a compensating carrier. Closing `fd` waits for it."""
    compensated.append(fd)
    try:
        return blocking(fn, *args)
    finally:
        compensated.remove(fd)


def paced(fd: int, size: int, fn: Callable[..., T], *args: object) -> T:
    """Move `size` bytes of a file: in place, unless they are very many or the device is slow."""
    if size >= HUGE:
        return on_disk(fd, fn, *args)
    if transfers.owed and current_host().is_carrier:
        transfers.pay()
        return cast("T", on_disk(fd, transfers.timed, fn, *args))
    return transfers.in_place(fn, *args)


def before_close(fd: int) -> None:
    _writers.pop(fd, None)
    if fd in compensated:
        with Shield():
            poll_until(lambda: fd not in compensated, "close")
    _core.before_close(fd)


def _after_fork() -> None:
    compensated.clear()
    _writers.clear()
    for turn in _turns:
        turn._at_fork_reinit()


lifecycle.reset_in_child.add(lifecycle.Stage.IO, _after_fork)


def _after(buffers: Sequence[ReadableBuffer], count: int) -> list[memoryview]:
    """What is left of `buffers` beyond their first `count` bytes."""
    rest = []
    for buffer in buffers:
        view = view_of(buffer)
        if count < view.nbytes:
            rest.append(view.cast("B")[count:])
        count = max(count - view.nbytes, 0)
    return rest


def _read_plainly(fd: int, buffers: Sequence[ReadableBuffer], offset: int) -> int:
    count: int = _readv(fd, buffers) if offset < 0 else _preadv(fd, buffers, offset)
    return count


def read_into(fd: int, buffers: Sequence[ReadableBuffer], size: int, offset: int = -1) -> int:
    """Read as `readv` does, or as `preadv` does at `offset`. `size` is the buffers' total."""
    if size >= HUGE and S_ISREG(os.fstat(fd).st_mode):
        return on_disk(fd, _read_plainly, fd, buffers, offset)
    count = _read_unless_empty(fd, buffers, size, offset)
    if count is None:
        waits = streams.Waits(fd, READ)
        try:
            while count is None:
                count = _read_unless_empty(waits.wait(), buffers, size, offset)
        finally:
            waits.end()
    return count


def _read_unless_empty(
    fd: int, buffers: Sequence[ReadableBuffer], size: int, offset: int
) -> int | None:
    """None if a stream has nothing to read yet."""
    supported = True
    try:
        count = nowait.preadv(fd, buffers, offset, NOWAIT)
    except BlockingIOError:
        count = -1
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        count, supported = -1, False
    if count == size:
        return count
    status = os.fstat(fd)
    mode = status.st_mode
    in_memory = supported and S_ISCHR(mode) and os.major(status.st_rdev) == _MEMORY_DEVICES
    if S_ISREG(mode) or S_ISBLK(mode) or in_memory:
        if count >= 0:  # This is the end of the file, or only of its cached part.
            offset = offset if offset < 0 else offset + count
            return count if _ends_at(fd, status, offset) else _read_rest(fd, buffers, count, offset)
        if supported:
            return on_disk(fd, _read_plainly, fd, buffers, offset)
        return paced(fd, size, _read_plainly, fd, buffers, offset)
    if count >= 0:
        return count
    if offset >= 0 or not os.get_blocking(fd) or (S_ISSOCK(mode) and is_shut_down(fd)):
        return _read_plainly(fd, buffers, offset)
    return None if supported else _read_if_ready(fd, status, buffers, size)


def _read_if_ready(
    fd: int, status: os.stat_result, buffers: Sequence[ReadableBuffer], size: int
) -> int | None:
    """Read a stream that has no call that never waits. Return None if it has nothing yet."""
    with _turns[status.st_ino % len(_turns)]:
        ready = is_ready(fd, READ)
        compensates = S_ISCHR(status.st_mode) and streams.terminal_decides(fd, status, size, ready)
        if ready and not compensates:
            return _read_plainly(fd, buffers, -1)
        if S_ISFIFO(status.st_mode):
            return streams.try_fifo(fd, os.O_RDONLY, lambda own: _read_plainly(own, buffers, -1))
    return blocking_unbounded(_read_plainly, fd, buffers, -1) if compensates else None


def _ends_at(fd: int, status: os.stat_result, offset: int) -> bool:
    """Whether a short read has met the end of its file.

    A read that gives nothing is no proof: on Linux 5.9 and 5.10 it may only have missed the cache.
    """
    try:
        position = os.lseek(fd, 0, os.SEEK_CUR) if offset < 0 else offset
        if S_ISBLK(status.st_mode) or position < status.st_size:
            return False
        # The kernel's own files and devices have data beyond their size.
        return bool(status.st_size) or not nowait.preadv(fd, [bytearray(1)], position, NOWAIT)
    except OSError as error:
        return error.errno == errno.ESPIPE


def is_at_end(fd: int) -> bool:
    return _ends_at(fd, os.fstat(fd), -1)


def _read_rest(fd: int, buffers: Sequence[ReadableBuffer], count: int, offset: int) -> int:
    rest = _after(buffers, count)
    try:
        with Shield() if count else nullcontext():  # What has been read must not be lost.
            return count + on_disk(fd, _read_plainly, fd, rest, offset)
    finally:
        for view in rest:  # The caller may want to resize its buffer at once.
            view.release()


def read(fd: int, size: int, offset: int = -1) -> bytes:
    return filled(size, read_into, fd, size, offset)


def is_storage(fd: int) -> bool:
    """Whether a write to `fd` never waits for a reader."""
    mode = os.fstat(fd).st_mode
    return S_ISREG(mode) or S_ISBLK(mode) or (S_ISCHR(mode) and not os.isatty(fd))


def write(
    fd: int, buffers: Sequence[ReadableBuffer], size: int, plainly: Callable[..., T], *args: object
) -> T | int:
    """Write `buffers`, which `plainly(*args)` does too if no reader has to be waited for."""
    if is_storage(fd):
        return paced(fd, size, plainly, *args)
    if not os.get_blocking(fd):
        return plainly(*args)
    try:
        return _write_all(fd, buffers, size, _write_without_waiting)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    turn = _writers.get(fd) or _writers.setdefault(fd, Lock())
    if turn.acquire(False):
        try:
            return _write_all(fd, buffers, size, _write_piece)
        finally:
            turn.release()
    own = os.dup(fd)  # Another thread may close `fd` while this one waits for its turn.
    try:
        with turn:
            return _write_all(own, buffers, size, _write_piece)
    finally:
        os.close(own)


def _write_all(
    fd: int, buffers: Sequence[ReadableBuffer], size: int, write_some: Callable[..., int]
) -> int:
    """Write everything, as a blocking `writev` does. An error after a part just ends it."""
    waits = None
    written = 0
    try:
        while True:
            try:
                count = write_some(fd, buffers)
            except BlockingIOError:
                waits = waits or streams.Waits(fd, WRITE)
                fd = waits.wait()
                continue
            written += count
            if written >= size:
                return written
            buffers = _after(buffers, count)
            if waits is not None:
                waits.restart()
    except BaseException as error:
        if not written:
            raise
        if isinstance(error, OSError) and error.errno is not None:
            return written
        vars(error)[_WRITTEN] = written
        raise
    finally:
        if waits is not None:
            waits.end()


def written_before(error: BaseException) -> int:
    """How many bytes the `write` that has just raised `error` had written. It answers once."""
    return int(vars(error).pop(_WRITTEN, 0))


def _write_without_waiting(fd: int, buffers: Sequence[ReadableBuffer]) -> int:
    return nowait.pwritev(fd, buffers, -1, NOWAIT)


def _write_piece(fd: int, buffers: Sequence[ReadableBuffer]) -> int:
    """Write as much as is sure to fit in a FIFO or terminal that has any room."""
    room = _TERMINAL_ROOM if os.isatty(fd) else select.PIPE_BUF
    piece = []
    for view in _after(buffers, 0):
        piece.append(view[:room])
        room -= len(piece[-1])
    status = os.fstat(fd)
    count = None
    with _turns[status.st_ino % len(_turns)]:
        if is_ready(fd, WRITE):
            count = _writev(fd, piece)
        elif S_ISFIFO(status.st_mode):
            count = streams.try_fifo(fd, os.O_WRONLY, lambda own: _writev(own, piece))
    if count is None:
        raise BlockingIOError
    return count
