"""A profile in progress: an OS thread that samples, keeps to a budget, and hands on its findings.

A process has one at a time, since each changes the GIL's switch interval.
"""

import _socket
import json
import sys
from typing import Protocol, TypedDict

from vthreads._config import gil_enabled
from vthreads._core import lifecycle, notices
from vthreads._cpython.patching import original
from vthreads._diagnostics.listener import close_socket
from vthreads._diagnostics.pause import collection_paused
from vthreads._diagnostics.sampler import Sampler
from vthreads._diagnostics.spread import scatter
from vthreads._diagnostics.stacks import Frame
from vthreads._os import unpatched
from vthreads._os.unpatched import monotonic, os, time

BATCH_TIME = 0.1
BUSY = b"busy\n"  # A client gets this line in place of batches if a profile is in progress.

_WORTH_A_WAKE_UP = 0.01  # A pause is split in two only if its first part would be this long.
_SHARE = 0.015  # Sampling gets at most this share of the time.
_HAND_OVER = 0.0002  # The program loses about this in passing the GIL to and fro for one sample.
_LONGEST_QUEUE = 0.005  # After so long, the program has taken the GIL back.
_SHORT_SWITCH_INTERVAL = 0.0001
_MARGIN = 0.002  # The short interval is set at least this long before a sample.
_STALL = 10.0  # A client that reads nothing for so long is dropped.
_STOP_TIME = 5.0

_get_interval, _set_interval = original(sys.getswitchinterval), original(sys.setswitchinterval)
_send = _socket.socket.send
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)


class Batch(TypedDict):
    """What is new since the last batch. Frames and stacks are numbered in the order they come."""

    frames: list[Frame]
    stacks: list[list[int]]
    times: list[tuple[int, str, float]]  # Each is a stack, a state, and seconds.
    samples: int
    elapsed: float


class Sink(Protocol):
    def add(self, batch: Batch) -> bool:
        """Return whether to go on."""

    def is_open(self) -> bool:
        """Whether the profile is still wanted. Any thread may ask."""

    def close(self) -> None:
        """Let go of what it holds. In a forked child, this is the only call."""


class _Session:
    def __init__(self, sink: Sink, cpu: bool) -> None:
        self.sink = sink
        self._sampler = Sampler(cpu)
        self._frames: dict[Frame, int] = {}
        self._stacks_sent = 0
        self._own_interval: float | None = None  # This is the program's, while ours is in force.
        self._stop, self._stopped = unpatched.Signal(), unpatched.Signal()

    def run(self) -> None:
        try:
            notices.keep_running("profiler", self._sample)
        finally:
            self.release()
            if self in _sessions:
                _sessions.remove(self)
            self._stopped.send()

    def stop(self) -> None:
        self._stop.send()
        self._stopped.wait(_STOP_TIME)

    def release(self) -> None:
        self._restore_interval()
        self.sink.close()

    def _sample(self) -> None:
        with collection_paused():
            self._sampler.take(0)  # This sets the processor clocks' starting points.
        flushed = sampled = monotonic()
        samples, cost, stopping = 0, _HAND_OVER, False
        while not stopping:
            # The pauses vary, or they could fall in step with the program's own timers.
            pause = cost / _SHARE * (0.5 + scatter(int(sampled * 1e6)))
            stopping = self._pause(pause)
            began, now = time.thread_time(), monotonic()
            with collection_paused():
                self._sampler.take(now - sampled)
            sampled, samples = now, samples + 1
            # On a busy machine the program also waits while this thread queues for a core.
            queued = min(monotonic() - now - (time.thread_time() - began), _LONGEST_QUEUE)
            if stopping or now - flushed >= BATCH_TIME:
                stopping |= not self.sink.add(self._batch(samples, now - flushed))
                flushed, samples = now, 0
            cost = time.thread_time() - began + queued + _HAND_OVER

    def _pause(self, seconds: float) -> bool:
        """Return whether to stop.

        A thread that wants the GIL asks for it only after the switch interval, 5 ms by default.
        Most carriers make a system call sooner, so nearly every sample would be taken at one. A
        short interval slows other threads that want the GIL, so it is set only for the end of the
        pause, and not at all while several OS threads are busy.
        """
        due = monotonic() + seconds
        if not gil_enabled() or self._sampler.busy_threads > 1:
            return self._stop.wait(seconds)
        early = seconds - _get_interval() - _MARGIN
        if early > _WORTH_A_WAKE_UP and self._stop.wait(early):
            return True
        self._own_interval = _get_interval()
        _set_interval(_SHORT_SWITCH_INTERVAL)
        try:
            return self._stop.wait(due - monotonic())
        finally:
            self._restore_interval()

    def _restore_interval(self) -> None:
        """Unless the program has set another meanwhile. CPython rounds down to microseconds."""
        interval, self._own_interval = self._own_interval, None
        if interval is not None and abs(_get_interval() - _SHORT_SWITCH_INTERVAL) < 2e-6:
            _set_interval(interval + 5e-7)

    def _batch(self, samples: int, elapsed: float) -> Batch:
        sampler, frames, known = self._sampler, self._frames, len(self._frames)
        new = sampler.table.stacks[self._stacks_sent :]
        self._stacks_sent += len(new)
        stacks = [[frames.setdefault(frame, len(frames)) for frame in stack] for stack in new]
        times = [(*key, seconds) for key, seconds in sampler.seconds.items() if seconds]
        sampler.seconds.clear()
        new_frames = list(frames)[known:] if len(frames) > known else []
        return Batch(
            frames=new_frames, stacks=stacks, times=times, samples=samples, elapsed=elapsed
        )


