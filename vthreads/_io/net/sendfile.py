"""`os.sendfile` and `socket.sendfile`, from a regular file to a socket.

The system call has no flag that keeps it from waiting. Into a non-blocking socket only the disk can
hold it up, so it runs in place if the data is cached. Into a blocking socket it would take up an OS
thread for the whole transfer, however slow the peer. There the file is read in pieces, which are
sent as any data is.
"""

import socket
import sys
from collections.abc import Callable
from stat import S_ISREG, S_ISSOCK
from typing import Any, BinaryIO

from vthreads._core import blocking_unbounded, current_host
from vthreads._io.files import descriptors, os_calls
from vthreads._io.net import transfer
from vthreads._io.net.socket_modes import timeout_of
from vthreads._os import nowait
from vthreads._os.unpatched import os

_PIECE = 1 << 17  # This is also how far the kernel usually reads ahead.
_MOST_IN_PLACE = 1 << 21  # A non-blocking socket's caller expects a short count, and calls again.
_sendfile: Callable[..., int] = os.sendfile


def _seems_cached(fd: int, start: int, count: int) -> bool:
    """Ask for one byte in each piece. A file system that cannot say gets the benefit of doubt."""
    probe = (bytearray(1),)
    try:
        places = (*range(start, start + count, _PIECE), start + count - 1)
        return all(nowait.preadv(fd, probe, place, nowait.NOWAIT) for place in places)
    except OSError as error:
        return error.errno in nowait.UNSUPPORTED


def _copy(out_fd: int, in_fd: int, start: int, count: int, moves_position: bool) -> int:
    """Send as a blocking `sendfile` does: everything, unless an error ends it after a part."""
    sent = 0
    try:
        while piece := os_calls.pread(in_fd, min(count - sent, _PIECE), start + sent):
            sent += (written := os_calls.write(out_fd, piece))
            if written < len(piece) or sent == count:
                break
    except OSError as error:
        if not sent or error.errno is None:
            raise
    finally:
        if moves_position:
            os.lseek(in_fd, start + sent, os.SEEK_SET)
    return sent


def os_sendfile(*args: Any, **kwargs: object) -> int:
    if sys.platform == "linux" and len(args) == 4 and not kwargs and current_host().is_carrier:
        out_fd, in_fd, offset, count = args
        numbers = out_fd, in_fd, 0 if offset is None else offset, count
        if all(map(os_calls.ordinary, numbers)) and count:
            status = os.fstat(in_fd)
            if S_ISREG(status.st_mode) and status.st_size and S_ISSOCK(os.fstat(out_fd).st_mode):
                start = os.lseek(in_fd, 0, os.SEEK_CUR) if offset is None else offset
                if os.get_blocking(out_fd):
                    return _copy(out_fd, in_fd, start, count, offset is None)
                size = min(count, status.st_size - start, _MOST_IN_PLACE)
                if size <= 0 or _seems_cached(in_fd, start, size):
                    size = max(size, 1)  # The file may have grown since.
                    return descriptors.paced(in_fd, size, _sendfile, out_fd, in_fd, offset, size)
    return blocking_unbounded(_sendfile, *args, **kwargs)


def _descriptor_of_data(file: BinaryIO) -> int | None:
    try:
        status = os.fstat(fd := int(file.fileno()))
    except (AttributeError, OSError):
        return None
    return fd if S_ISREG(status.st_mode) and status.st_size else None


def in_pieces(original: Callable[..., int]) -> Callable[..., int]:
    """Wrap `socket._sendfile_use_sendfile`, which is left the files that it does not send."""

    def sendfile(sock: Any, file: BinaryIO, offset: int = 0, count: int | None = None) -> int:
        sock._check_sendfile_params(file, offset, count)
        waits = current_host().cooperative and timeout_of(sock) is None
        if not waits or (fd := _descriptor_of_data(file)) is None:
            return original(sock, file, offset, count)
        sent = 0
        try:
            while sent != count:
                size = _PIECE if count is None else min(count - sent, _PIECE)
                if not (piece := os_calls.pread(fd, size, offset + sent)):
                    break
                sent += transfer.send(sock, piece)
        except OSError as error:
            if not sent:
                raise socket._GiveupOnSendfile(error) from None  # type: ignore[attr-defined]
            raise
        finally:
            if sent and hasattr(file, "seek"):
                file.seek(offset + sent)
        return sent

    return sendfile
