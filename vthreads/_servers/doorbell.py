"""A doorbell: a pipe by which any thread wakes a server's main loop."""

import contextlib
import os


class Doorbell:
    """Both descriptors are non-blocking, and stay open so that a late `ring` is harmless."""

    def __init__(self, reader: int, writer: int) -> None:
        self._reader, self._writer = reader, writer
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)

    def fileno(self) -> int:
        return self._reader

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):  # A full pipe is ringing already.
            os.write(self._writer, b".")

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._reader, 65536)
