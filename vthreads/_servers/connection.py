"""A client's connection. Between requests it waits in the inbox, and has no thread."""

import _socket
import enum
import errno
import socket
import ssl
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from gunicorn import http
from gunicorn.http.errors import NoMoreData
from gunicorn.sock import ssl_context

from vthreads._io.net.socket_modes import timeout_in_c
from vthreads._os.unpatched import monotonic
from vthreads._servers import ordinary
from vthreads._servers.answering import Answerer
from vthreads._servers.inbox import Inbox
from vthreads._servers.peer import Peer

try:
    from gunicorn.http2 import negotiation
except ImportError:  # Before gunicorn 26.2, HTTP/2 needs TLS.
    negotiation = None

_FIRST_BYTE = 5.0  # A new connection may be silent for so many seconds more than an idle one.
_DRAIN = 2.0  # A closing connection is read for so many seconds at most.
_LAST_CALL = 1.0  # A stopping worker waits so long for a request that may be on its way.
_CHUNK = 8192  # gunicorn reads a head in pieces of this size.
_CLIENT_LEFT = errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN
_recv, _DONTWAIT, _PEEK = _socket.socket.recv, _socket.MSG_DONTWAIT, _socket.MSG_PEEK
_get_parser = getattr(http, "get_parser", http.RequestParser)


class State(enum.Enum):
    """NEW ──first byte──► OPEN ──last answer──► DRAINING ──► CLOSED; any may go straight to CLOSED.

    Closing with input unread would reset the connection, and the client could lose its answer. So
    a DRAINING connection has ended its output, and discards its input until the client closes.
    """

    NEW = "new"
    OPEN = "open"
    DRAINING = "draining"
    CLOSED = "closed"


NEW, OPEN, DRAINING, CLOSED = State


class Service:
    """What all of a worker's connections share."""

    def __init__(self, worker: Any, inbox: Inbox, answerer: Answerer, is_stock: bool) -> None:
        """`is_stock` says that no subclass of the worker expects to see each request."""
        self.worker, self.inbox, cfg = worker, inbox, worker.cfg
        self.keepalive: float = cfg.keepalive
        self.tls: ssl.SSLContext | None = ssl_context(cfg) if cfg.is_ssl else None
        self.has_cleartext_http2 = getattr(cfg, "http2_cleartext", "off") != "off"
        self.ordinary = None
        if is_stock and ordinary.has_parser() and ordinary.are_possible(cfg):
            self.ordinary = ordinary.OrdinaryRequests(cfg, answerer)


