"""A gunicorn worker that serves requests on virtual threads: `gunicorn -k vthreads`.

One request, from end to end, by the modules of `_servers`:

1. `accepting` takes its connection, which waits for input in the `inbox` with no thread.
2. One of the `request_threads` takes the `connection` from there, and reads.
3. `ordinary` makes its `environ` the short way. If anything is unusual, gunicorn's code does.
4. `answering` runs the app and sends the `response`. The connection goes back to the inbox.

The main thread runs no request, so it keeps the heartbeat whatever they do. It also ends idle
connections, sees that the inbox is being served, and leads the stop.
"""

import math
import os
import select
from types import FrameType
from typing import Any

from gunicorn.workers.base_async import AsyncWorker

from vthreads._core import current_task
from vthreads._diagnostics.django_advice import advice
from vthreads._os.unpatched import monotonic
from vthreads._servers import ordinary, process, request_timeout
from vthreads._servers.accepting import Acceptor
from vthreads._servers.answering import Answerer
from vthreads._servers.connection import Service
from vthreads._servers.doorbell import Doorbell
from vthreads._servers.inbox import Inbox
from vthreads._servers.isolation import Isolation, name_thread
from vthreads._servers.peer import ClientWait
from vthreads._servers.request_threads import RequestThreads

__all__ = ["Worker"]

_TICK = 0.05  # While there is work, the main thread looks at it so often.
_WARNING_PERIOD = 60.0


class Worker(AsyncWorker):  # type: ignore[misc]
    """Serves a WSGI app on virtual threads. It patches each worker process, and not the master."""

    alive: bool
    wsgi: request_timeout.App

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._heartbeat: float = min(self.timeout / 2, 1.0) or 1.0
        self._next_beat = 0.0
        self._told_to_stop = False
        self._warned_at: dict[str, float] = {}

    @classmethod
    def check_config(cls, cfg: Any, log: Any) -> None:
        request_timeout.setting()
        if not ordinary.has_parser():
            log.warning("Requests are slow without a recent C parser: install vthreads[gunicorn].")

    # These run on the main thread.

    def load_wsgi(self) -> None:
        process.prepare()
        super().load_wsgi()
        if line := advice():
            self.log.warning(line)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._told_to_stop = True
        super().handle_exit(sig, frame)

    def run(self) -> None:
        if seconds := request_timeout.setting():
            self.wsgi = request_timeout.limited(self.wsgi, seconds, self.log)
        self._bell = Doorbell(*self.PIPE)  # Signals and the reloader ring it.
        self._inbox, self._isolation, self._answerer = Inbox(), Isolation(), Answerer(self)
        is_stock = type(self).handle_request is Worker.handle_request
        service = Service(self, self._inbox, self._answerer, is_stock)
        self._acceptor = Acceptor(service, self._bell, self._warn)
        self._threads = RequestThreads(self._inbox, self._isolation, self._warn)
        deadline = None
        try:
            while self.alive:
                is_staffed = not self._threads.supervise()
                if is_staffed and not self._inbox.ready:
                    self._wait(self._next_beat - monotonic(), self._inbox.fileno())
                self._take_a_turn()
                if self.ppid != os.getppid():
                    self.log.info("Parent changed, shutting down: %s", self)
                    self.alive = False
            deadline = monotonic() + self.cfg.graceful_timeout
            self._stop(deadline)
        finally:
            process.limit_exit(deadline or monotonic() + self.cfg.graceful_timeout)
            self._threads.close()

    def _take_a_turn(self) -> None:
        if (now := monotonic()) >= self._next_beat:
            self._next_beat = now + self._heartbeat
            self.notify()
            self._inbox.expire(now)
            self._acceptor.resume()
        if self._inbox.ready:
            self._inbox.share()  # The carrier that queued them may have been pinned since.
        self._wait(_TICK)

    def _wait(self, seconds: float, *fds: int) -> None:
        poller = select.poll()
        for fd in (self._bell.fileno(), *fds):
            poller.register(fd, select.POLLIN)
        if self._bell.fileno() in dict(poller.poll(1000 * max(seconds, 0))):
            self._bell.silence()

    def _stop(self, deadline: float) -> None:
        acceptor, self._heartbeat, self._next_beat = self._acceptor, _TICK, 0.0
        # Connections that the kernel has accepted are lost when a listener's last holder closes it.
        accepts_left = self.cfg.backlog if self._told_to_stop or self.cfg.reuse_port else 0
        while (now := monotonic()) < deadline:
            accepts_left -= acceptor.wind_down(accepts_left)
            if not (acceptor.is_listening or acceptor.connections):
                return
            for connection in acceptor.connections.copy():
                connection.hurry(now)
            self._threads.supervise()
            self._take_a_turn()
        self.log.warning("Worker graceful timeout (pid:%s)", self.pid)

    # These run on other threads.

    def _warn(self, message: str, *args: object) -> None:
        """Log each message at most once a minute."""
        if (now := monotonic()) >= self._warned_at.get(message, -math.inf) + _WARNING_PERIOD:
            self._warned_at[message] = now
            self.log.warning(message, *args)

    def timeout_ctx(self) -> ClientWait:
        """Bounds a TLS handshake, or the reading of a request's head, which has begun to arrive."""
        return ClientWait(self.cfg.timeout)

    def handle_request(self, listener_name: object, req: Any, sock: object, addr: object) -> bool:
        """Answer a request that gunicorn has parsed. `StopIteration` ends the connection."""
        self._isolation.reset(current_task())
        if not self._answerer.answer_parsed(req, sock, addr, listener_name):
            raise StopIteration
        return True

    def handle_http2_request(self, listener_name: object, req: Any, *args: object) -> None:
        name_thread(req.method, req.path)
        try:
            super().handle_http2_request(listener_name, req, *args)
        finally:
            self._isolation.reset(current_task())
