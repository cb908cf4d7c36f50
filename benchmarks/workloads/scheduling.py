"""Starting, switching and synchronising threads."""

import asyncio
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import java
from benchmarks.harness import PURE, Above, Ahead, Below, Figures, Run, benchmark, clock

BLOCKING = ["vthreads", "gevent", "eventlet", "threads"]
EVERYONE = [*BLOCKING, PURE, "filament", "asyncio", "uvloop", "java"]
PURE_LEADS = Ahead("gevent", 1, ours=PURE)


def ahead_of(**times: float) -> list[Ahead]:
    """Targets against gevent are for Python 3.11, and those against the others for 3.14."""
    return [
        Ahead(peer, each, python="3.11" if peer == "gevent" else "3.14")
        for peer, each in times.items()
    ]


def timed(fn: Callable[..., object], *args: Any) -> float:
    began = clock()
    fn(*args)
    return clock() - began


def together(run: Run, count: int, fn: Callable[..., Any], *args: Any) -> list[Any]:
    spawn, wait = run.spawner()
    return [wait(handle) for handle in [spawn(fn, *args) for _ in range(count)]]


async def gathered(count: int, fn: Callable[..., Any], *args: Any) -> list[Any]:
    return [await task for task in [asyncio.create_task(fn(*args)) for _ in range(count)]]


def seconds_for(
    run: Run,
    body: Callable[[], object],
    async_body: Callable[[], Any],
    *in_java: Any,
    passes: int = 7,
) -> float:
    """Time the same work in the form that suits the peer."""

    async def timed_async() -> float:
        began = clock()
        await async_body()
        return clock() - began

    if run.peer == "java":
        return java.measure(*in_java)
    if run.is_async:
        return run.best(lambda: run.call_async(timed_async()), passes=passes)
    return run.best(run.call, timed, body, passes=passes)


def _one() -> int:
    return 1


async def _one_async() -> int:
    return 1


def _batches(run: Run) -> tuple[int, int]:
    return run.size((1000, 1 if run.peer == "threads" else 5), (100, 1))


@benchmark("Spawn + join", EVERYONE, *ahead_of(gevent=8, uvloop=1.1, filament=6), PURE_LEADS)
def spawn(run: Run) -> Figures:
    size, batches = _batches(run)

    def body() -> None:
        for _ in range(batches):
            assert sum(together(run, size, _one)) == size

    async def async_body() -> None:
        for _ in range(batches):
            assert sum(await gathered(size, _one_async)) == size

    seconds = seconds_for(run, body, async_body, "spawn", size, batches)
    return {"µs": seconds / (size * batches) * 1e6}


@benchmark("threading.Thread start + join", [*BLOCKING, PURE], *ahead_of(gevent=15))
def thread(run: Run) -> Figures:
    size, batches = run.size((1000, 1 if run.peer == "threads" else 5), (100, 1))
    ran: list[None] = []

    def work() -> None:
        ran.append(None)

    def body() -> None:
        ran.clear()
        for _ in range(batches):
            threads = [threading.Thread(target=work) for _ in range(size)]
            for each in threads:
                each.start()
            for each in threads:
                each.join()
        assert len(ran) == size * batches

    seconds = run.best(run.call, timed, body)
    return {"µs": seconds / (size * batches) * 1e6}


@benchmark("Spawn + join, one at a time from the main thread", [*BLOCKING, PURE], Below(35))
def spawn_from_main(run: Run) -> Figures:
    count = run.size(500, 10)

    def body() -> None:
        spawn, wait = run.spawner()
        assert sum([wait(spawn(_one)) for _ in range(count)]) == count

    return {"µs": run.best(timed, body) / count * 1e6}


@benchmark(
    "Two cores: spawn + join, and scopes",
    ["vthreads"],
    Above(1, "spawn speed-up"),
    Above(1, "scope speed-up"),
    free_threaded=True,
    rounds=3,
)
def cores_spawn(run: Run) -> Figures:
    size, batches = run.size((1000, 10), (100, 1))

    def spawning() -> None:
        for _ in range(batches):
            assert sum(together(run, size, _one)) == size

    def forking() -> None:
        for _ in range(batches):
            with run.library.TaskScope() as scope:
                children = [scope.fork(_one) for _ in range(size)]
            assert sum([child.result() for child in children]) == size

    def speed_up(body: Callable[[], None]) -> float:
        def seconds_on(cores: int) -> float:
            with run.library.Scheduler(cores) as scheduler:
                start = run.library.Thread.of_virtual().scheduler(scheduler).start
                return start(timed, body).result()

        return run.speed_up(seconds_on)["speed-up"]

    return {"spawn speed-up": speed_up(spawning), "scope speed-up": speed_up(forking)}