class Connection(Peer):
    """Whoever has taken it from the inbox owns it. The main thread may also shorten `deadline`."""

    __slots__ = ("_on_close", "_service", "deadline", "state")

    def __init__(
        self,
        sock: socket.socket,
        address: object,
        server: object,
        service: Service,
        on_close: Callable[["Connection"], None],
    ) -> None:
        super().__init__(sock, address, server)
        self._service, self._on_close = service, on_close
        self.state = NEW
        self.deadline = monotonic() + _FIRST_BYTE + service.keepalive

    def hurry(self, now: float) -> None:
        """The worker is stopping."""
        grace = _LAST_CALL + (_FIRST_BYTE if self.state is NEW else 0)
        self.deadline = min(self.deadline, now + grace)

    def serve(self) -> None:
        """Take one step, and then go back to the inbox or close."""
        try:
            data = self.unread or self._receive()
            if data is None:
                if monotonic() >= self.deadline:
                    self.state = CLOSED
            elif not data:
                self.state = CLOSED
            elif self.state is OPEN:
                self._answer(data)
            elif self.state is NEW:
                self._open(data)
            elif monotonic() >= self.deadline:
                self.state = CLOSED
        except BaseException as error:
            self._fail(error)
        finally:
            self.request = None
            self.go_back()

    def go_back(self) -> None:
        if self.state is not CLOSED:
            try:
                if self.unread:
                    return self._service.inbox.put(self)
                if (fd := self.sock.fileno()) >= 0:  # The app may have closed it.
                    return self._service.inbox.watch(fd, self)
            except OSError:
                pass
        self.state = CLOSED
        try:
            self.sock.close()
        except OSError as error:
            self._service.worker.log.debug("Cannot close a connection: %s", error)
        self._on_close(self)

    def _receive(self) -> bytes | None:
        """Return None if nothing has arrived."""
        sock = self.sock
        try:
            if self._service.tls is None or self.state is not OPEN:
                if timeout_in_c(sock) is not None:  # The app may have set one, or a default.
                    sock.setblocking(True)
                is_peek = self.state is NEW and self._must_negotiate()
                return _recv(sock, _CHUNK, _DONTWAIT | _PEEK if is_peek else _DONTWAIT)
            sock.setblocking(False)
            try:
                return sock.recv(_CHUNK)
            finally:
                sock.setblocking(True)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return None

    def _must_negotiate(self) -> bool:
        return self._service.tls is not None or self._service.has_cleartext_http2

    def _open(self, data: bytes) -> None:
        """`data` are the first bytes, which are still in the socket if there is a negotiation."""
        service, worker = self._service, self._service.worker
        if not self._must_negotiate():
            self.state = OPEN
            return self._answer(data)
        if service.tls is None:
            is_http2 = negotiation.prior_knowledge_allowed(worker.cfg, self.address) and (
                negotiation.mismatch_is_error(worker.cfg) or b"PRI".startswith(data[:3])
            )
        else:
            self.sock = sock = service.tls.wrap_socket(
                self.sock,
                server_side=True,
                do_handshake_on_connect=False,
                suppress_ragged_eofs=worker.cfg.suppress_ragged_eofs,
            )
            with worker.timeout_ctx() as wait:
                sock.do_handshake()
            if wait.delivered:
                raise StopIteration("The TLS handshake has taken too long.")
            is_http2 = sock.selected_alpn_protocol() == "h2"
            self.deadline = monotonic() + (worker.cfg.timeout or _FIRST_BYTE + service.keepalive)
        self.state = CLOSED if is_http2 else OPEN
        if is_http2:
            worker.handle(self._listener(), self.sock, self.address)

    def _answer(self, data: bytes) -> None:
        service = self._service
        self.unread = b""
        self.request_count += 1
        stays_open = None if service.ordinary is None else service.ordinary.serve(self, data)
        if stays_open is None:
            stays_open = self._answer_in_full(data)
        if not stays_open:
            return self._drain()
        self.deadline = monotonic() + service.keepalive
        if service.tls is not None and (size := self.sock.pending()):  # type: ignore[attr-defined]
            self.unread += self.sock.recv(size)  # No poller knows of what TLS has decrypted.

    def _answer_in_full(self, data: bytes) -> bool:
        """Have gunicorn parse the request. Return whether the connection may stay open."""
        service, worker = self._service, self._service.worker
        parser = _get_parser(worker.cfg, self.sock, self.address)
        parser.req_count = self.request_count - 1  # Only the first may have a PROXY header.
        parser.unreader.unread(data)
        with worker.timeout_ctx():
            self.request = next(parser)
        if (request := self.request) is None:
            return False
        if service.has_cleartext_http2 and worker._try_h2c_upgrade(
            self._listener(), request, parser, self.sock, self.address
        ):
            return False
        self.proxy = request.proxy_protocol_info = request.proxy_protocol_info or self.proxy
        worker.handle_request(self.server, request, self.sock, self.address)
        return self.finish_body(request.body, parser.unreader, service.keepalive)

    def _listener(self) -> SimpleNamespace:
        """gunicorn asks a listener for its address, maybe after a stop has closed it."""
        return SimpleNamespace(getsockname=lambda: self.server)

    def _fail(self, error: BaseException) -> None:
        """Log `error`, which is being handled, and tell the client as gunicorn would."""
        worker = self._service.worker
        try:
            if isinstance(error, StopIteration | NoMoreData | ssl.SSLEOFError):
                worker.log.debug("Closing connection. %s", error)
            elif isinstance(error, ssl.SSLError) or not isinstance(error, OSError):
                worker.handle_error(self.request, self.sock, self.address, error)
            elif error.errno in _CLIENT_LEFT or self.sock.fileno() < 0:
                worker.log.debug("Ignoring a lost connection. %s", error)
            else:
                worker.log.exception("Socket error processing request.")
        except Exception:
            worker.log.exception("Error handling an error")
        finally:
            self._drain()

    def _drain(self) -> None:
        self.state = CLOSED if self.state in (DRAINING, CLOSED) else DRAINING
        self.unread, self.deadline = b"", monotonic() + _DRAIN
        try:
            self.sock.shutdown(socket.SHUT_WR)
        except OSError:
            self.state = CLOSED
