"""A gunicorn worker with a virtual thread for each connection: `-k vthreads.gunicorn.Worker`.

gunicorn's `AsyncWorker` speaks HTTP on blocking sockets. This adds the threads, the limits on
waiting for a client, and the stop.

The main thread runs no request, so it keeps the heartbeat whatever they do. It also watches the
listeners, but starts a virtual thread to accept each burst. Accepting by itself, it would wait
for the GIL several times per connection; and one lasting virtual thread could be caught behind a
pinned carrier, where a new one moves to a spare.
"""

import contextlib
import os
import select
import socket
import ssl
import sys
from time import monotonic, sleep
from types import FrameType, SimpleNamespace
from typing import Any, BinaryIO, TypeVar

from gunicorn.sock import ssl_context
from gunicorn.workers.base_async import AsyncWorker

from vthreads._core import Alarm
from vthreads._servers import process
from vthreads._servers.doorbell import Doorbell
from vthreads._threads.spawning import spawn
from vthreads._threads.thread import Thread

__all__ = ["Worker"]

F = TypeVar("F", bound=socket.socket | Doorbell)
_FIRST_BYTE = 5.0  # A new connection that is silent for so many seconds counts as idle.
_LINGER = 1.0  # A stopping worker waits so long for a request that may be on its way.
_SHARED_BURST = 16  # It accepts only so many at a time if other workers should get their share.
_ACCEPT_PAUSE = 0.5  # It waits so long after running out of descriptors.
_INHERITS_MODE = (
    sys.platform != "linux"
)  # Elsewhere a connection is non-blocking like its listener.


class _ClientWait(Alarm):
    """A block that waits for a client, and ends quietly if that takes too long."""

    __slots__ = ()

    def __exit__(self, *exc_info: object) -> bool:  # type: ignore[override]
        super().__exit__()
        return self.caused(exc_info[1])


class _Idle(_ClientWait):
    """The wait for a connection's next request, which a stopping worker cuts short."""

    __slots__ = ("_all",)

    def __init__(self, worker: "Worker") -> None:
        super().__init__(monotonic() + worker._keepalive)
        self._all = worker._idle
        self._all.add(self)  # This is first, so that a stop sees it or is seen by it.
        if not worker.alive:
            self.deadline = monotonic() + _LINGER

    def __exit__(self, *exc_info: object) -> bool:  # type: ignore[override]
        self._all.remove(self)
        return super().__exit__(*exc_info)


