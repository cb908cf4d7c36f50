"""Accepting connections, up to `--worker-connections`. Listeners wait in the inbox like them."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

from vthreads._io.readiness import is_ready
from vthreads._os.poller import READ
from vthreads._os.unpatched import monotonic
from vthreads._servers.connection import Connection, Service
from vthreads._servers.doorbell import Doorbell

_SHARED_BURST = 16  # A worker accepts only so many at a time if others should get their share.
_ERROR_PAUSE = 0.5  # It waits so long after an error, such as running out of descriptors.


class _Listener:
    deadline = math.inf

    def __init__(self, sock: Any, accept: Callable[["_Listener"], None]) -> None:
        sock.setblocking(False)
        self.sock, self.address, self._accept = sock, sock.getsockname(), accept

    def serve(self) -> None:
        self._accept(self)


class Acceptor:
    """A listener is in the inbox, being served, or paused until there is room."""

    def __init__(self, service: Service, bell: Doorbell, warn: Callable[..., None]) -> None:
        self._service, self._worker, self._warn = service, service.worker, warn
        self._bell = bell  # It tells the main thread that a request has stopped the worker.
        self._limit: int = self._worker.worker_connections
        self._burst = _SHARED_BURST if self._worker.cfg.workers > 1 else self._limit
        self._listeners = [_Listener(sock, self._serve) for sock in self._worker.sockets]
        self._paused: list[_Listener] = []
        self._lock = threading.Lock()  # It is held to accept, and to close the listeners.
        self._resumes_at = 0.0  # This is when the pause after an error ends.
        self.connections: set[Connection] = set()  # Each removes itself as it closes.
        for listener in self._listeners:
            service.inbox.watch(listener.sock.fileno(), listener)

    @property
    def is_listening(self) -> bool:
        return bool(self._listeners)

    def resume(self) -> None:
        """Take the listeners out of their pause, if its cause has passed."""
        with contextlib.suppress(IndexError):
            while self._paused and self._may_accept():
                self._service.inbox.put(self._paused.pop())

    def wind_down(self, most: int) -> int:
        """On the main thread: accept up to `most` from the backlog, and return how many.

        The listeners are closed once there is no more to accept.
        """
        if not self._lock.acquire(blocking=False):
            return 0
        try:
            count = 0
            for listener in self._listeners:
                count += self._accept(listener, most - count)
            fds = [listener.sock.fileno() for listener in self._listeners]
            if count >= most or not any(is_ready(fd, READ) for fd in fds):
                self._listeners.clear()
                while self._worker.sockets:
                    self._worker.sockets.pop().close()
            return count
        finally:
            self._lock.release()

    def _may_accept(self) -> bool:
        return len(self.connections) < self._limit and monotonic() >= self._resumes_at

    def _serve(self, listener: _Listener) -> None:
        try:
            with self._lock:
                if not self._worker.alive:
                    return self._bell.ring()
                self._accept(listener, self._burst)
                if self._may_accept():
                    return self._service.inbox.watch(listener.sock.fileno(), listener)
        except BaseException:  # The listener must not be lost.
            self._pause_after_error()
        self._paused.append(listener)
        if len(self.connections) >= self._limit:
            self._warn(
                "All %d of --worker-connections are in use, so new connections wait in the backlog."
                " Raise it, or add workers.",
                self._limit,
            )
        self.resume()  # A connection may have closed meanwhile.

    def _pause_after_error(self) -> None:
        self._worker.log.error("Cannot accept a connection: %s", sys.exception())
        self._resumes_at = monotonic() + _ERROR_PAUSE

    def _accept(self, listener: _Listener, most: int) -> int:
        count = 0
        while count < most and self._may_accept():
            try:
                sock, address = listener.sock.accept()
            except BlockingIOError:
                break
            except ConnectionAbortedError:
                continue
            except OSError:
                self._pause_after_error()
                break
            if sys.platform != "linux":  # Elsewhere a connection is non-blocking like its listener.
                sock.setblocking(True)
            connection = Connection(sock, address, listener.address, self._service, self._forget)
            self.connections.add(connection)
            connection.go_back()
            count += 1
        return count

    def _forget(self, connection: Connection) -> None:
        self.connections.discard(connection)
        if not self._worker.alive:
            self._bell.ring()
        elif self._paused:
            self.resume()
