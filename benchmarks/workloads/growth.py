"""Memory, and how costs change when counts grow tenfold. Times include garbage collection."""

import ast
import asyncio
import contextlib
import gc
import importlib
import inspect
import json
import queue
import socket
import threading
import time
from collections.abc import Callable
from time import perf_counter

import psutil

from benchmarks.harness import Ahead, Below, Figures, Run, benchmark
from benchmarks.workloads.network import echo_seconds
from benchmarks.workloads.scheduling import timed, together


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _kilobytes_each(run: Run, count: int) -> Figures:
    parked = 0

    def park() -> None:
        nonlocal parked
        parked += 1
        time.sleep(3600)

    def body() -> float:
        before = _resident()
        spawn, _ = run.spawner()
        handles = [spawn(park) for _ in range(count)]
        while parked < count:
            time.sleep(0.05)
        return (_resident() - before) / len(handles)

    async def async_body() -> float:
        before = _resident()
        tasks = [asyncio.create_task(asyncio.sleep(3600)) for _ in range(count)]
        await asyncio.sleep(0.05)
        return (_resident() - before) / len(tasks)

    if run.peer == "vthreads":
        run.library.configure(parallelism=1)  # `parked += 1` needs that without the GIL
    return {"KB": (run.call_async(async_body()) if run.is_async else run.call(body)) / 1024}


@benchmark(
    "Memory per parked thread",
    ["vthreads", "gevent", "eventlet", "asyncio"],
    Ahead("gevent", 1),
    rounds=1,
)
def memory(run: Run) -> Figures:
    return _kilobytes_each(run, run.size(100_000, 1000))


@benchmark("Memory per thread, a million parked", ["vthreads"], Below(9), rounds=1)
def million(run: Run) -> Figures:
    return _kilobytes_each(run, run.size(1_000_000, 1000))


def _with_pauses(seconds: Callable[[], float], count: int) -> Figures:
    marks: list[float] = []
    gc.callbacks.append(lambda phase, info: marks.append(perf_counter()))
    each = seconds() / count * 1e6
    pauses = [end - start for start, end in zip(marks[::2], marks[1::2], strict=False)]
    return {"µs each": each, "longest GC pause, ms": 1000 * max(pauses, default=0)}


def _count(run: Run) -> int:
    return int(run.variant.replace(",", "")) // run.size(1, 300)


_TENFOLD = ["vthreads:1,000,000", "vthreads:100,000", "vthreads:10,000", "gevent:100,000"]
_FLAT = Ahead("vthreads:100,000", 1 / 1.5)


@benchmark("Growth: threads, all waiting on one event", _TENFOLD, _FLAT, rounds=3)
def waiters(run: Run) -> Figures:
    count = _count(run)
    everyone, arrivals = threading.Event(), []

    def arrive() -> None:
        arrivals.append(None)
        if len(arrivals) == count:
            everyone.set()
        everyone.wait()

    return _with_pauses(lambda: run.call(timed, together, run, count, arrive), count)


@benchmark("Growth: threads, each on a timer", _TENFOLD, _FLAT, rounds=3)
def timers(run: Run) -> Figures:
    """Processor time: every thread sleeps until all have had the time to start."""
    count = _count(run)
    due = time.monotonic() + count * 60e-6

    def sleep() -> None:
        time.sleep(max(due - time.monotonic(), 0.001))

    def seconds() -> float:
        began = time.process_time()
        run.call(together, run, count, sleep)
        return time.process_time() - began

    return _with_pauses(seconds, count)


@benchmark(
    "Growth: connections, per echo",
    ["vthreads:9,000", "vthreads:900", "gevent:9,000", "gevent:900"],
    Ahead("vthreads:900", 1 / 1.5),
    rounds=3,
)
def connections(run: Run) -> Figures:
    count = _count(run)
    echoes = run.size(180_000 // count, 3)
    return _with_pauses(lambda: echo_seconds(run, count, echoes), count * echoes)


def _ways_to_wait(run: Run) -> dict[str, Callable[[], object]]:
    """Waits that nothing but an interrupt or their timeout will end."""
    lock, items, event = threading.Lock(), queue.SimpleQueue[None](), threading.Event()
    lock.acquire()
    parked = run.library.Thread.of_virtual().daemon(True).start(run.library.park)
    ends = socket.socketpair()
    return {
        "lock": lambda: lock.acquire(timeout=3600),
        "queue": lambda: items.get(timeout=3600),
        "event": lambda: event.wait(3600),
        "join": lambda: parked.join(3600),
        "socket": lambda: ends[0].recv(1),
    }


_KINDS = ["lock", "queue", "event", "join", "socket"]


@benchmark(
    "Growth: waiters on one thing that give up, last first",
    ["vthreads:100,000", "vthreads:10,000"],
    *[Ahead("vthreads:10,000", 1 / 1.5, f"{kind}, µs each") for kind in _KINDS],
    rounds=3,
)
def giving_up(run: Run) -> Figures:
    """Processor time to start, park and leave, which takes the same path as a timeout does."""
    vthreads, count = run.library, _count(run)

    def seconds(wait: Callable[[], object]) -> float:
        def give_up() -> None:
            with contextlib.suppress(vthreads.Interrupted):
                wait()

        began = time.process_time()
        threads = [vthreads.spawn(give_up) for _ in range(count)]
        vthreads.run(int)
        for thread in reversed(threads):
            thread.interrupt()
        for thread in threads:
            thread.result()
        return time.process_time() - began

    ways = _ways_to_wait(run)
    return {f"{kind}, µs each": run.call(seconds, ways[kind]) / count * 1e6 for kind in _KINDS}


class _Cycle:
    def __init__(self) -> None:
        self.cycle = self


@benchmark(
    "Work that allocates much",
    ["vthreads", "threads"],
    *[Ahead("threads", 1 / 1.1, f"{kind}, ms") for kind in ("cycles", "JSON", "syntax trees")],
)
def allocating(run: Run) -> Figures:
    """In a started thread. Both peers have the same modules loaded, and so the same heap."""
    importlib.import_module("vthreads")
    count = run.size(100_000, 1000)
    document = json.dumps([{"rows": [1, 2, {"cells": []}]}] * (count // 4))
    source = inspect.getsource(inspect)
    kinds: dict[str, Callable[[], object]] = {
        "cycles": lambda: all(_Cycle() for _ in range(count)),
        "JSON": lambda: json.loads(document),
        "syntax trees": lambda: ast.parse(source),
    }

    def milliseconds(work: Callable[[], object]) -> float:
        """A pass is long enough to have its share of full collections."""
        return 100 * run.call(timed, lambda: all([work()] for _ in range(10)))

    return {f"{kind}, ms": run.best(milliseconds, work, passes=3) for kind, work in kinds.items()}


@benchmark("A full collection, a million parked", ["vthreads"], Below(0.3), rounds=1)
def full_collection(run: Run) -> Figures:
    vthreads = run.library
    builder = vthreads.Thread.of_virtual().daemon(True)
    threads = [builder.start(time.sleep, 3600) for _ in range(run.size(1_000_000, 1000))]
    while threads[-1].state is vthreads.ThreadState.RUNNABLE:
        time.sleep(0.05)
    return {"s": timed(gc.collect)}
