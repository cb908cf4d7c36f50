import contextlib
import random
import socket

from tests.support import PATIENCE, until

BULK = random.Random(0).randbytes(1 << 20)  # several times what a socket buffers


def parked(thread):
    """Return `thread` once it waits in the runtime, with no OS thread waiting on its behalf."""

    def waits():
        if not thread.is_alive():
            raise AssertionError(f"it did not wait, and gave {thread.result(0)!r}")
        waiter = thread._vthreads_task.waiter
        return waiter and waiter.ticket and type(waiter.on).__name__ != "BlockingCall"

    until(waits)
    return thread


def outcome(thread):
    """The thread's result or exception."""
    thread.join(PATIENCE)
    assert not thread.is_alive()
    try:
        return thread.result(0)
    except BaseException as error:
        return error


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size:
        piece = sock.recv(min(size - len(data), 1 << 18))
        assert piece, f"the stream ended after {len(data)} bytes"
        data += piece
    return bytes(data)


def clog(sock):
    """Send until a blocking socket would wait. Return how many bytes that took."""
    sent = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            sent += sock.send(bytes(1 << 16), socket.MSG_DONTWAIT)
    return sent