@benchmark(
    "sleep(0) among 100 threads", EVERYONE, *ahead_of(gevent=3, uvloop=1, filament=1.1), PURE_LEADS
)
def switch(run: Run) -> Figures:
    count = run.size(100 if run.peer == "threads" else 300, 10)

    def loop() -> None:
        for _ in range(count):
            time.sleep(0)

    async def async_loop() -> None:
        for _ in range(count):
            await asyncio.sleep(0)

    seconds = seconds_for(
        run,
        lambda: together(run, 100, loop),
        lambda: gathered(100, async_loop),
        "yield",
        100,
        count,
    )
    return {"µs": seconds / (100 * count) * 1e6}


@benchmark(
    "Uncontended `with lock`", EVERYONE, *ahead_of(gevent=3, uvloop=2, filament=0.7), PURE_LEADS
)
def lock(run: Run) -> Figures:
    count = run.size(100_000, 1000)

    def body() -> None:
        mutex = threading.Lock()
        for _ in range(count):
            with mutex:
                pass

    async def async_body() -> None:
        mutex = asyncio.Lock()
        for _ in range(count):
            async with mutex:
                pass

    return {"µs": seconds_for(run, body, async_body, "lock", 1, count) / count * 1e6}


@benchmark("queue.Queue round trip", EVERYONE, *ahead_of(gevent=2.5, uvloop=2, filament=0.9))
def queue_round_trip(run: Run) -> Figures:
    count = run.size(1000 if run.peer == "threads" else 6000, 100)

    def body() -> None:
        there, back = queue.Queue(), queue.Queue()

        def answer() -> None:
            for _ in range(count):
                back.put(there.get())

        spawn, wait = run.spawner()
        other = spawn(answer)
        for number in range(count):
            there.put(number)
            assert back.get() == number
        wait(other)

    async def async_body() -> None:
        there, back = asyncio.Queue[int](), asyncio.Queue[int]()

        async def answer() -> None:
            for _ in range(count):
                back.put_nowait(await there.get())

        other = asyncio.create_task(answer())
        for number in range(count):
            there.put_nowait(number)
            assert await back.get() == number
        await other

    return {"µs": seconds_for(run, body, async_body, "queue", 2, count) / count * 1e6}


@benchmark(
    "10,000 threads that sleep 1 s",
    [*BLOCKING, "threads:pool of 200", "asyncio", "uvloop", "java"],
    Ahead("threads:pool of 200", 43),
    rounds=1,
)
def sleepers(run: Run) -> Figures:
    count, nap = run.size((10_000, 1.0), (400, 0.01))

    def body() -> None:
        if run.variant:
            with ThreadPoolExecutor(200) as pool:
                list(pool.map(time.sleep, [nap] * count))
        else:
            together(run, count, time.sleep, nap)

    def async_body() -> Any:
        return gathered(count, asyncio.sleep, nap)

    return {"s": seconds_for(run, body, async_body, "sleep", count, int(1000 * nap), passes=1)}


@benchmark("10,000 threads on one RLock, beside 10,000 sleepers", ["vthreads", "gevent"], rounds=1)
def contention(run: Run) -> Figures:
    """Each holds the lock over a 1 ms sleep, so ten seconds is the least possible."""
    count, nap = run.size((10_000, 1.0), (50, 0.01))
    mutex = threading.RLock()
    total = 0

    def hold() -> None:
        nonlocal total
        with mutex:
            before = total
            time.sleep(0.001)
            total = before + 1

    def body() -> None:
        spawn, wait = run.spawner()
        holders = [spawn(hold) for _ in range(count)]
        together(run, count, time.sleep, nap)
        for holder in holders:
            wait(holder)

    seconds = run.call(timed, body)
    assert total == count
    return {"s": seconds}


@benchmark("Import and patch", BLOCKING[:3], Ahead("gevent", 1), patch=False)
def start_up(run: Run) -> Figures:
    statement = {
        "vthreads": "import vthreads; vthreads.patch_all()",
        "gevent": "import gevent.monkey; gevent.monkey.patch_all()",
        "eventlet": "import eventlet; eventlet.monkey_patch()",
    }[run.peer]
    code = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    command = [sys.executable, "-W", "ignore", "-c", code]
    with tempfile.TemporaryDirectory() as cache:  # the first start fills it with bytecode
        variables = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        starts = [float(subprocess.check_output(command, env=variables)) for _ in range(4)]
    return {"ms": 1000 * min(starts)}
