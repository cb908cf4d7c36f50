"""Threads that have an OS thread each: those bound from birth, and `Thread.of_platform()`."""

import ctypes
import queue
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

from benchmarks.harness import PURE, Ahead, Figures, Run, benchmark, clock
from benchmarks.workloads.scheduling import timed

_PLATFORM = "vthreads:of_platform"
_PEERS = [PURE, _PLATFORM, "threads"]
Job = Callable[[], object]


def _start_all(run: Run, jobs: list[Job]) -> list[threading.Thread]:
    """Without gates, a library that is loaded through ctypes has new threads bound from birth."""
    ctypes.CDLL(None)
    make = run.library.Thread.of_platform().unstarted if run.variant == "of_platform" else None
    threads = [make(job) if make else threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    return threads


def _run_all(run: Run, jobs: list[Job]) -> None:
    for thread in _start_all(run, jobs):
        thread.join()


def _echo(count: int) -> list[Job]:
    def ask(sock: socket.socket) -> None:
        with sock:
            for _ in range(count):
                sock.sendall(b"message")
                assert sock.recv(4096) == b"message"

    def serve(sock: socket.socket) -> None:
        with sock:
            while data := sock.recv(4096):
                sock.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        return [partial(ask, near), partial(serve, listener.accept()[0])]


def _queues(count: int) -> list[Job]:
    there, back = queue.Queue[int](), queue.Queue[int]()

    def ask() -> None:
        for number in range(count):
            there.put(number)
            assert back.get() == number

    return [ask, lambda: [back.put(there.get()) for _ in range(count)]]


def _sleeps(count: int) -> list[Job]:
    return [lambda: [time.sleep(0.00001) for _ in range(count)]] * 2


_WAITS = {"echo": _echo, "queue": _queues, "sleep": _sleeps}


@benchmark(
    "Waits on an OS thread of their own",
    _PEERS,
    *[Ahead("threads", 1 / 1.5, f"{kind}, µs", ours) for kind in _WAITS for ours in _PEERS[:2]],
)
def waits(run: Run) -> Figures:
    """A round trip in each of ten pairs of threads."""
    count, pairs = run.size(500, 5), 10

    def seconds(make: Callable[[int], list[Job]]) -> float:
        return timed(_run_all, run, [job for _ in range(pairs) for job in make(count)])

    best = {kind: run.best(seconds, make, passes=3) for kind, make in _WAITS.items()}
    return {f"{kind}, µs": each / (count * pairs) * 1e6 for kind, each in best.items()}


@benchmark(
    "Starting 5,000 threads on OS threads of their own",
    _PEERS,
    *[Ahead("threads", 1 / 2, ours=ours) for ours in _PEERS[:2]],
)
def starting(run: Run) -> Figures:
    """All stay alive until the last has started, and then end one at a time."""
    locks = [threading.Lock() for _ in range(run.size(5000, 20))]
    assert all(lock.acquire() for lock in locks)
    began = clock()
    threads = _start_all(run, [lock.acquire for lock in locks])
    seconds = clock() - began
    for lock, thread in zip(locks, threads, strict=True):
        lock.release()
        thread.join()
    return {"µs": seconds / len(locks) * 1e6}