_sessions: list[_Session] = []  # It holds the one in progress.


def start(sink: Sink, cpu: bool) -> bool:
    """Return False if a profile is in progress. The caller must have blocked signals."""
    for session in _sessions.copy():
        if session.sink.is_open():
            return False
        session.stop()
    _sessions.append(session := _Session(sink, cpu))
    try:
        unpatched.start_thread(session.run, ())
    except BaseException:
        _sessions.remove(session)
        raise
    return True


def stop() -> None:
    """End the profile in progress, once its sink has had the last batch."""
    for session in _sessions.copy():
        session.stop()


class _Stream:
    """Sends each batch to a client as a line of JSON, without ever waiting for it."""

    def __init__(self, fd: int) -> None:
        self._sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
        self._sock.setblocking(False)
        self._inode = os.fstat(fd).st_ino
        self._unsent = b""
        self._moved_at = monotonic()

    def add(self, batch: Batch) -> bool:
        self._unsent += json.dumps(batch).encode() + b"\n"
        if sent := self._send(self._unsent):
            self._unsent, self._moved_at = self._unsent[sent:], monotonic()
        return sent is not None and monotonic() - self._moved_at < _STALL

    def is_open(self) -> bool:
        return self._send(b"") is not None

    def close(self) -> None:
        if self._is_ours():
            close_socket(self._sock)
        else:
            self._sock.detach()

    def _send(self, data: bytes) -> int | None:
        """Return None if the client has gone."""
        try:
            return _send(self._sock, data, _NO_SIGPIPE) if self._is_ours() else None
        except BlockingIOError:
            return 0
        except OSError:
            return None

    def _is_ours(self) -> bool:
        """The program may have closed the descriptor, as daemons do, and reused its number."""
        try:
            return os.fstat(self._sock.fileno()).st_ino == self._inode
        except OSError:
            return False


def serve(client: _socket.socket, cpu: bool) -> None:
    """Profile for a client of the inspection socket until it hangs up. Close `client` next."""
    stream = _Stream(os.dup(client.fileno()))
    if not start(stream, cpu):
        stream.close()
        _send(client, BUSY, _NO_SIGPIPE)


def _in_child() -> None:
    while _sessions:
        _sessions.pop().release()


lifecycle.reset_in_child.add(lifecycle.Stage.TOOLS, _in_child)
lifecycle.last_step.add(lifecycle.Stage.TOOLS, stop)
