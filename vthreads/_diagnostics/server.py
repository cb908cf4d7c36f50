"""Answers the inspection socket, on an OS thread that needs no carrier and none of their locks.

One loop serves every client without blocking, so a silent or slow one holds up no other. A request
only names a report: nothing that a client sends is evaluated, and nothing can be changed.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from vthreads._core import notices
from vthreads._cpython.patching import original
from vthreads._diagnostics import address, profiling, reports
from vthreads._diagnostics.listener import Listener, close_socket, knock
from vthreads._diagnostics.pause import collection_paused
from vthreads._os import unpatched
from vthreads._os.unpatched import monotonic, os, select

_REQUEST_TIME = 1.0  # to send the whole request
_STALL = 10.0  # without reading any of the answer
_MOST_CLIENTS = 32  # a newcomer displaces the client that is nearest to being dropped
_CHECK = 1.0  # how often to see that the socket is still there
_STOP_TIME = 1.0

_REPORTS = {
    address.REQUESTS["text"]: reports.as_text,
    address.REQUESTS["json"]: reports.as_json,
    address.REQUESTS["summary"]: reports.summary,
}
_PROFILES = {address.REQUESTS["wall profile"]: False, address.REQUESTS["cpu profile"]: True}
_recv, _send = _socket.socket.recv, _socket.socket.send
_set_mask = original(_signal.pthread_sigmask)
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Signals are the program's. A thread started here inherits the mask, and so never gets one."""
    mask = _set_mask(signal.SIG_BLOCK, _signal.valid_signals() - _FAULTS)
    try:
        yield
    finally:
        _set_mask(signal.SIG_SETMASK, mask)


class _Client:
    def __init__(self, sock: Any) -> None:
        self.sock = sock
        self.deadline = monotonic() + _REQUEST_TIME
        self.answer: memoryview | None = None
        self._request = b""

    def step(self) -> bool:
        """Read or write what can be. Return False when finished with this client."""
        if self.answer is None:
            received = _recv(self.sock, 64)
            self._request += received
            known = address.REQUESTS.values()
            if self._request not in known:
                return bool(received) and any(key.startswith(self._request) for key in known)
            _send(self.sock, address.ACCEPTED, _NO_SIGPIPE)
            if self._request in _PROFILES:
                profiling.serve(self.sock, cpu=_PROFILES[self._request])
                return False
            body = _REPORTS[self._request]().encode("utf-8", "backslashreplace")
            self.answer = memoryview(b"%d\n%b" % (len(body), body))
        self.deadline = monotonic() + _STALL
        self.answer = self.answer[_send(self.sock, self.answer, _NO_SIGPIPE) :]
        return bool(self.answer)


class Server:
    """Its thread can be stopped and started again, and the clients wait meanwhile."""

    def __init__(self) -> None:
        self.listener = Listener()
        self._clients: dict[int, _Client] = {}  # by descriptor; these two are the baton holder's
        self._baton = unpatched.allocate_lock()
        self._turn: object = None  # the thread that was given this object is the one to run
        self._native_id = 0

    def start(self) -> None:
        self._turn = turn = object()
        with signals_blocked():
            unpatched.start_thread(self._run, (turn, begun := unpatched.Signal()))
        begun.wait(_STOP_TIME)

    def stop(self) -> bool:
        """Return False if the thread is busy with a report; it stops after that."""
        self._turn = None
        with contextlib.suppress(OSError):
            knock(self.listener.path)
        deadline = monotonic() + _STOP_TIME
        if not unpatched.lock_acquire(self._baton, True, _STOP_TIME):
            return False
        unpatched.lock_release(self._baton)
        with contextlib.suppress(OSError):  # `fork` warns of any thread that the kernel still lists
            while monotonic() < deadline:
                os.stat(f"/proc/self/task/{self._native_id}")
                unpatched.sleep(0.0001)
        return True

    def close(self) -> None:
        if self.stop():
            self.drop_clients()
        else:
            for client in list(self._clients.values()):
                with contextlib.suppress(OSError):
                    client.sock.shutdown(_socket.SHUT_RDWR)
        self.listener.remove()

    def drop_clients(self) -> None:
        for fd in list(self._clients):
            self._drop(fd)

    def _drop(self, fd: int) -> None:
        with contextlib.suppress(OSError):
            close_socket(self._clients.pop(fd).sock)

    def _run(self, turn: object, begun: unpatched.Signal) -> None:
        self._native_id = threading.get_native_id()
        begun.send()
        unpatched.lock_acquire(self._baton)
        try:
            while self._turn is turn and not sys.is_finalizing():
                try:
                    self._serve(turn)
                except (OSError, MemoryError):  # out of descriptors or memory, which may pass
                    unpatched.sleep(0.1)
        finally:
            unpatched.lock_release(self._baton)

    def _serve(self, turn: object) -> None:
        clients = self._clients
        if not self.listener.is_sound():
            self._reopen()
        poller = select.poll()
        if self.listener.fd >= 0:
            poller.register(self.listener.fd, select.POLLIN)
        for fd, client in clients.items():
            poller.register(fd, select.POLLIN if client.answer is None else select.POLLOUT)
        now = monotonic()
        pause = min([_CHECK, *(client.deadline - now for client in clients.values())])
        ready = {fd for fd, _ in unpatched.poll(poller, 1000 * max(pause, 0))}
        if self._turn is not turn:
            return
        now = monotonic()
        with collection_paused() if ready else contextlib.nullcontext():
            for fd, client in list(clients.items()):
                if not (_step(client) if fd in ready else now < client.deadline):
                    self._drop(fd)
            if self.listener.fd in ready:
                self._accept()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            sock = self.listener.accept()
            if sock is not None:
                if len(self._clients) >= _MOST_CLIENTS:
                    self._drop(min(self._clients, key=lambda fd: self._clients[fd].deadline))
                self._clients[sock.fileno()] = _Client(sock)

    def _reopen(self) -> None:
        self.listener.remove()
        with contextlib.suppress(OSError):  # tried again at the next check
            self.listener = Listener()


def _step(client: _Client) -> bool:
    try:
        return client.step()
    except BlockingIOError:
        return True
    except OSError:
        return False
    except Exception as error:
        where = [f"{f.f_code.co_name}:{n}" for f, n in traceback.walk_tb(error.__traceback__)]
        message = f"vthreads could not describe process {os.getpid()}: {error!r} at {where}"
        notices.once(("report", type(error)), message)
        return False
