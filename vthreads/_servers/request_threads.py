"""The reusable threads that serve the inbox's clients.

Each carrier has a dispatcher, which waits for the inbox and wakes that carrier's idle threads. The
most recently used goes first, so what an app keeps for each thread grows only with the requests in
progress. A woken thread takes clients from the one shared queue, so a carrier with time to spare
takes more of them.

The dispatcher wakes one thread, and looks again when that has begun and the carrier's other threads
have had their turns. So one thread serves any number of requests that do not wait, and a full
carrier finishes the requests in progress before it takes more, which would only cost memory. If
those turns are long it wakes more at a time, so that they cannot starve new requests.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence

from vthreads._core import (
    Carrier,
    Task,
    Waiter,
    atomic,
    current_host,
    current_task,
    pool_for,
    wait_fd,
)
from vthreads._os.poller import READ
from vthreads._os.unpatched import monotonic
from vthreads._servers import process
from vthreads._servers.inbox import Inbox
from vthreads._servers.isolation import Isolation
from vthreads._sync.waits import wait_until
from vthreads._threads.thread import Thread

# On a shared carrier, a thread takes more clients for only so long once woken. If it went on until
# it was preempted, the p99 of a busy Flask app would be over ten times as long.
_TURN = 0.001
_ADMISSION = 0.001  # While its carrier is full, a dispatcher still wakes a thread so often.
_LONGEST_REST = 30.0  # An idle thread then ends, which frees what the app has kept for it.
_SHORTAGE_PAUSE = 0.01
_IDLE_NAME = "request thread"


class _Group:
    """The threads of one carrier; or all of them, if each has an OS thread to itself.

    An idle thread is woken with True, with a dispatcher's waiter that it must wake in turn, or with
    False if it should end.
    """

    def __init__(self) -> None:
        self.members: set[Task] = set()
        self.is_open = True
        self._idle: deque[Waiter] = deque()  # The most recently used is last.

    @property
    def busy(self) -> int:
        return len(self.members) - len(self._idle)

    @atomic
    def rest(self) -> bool:
        """Wait to be woken. Return False if the thread is no longer needed."""
        waiter = Waiter(current_host(), "a request")
        waiter.since = monotonic()
        self._idle.append(waiter)
        value = self.is_open and waiter.wait()
        if isinstance(value, Waiter):
            value.wake()
        return value is not False

    @atomic
    def wake_one(self, value: object) -> bool:
        """Return False if no thread is idle."""
        try:
            while not self._idle.pop().wake(value):  # An interrupt may have ended its thread.
                pass
        except IndexError:
            return False
        return True

    @atomic
    def dismiss(self, idle_since: float) -> None:
        with contextlib.suppress(IndexError):
            while self._idle[0].since <= idle_since:
                self._idle.popleft().wake(False)


class RequestThreads:
    def __init__(self, inbox: Inbox, isolation: Isolation, warn: Callable[..., None]) -> None:
        self._inbox, self._isolation, self._warn = inbox, isolation, warn
        self._pool = pool_for(current_task())
        self._groups: dict[object, _Group] = {}  # Each is listed while its dispatcher runs.
        self._threads: set[Thread[None]] = set()
        self._dispatcher_is_starting = False
        self._closed = False

    # These run on the main thread.

    def supervise(self) -> bool:
        """End threads that have long been idle. Return whether a dispatcher is missing or stuck.

        If so, start one. The scheduler finds it a spare carrier if the others are pinned.
        """
        for group in self._groups.copy().values():
            group.dismiss(monotonic() - _LONGEST_REST)
        is_needed = any(
            home not in self._groups or (isinstance(home, Carrier) and home.pinned)
            for home in self._homes()
        )
        if is_needed and not self._dispatcher_is_starting:
            self._dispatcher_is_starting = True
            thread = Thread(None, self._dispatch, "dispatcher", (_Group(),), daemon=True)
            if not self._start(thread):
                self._dispatcher_is_starting = False
        return is_needed

    def close(self) -> None:
        """Serve no more clients, and let the process exit without waiting for any thread."""
        self._closed = True
        for thread in self._threads.copy():
            process.abandon(thread)

    # These run on any thread.

    def _homes(self) -> Sequence[object]:
        """What should have a group: each carrier that takes new threads, or else the pool."""
        return (self._pool,) if self._pool.binds_tasks else self._pool.open

    def _home_of(self, task: Task) -> object:
        """None means that the thread should not stay: its carrier is retiring or must not share."""
        pool, carrier = self._pool, task.carrier
        if pool.binds_tasks:
            return None if isinstance(carrier, Carrier) else pool
        return carrier if pool.will_keep(carrier) else None

    def _start(self, thread: Thread[None]) -> bool:
        try:
            thread.start()
        except RuntimeError as error:
            self._warn("Requests are waiting for a thread: %s", error)
            return False
        return True

    # These run on a dispatcher.

    def _dispatch(self, group: _Group) -> None:
        task, inbox = current_task(), self._inbox
        home = self._home_of(task)
        is_first = home is not None and self._groups.setdefault(home, group) is group
        self._dispatcher_is_starting = False
        if not is_first:
            return
        try:
            away = 0.0
            while self._home_of(task) is home and not self._closed:
                if not inbox.ready:
                    inbox.collect()
                if inbox.ready:
                    # Only requests that wait need more threads, and those leave their threads busy.
                    count = min(len(inbox.ready), group.busy, 1 + int(away / _ADMISSION))
                    began = monotonic()
                    self._wake(group, count)
                    away = monotonic() - began
                else:
                    wait_fd(inbox.fileno(), READ, None, "a request")
        finally:
            del self._groups[home]
            group.is_open = False
            group.dismiss(math.inf)

    def _wake(self, group: _Group, count: int) -> None:
        """Wake or start so many threads, and at least one. Wait until the last has begun."""
        begun = Waiter(current_host(), "a request thread to begin")
        for value in (*[True] * (count - 1), begun):
            if not group.wake_one(value):
                thread = Thread(None, self._work, _IDLE_NAME, (value,), daemon=False)
                if not self._start(thread):
                    return wait_until(monotonic() + _SHORTAGE_PAUSE, "room for a thread")
        _wait(begun)

    # These run on a request thread.

    def _work(self, begun: object) -> None:
        _announce(begun)
        task, ready, reset = current_task(), self._inbox.ready, self._isolation.reset
        thread: Thread[None] = task.thread  # type: ignore[assignment]
        group = self._groups.get(self._home_of(task)) or _Group()
        turn = _TURN if isinstance(task.carrier, Carrier) else math.inf
        self._threads.add(thread)
        group.members.add(task)
        try:
            while not self._closed:
                turn_ends = monotonic() + turn
                while ready:
                    try:
                        client = ready.popleft()
                    except IndexError:  # Another carrier has taken it.
                        break
                    reset(task)
                    client.serve()
                    del client
                    if monotonic() >= turn_ends:
                        break
                reset(task)
                thread.name = _IDLE_NAME
                if self._groups.get(self._home_of(task)) is not group or not group.rest():
                    return
        finally:
            group.members.discard(task)
            self._threads.discard(thread)


@atomic
def _wait(begun: Waiter) -> None:
    begun.wait()


@atomic
def _announce(begun: object) -> None:
    if isinstance(begun, Waiter):
        begun.wake()
