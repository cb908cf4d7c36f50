"""What psycopg2 needs from libpq and does not offer, called in psycopg2's own copy."""

import ctypes
from collections.abc import Callable
from typing import Protocol

from vthreads._core import blocking_unbounded

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_ACTIVE = 1  # A connection has this transaction status until its statement has ended.


class Handle(Protocol):
    pgconn_ptr: int | None  # It is None once the connection is closed.


class Libpq:
    """`path` is psycopg2's extension, through which the libraries that it links to are found."""

    def __init__(self, path: str) -> None:
        library = ctypes.CDLL(path)

        def quick(name: str, result: type | None, *arguments: type) -> Callable[..., int | None]:
            """It keeps the GIL. A build without the function, as one without TLS, gives None."""
            if not hasattr(library, name):
                return lambda *arguments: None
            return ctypes.PYFUNCTYPE(result, *arguments)((name, library))

        self._library = library
        self._set_nonblocking = quick("PQsetnonblocking", _INT, _POINTER, _INT)
        self._status = quick("PQtransactionStatus", _INT, _POINTER)
        self._get_tls = quick("PQgetssl", _POINTER, _POINTER)
        self._count_pending = quick("SSL_pending", _INT, _POINTER)
        self._get_cancel = quick("PQgetCancel", _POINTER, _POINTER)
        self._free_cancel = quick("PQfreeCancel", None, _POINTER)

    def set_blocking(self, connection: Handle, blocking: bool) -> None:
        self._set_nonblocking(connection.pgconn_ptr, not blocking)

    def is_in_statement(self, connection: Handle) -> bool:
        return self._status(connection.pgconn_ptr) == _ACTIVE

    def has_buffered_input(self, connection: Handle) -> bool:
        """Whether OpenSSL holds the rest of a record, of which the socket shows nothing."""
        tls = self._get_tls(connection.pgconn_ptr)
        return bool(tls and self._count_pending(tls))

    def prepare_cancel(self, connection: Handle) -> Callable[[], None]:
        """Return a call, to be made once, that asks the server to cancel the present statement.

        It may outlive the connection. psycopg2's own `cancel` keeps the GIL while it connects.
        """
        request = self._get_cancel(connection.pgconn_ptr)

        def send() -> None:
            if request:
                message = ctypes.create_string_buffer(256)
                try:
                    cancel = self._library.PQcancel
                    blocking_unbounded(cancel, _POINTER(request), message, len(message))
                finally:
                    self._free_cancel(request)

        return send
