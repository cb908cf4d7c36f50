"""`socket.sendfile` into a socket with no timeout.

There `os.sendfile` would take up an OS thread for the whole transfer, however slow the peer. So the
file is read in pieces, which are sent as any data is.
"""

import socket
from collections.abc import Callable
from stat import S_ISREG
from typing import Any, BinaryIO

from vthreads._core import current_host
from vthreads._io.files import os_calls
from vthreads._io.net import transfer
from vthreads._io.net.socket_modes import timeout_of
from vthreads._os.unpatched import os

_PIECE = 1 << 17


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
