"""The sockets that wait for input, and the queue of those that have some.

A waiting socket has no thread: it is one entry in a table, and in a poller of the worker's own.
Whoever takes a client out of the table or the queue owns it, until it gives the client back.
"""

from collections import deque
from typing import Protocol

from vthreads._core import atomic
from vthreads._os import unpatched
from vthreads._os.poller import READ, new_poller


class Client(Protocol):
    """A connection or a listener."""

    deadline: float  # It is served then, even if it has no input.

    def serve(self) -> None:
        """Deal with the input. There may be none after all."""


class Inbox:
    """Any thread may call these methods."""

    def __init__(self) -> None:
        self.ready: deque[Client] = deque()
        self._waiting: dict[int, Client] = {}
        self._poller = new_poller()
        self._polling = unpatched.Mutex()

    def fileno(self) -> int:
        """A descriptor that is readable when there is work to collect or to share."""
        return self._poller.fileno()

    def watch(self, fd: int, client: Client) -> None:
        """Queue `client` once `fd` is readable, or its deadline has passed."""
        if fd in self._waiting:  # The app has closed a waiting socket, which had this number.
            self._stop_watching(fd)
        self._waiting[fd] = client
        self._poller.arm(fd, READ)

    def put(self, client: Client) -> None:
        self.ready.append(client)
        self.share()

    def share(self) -> None:
        """Wake every dispatcher, so that each carrier takes its part of the queue."""
        self._poller.bell.ring()

    @atomic
    def collect(self) -> None:
        """Queue the clients that have input."""
        with self._polling:
            reports = self._poller.poll(0)
        ready, take, bell = self.ready, self._waiting.pop, self._poller.bell
        for fd, _ in reports:
            if (client := take(fd, None)) is not None:
                ready.append(client)
            elif fd == bell.fd:
                bell.silence()
        if len(ready) > 1:
            self.share()

    def expire(self, now: float) -> None:
        """Queue the clients whose deadlines have passed."""
        for fd, client in self._waiting.copy().items():
            if client.deadline <= now:
                self._stop_watching(fd)

    def _stop_watching(self, fd: int) -> None:
        if (client := self._waiting.pop(fd, None)) is not None:
            self.put(client)