class Worker(AsyncWorker):  # type: ignore[misc]
    """Serves a WSGI app on virtual threads. It patches each worker process, and not the master."""

    alive: bool

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._keepalive: float = self.cfg.keepalive  # It is copied because reading `cfg` is slow.
        self._head_limit: float = self.cfg.timeout
        self._heartbeat: float = min(self.timeout / 2, 1.0) or 1.0
        self._tls: ssl.SSLContext | None = None
        self._told_to_stop = False
        self._accepts_left = 0  # A stopping worker may accept so many more connections.
        self._acceptor: Thread[None] | None = None
        # The acceptor adds each connection, and its own thread removes it.
        self._connections: dict[socket.socket, Thread[None]] = {}
        self._idle: set[_Idle] = set()

    # These run on the main thread.

    def load_wsgi(self) -> None:
        process.prepare()
        if self.cfg.is_ssl:
            self._tls = ssl_context(self.cfg)
        super().load_wsgi()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._told_to_stop = True
        super().handle_exit(sig, frame)

    def run(self) -> None:
        self._bell = Doorbell(*self.PIPE)  # Signals and the reloader ring it too.
        for listener in self.sockets:
            listener.setblocking(False)
        deadline = None
        try:
            while self.alive:
                self._take_a_turn(self._heartbeat)
                if self.ppid != os.getppid():
                    self.log.info("Parent changed, shutting down: %s", self)
                    self.alive = False
            deadline = monotonic() + self.cfg.graceful_timeout
            self._stop(deadline)
        finally:
            process.limit_exit(deadline or monotonic() + self.cfg.graceful_timeout)
            for thread in self._connections.copy().values():
                process.abandon(thread)

    def _take_a_turn(self, timeout: float) -> None:
        self.notify()
        if self._acceptor is not None:
            self._acceptor.join(timeout)
            if not self._acceptor.is_alive():
                self._acceptor = None
            return
        listeners = self.sockets if self._has_room() else []
        ready = _readable([self._bell, *listeners], timeout)
        if self._bell in ready:
            self._bell.silence()  # The caller's loop then looks at what it rang for.
        elif ready:
            self._acceptor = spawn(self._accept, [each for each in listeners if each in ready])

    def _has_room(self) -> bool:
        return bool(len(self._connections) < self.worker_connections)

    def _stop(self, deadline: float) -> None:
        idle, linger_ends = self._idle.copy(), monotonic() + _LINGER
        # Connections that the kernel has accepted are lost when a listener's last holder closes it.
        self._accepts_left = self.cfg.backlog if self._told_to_stop or self.cfg.reuse_port else 0
        while (now := monotonic()) < deadline:
            if self._acceptor is None and not (
                self._accepts_left > 0 and _readable(self.sockets, 0)
            ):
                while self.sockets:
                    self.sockets.pop().close()
                if not self._connections:
                    return
            while idle and now >= linger_ends:
                idle.pop().trigger()
            self._take_a_turn(min(self._heartbeat, (linger_ends if idle else deadline) - now))
        self.log.warning("Worker graceful timeout (pid:%s)", self.pid)

    # These run on the acceptor.

    def _accept(self, listeners: list[socket.socket]) -> None:
        for listener in listeners:
            origin = _stand_in(listener)
            for _ in range(_SHARED_BURST if self.cfg.workers > 1 else self.worker_connections):
                if not (self._has_room() and (self.alive or self._accepts_left > 0)):
                    return
                try:
                    self._start_connection(origin, *listener.accept())
                except BlockingIOError:
                    break
                except ConnectionAbortedError:
                    continue
                except (OSError, RuntimeError) as error:  # No descriptor or thread is left.
                    self.log.error("Cannot accept a connection: %s", error)
                    sleep(_ACCEPT_PAUSE)
                    return
                if not self.alive:
                    self._accepts_left -= 1

    def _start_connection(self, listener: object, client: socket.socket, address: object) -> None:
        name = f"connection-{address[0]}:{address[1]}" if type(address) is tuple else "connection"
        thread = Thread(None, self._serve, name, (listener, client, address))
        self._connections[client] = thread
        try:
            thread.start()
        except RuntimeError:
            del self._connections[client]
            client.close()
            raise

    # These run on a connection's thread.

    def _serve(self, listener: object, client: socket.socket, address: object) -> None:
        stream = client
        try:
            if _INHERITS_MODE or client.gettimeout() is not None:  # The app may set a default.
                client.setblocking(True)
            if self._has_sent_data(client):
                if self._tls is None:
                    self.handle(listener, client, address)
                else:
                    stream = self._tls.wrap_socket(
                        client,
                        server_side=True,
                        do_handshake_on_connect=False,
                        suppress_ragged_eofs=self.cfg.suppress_ragged_eofs,
                    )
                    if self._shakes_hands(stream, address):
                        self.handle(listener, stream, address)
        except OSError as error:
            self.log.debug("Connection lost before its first request: %s", error)
        finally:
            stream.close()
            del self._connections[client]
            if not self.alive or len(self._connections) + 1 >= self.worker_connections:
                self._bell.ring()

    def _has_sent_data(self, client: socket.socket) -> bool:
        with _ClientWait(monotonic() + _FIRST_BYTE):
            return bool(client.recv(1, socket.MSG_PEEK))
        with _Idle(self):  # A proxy may open connections before it needs them.
            return bool(client.recv(1, socket.MSG_PEEK))
        return False

    def _shakes_hands(self, stream: ssl.SSLSocket, address: object) -> bool:
        try:
            with self.timeout_ctx():
                stream.do_handshake()
                return True
        except ssl.SSLError as error:
            if not isinstance(error, ssl.SSLEOFError):
                self.handle_error(None, stream, address, error)
        return False

    def timeout_ctx(self) -> _ClientWait:
        """Bounds the reading of a request's head, which has begun to arrive."""
        return _ClientWait(monotonic() + self._head_limit if self._head_limit else None)

    def handle_request(
        self, listener_name: object, req: Any, sock: socket.socket, addr: object
    ) -> None:
        """Answer, then wait for the next request to begin. `StopIteration` ends the connection."""
        try:
            super().handle_request(listener_name, req, sock, addr)
        except StopIteration:
            # Closing with data unread resets the connection, and the client may lose the answer.
            with contextlib.suppress(OSError), _ClientWait(monotonic() + _LINGER):
                _discard(req.body)
            raise
        with _Idle(self):
            if _discard(req.body):
                req.unreader.unread(req.unreader.read())
                return
        raise StopIteration


def _stand_in(listener: socket.socket) -> SimpleNamespace:
    """`AsyncWorker.handle` asks a listener for its address, maybe after a stop has closed it."""
    address = listener.getsockname()
    return SimpleNamespace(getsockname=lambda: address)


def _discard(body: BinaryIO) -> bool:
    """Read what the app has left of a request's body. Return False if that is malformed."""
    if getattr(body, "failed", False):
        return False
    while body.read(65536):
        pass
    return True


def _readable(files: list[F], timeout: float) -> list[F]:
    poller = select.poll()
    for file in files:
        poller.register(file, select.POLLIN)
    ready = dict(poller.poll(1000 * max(timeout, 0)))
    return [file for file in files if file.fileno() in ready]
