"""One client's socket, and what its requests pass on to each other."""

import socket
from typing import Any

from vthreads._core import Alarm
from vthreads._os.unpatched import monotonic


class ClientWait(Alarm):
    """A block that waits for a client, and ends quietly after so many seconds. 0 is no limit."""

    __slots__ = ()

    def __init__(self, seconds: float) -> None:
        super().__init__(monotonic() + seconds if seconds else None)

    def __exit__(self, *exc_info: object) -> bool:  # type: ignore[override]
        super().__exit__()
        return self.caused(exc_info[1])


class Peer:
    __slots__ = ("address", "proxy", "request", "request_count", "server", "sock", "unread")

    def __init__(self, sock: socket.socket, address: Any, server: object) -> None:
        self.sock, self.address = sock, address
        self.server = server  # This is the listener's address.
        self.proxy: object = None  # This is what a PROXY header has said.
        self.request: Any = None  # If a request fails, the logs name this one.
        self.request_count = 0
        self.unread = b""  # These bytes have been received, and begin the next request.

    def finish_body(self, body: Any, unreader: Any, seconds: float) -> bool:
        """Read what the app has left of a body. Return False if its end cannot be found in time."""
        if getattr(body, "failed", False):
            return False
        if getattr(body.reader, "length", None) != 0:
            with ClientWait(seconds) as wait:
                while body.read(65536):
                    pass
            if wait.delivered:
                return False
        self.unread = unreader.buf.getvalue()
        return True
