"""Preemption, blocking C calls, and the use of several cores."""

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.harness import Above, Ahead, Below, Figures, Run, benchmark, compute, percentile
from benchmarks.workloads.network import echo_seconds
from benchmarks.workloads.scheduling import timed, together


def _unknown_call() -> Callable[[int], object]:
    """C's `usleep`, a wait that vthreads cannot know."""
    import ctypes  # Without gates it binds new threads, which would spoil the other benchmarks.

    return ctypes.CDLL(None).usleep


def _lateness(count: int) -> list[float]:
    """Of 1 ms sleeps, in milliseconds."""
    return [1000 * timed(time.sleep, 0.001) - 1 for _ in range(count)]


@benchmark(
    "A 1 ms sleep beside four busy threads",
    ["vthreads", "threads"],
    Ahead("threads", 2),
    Below(1.25, "most work ÷ least"),
    patch=False,
    rounds=3,
)
def lateness(run: Run) -> Figures:
    """gevent is absent because the sleeper would never wake."""
    run.patch()
    stop = False

    def spin() -> int:
        turns = 0
        while not stop:
            turns += 1
        return turns

    spawn, wait = run.spawner()
    spinners = [spawn(spin) for _ in range(4)]
    late = run.call(_lateness, run.size(200, 10))
    stop = True
    work = [max(wait(spinner), 1) for spinner in spinners]
    return {"p95 lateness, ms": percentile(late, 0.95), "most work ÷ least": max(work) / min(work)}


def _compute(size: int) -> int:
    def fibonacci(n: int) -> int:
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    total = 0
    for number in range(size):
        total += number * number % 7
    return total + sum(fibonacci(18) for _ in range(size // 10_000))


@benchmark("Pure computation", ["vthreads", "threads"], Ahead("threads", 1 / 1.05))
def computation(run: Run) -> Figures:
    return {"s": run.best(run.call, timed, _compute, run.size(2_000_000, 10_000), passes=12)}


@benchmark(
    "Overload: 500 clients, 1% of requests computing for 100 ms",
    ["vthreads", "gevent"],
    Ahead("gevent", 0.7),
    Ahead("gevent", 2, "light p99, ms"),
    rounds=3,
)
def overload(run: Run) -> Figures:
    """A closed loop. Each request sleeps for 10 ms, and a light one then computes for 0.1 ms."""
    seconds, dice = run.size(8, 0.3), random.Random(0)
    end = time.monotonic() + seconds
    light: list[float] = []
    heavy: list[float] = []

    def client() -> None:
        while (began := time.monotonic()) < end:
            is_heavy = dice.random() < 0.01
            time.sleep(0.01)
            for _ in range(1000 if is_heavy else 1):
                if is_heavy and time.monotonic() > end:
                    return
                compute(0.0001)
            (heavy if is_heavy else light).append(1000 * (time.monotonic() - began))

    run.call(together, run, run.size(500, 5), client)
    return {
        "heavy requests/s": len(heavy) / seconds,
        "light p99, ms": percentile(light, 0.99),
        "light requests/s": len(light) / seconds,
    }


@benchmark(
    "Wake-ups beside a carrier saturated with I/O",
    ["vthreads"],
    Below(20),
    Below(20, "compensating carrier p99, ms"),
    rounds=3,
)
def wake_ups(run: Run) -> Figures:
    count = run.size(300, 5)
    stop = threading.Event()

    def saturate() -> None:
        while not stop.is_set():
            echo_seconds(run, 100, count)

    load = run.library.spawn(saturate)
    main = _lateness(count)
    compensating = run.call(run.library.blocking, _lateness, count)
    stop.set()
    load.result()
    return {
        "main thread p99, ms": percentile(main, 0.99),
        "compensating carrier p99, ms": percentile(compensating, 0.99),
    }


@benchmark("50 wrapped C calls of 0.3 s", ["vthreads"], Below(1), rounds=3)
def offloaded(run: Run) -> Figures:
    return {"s": timed(together, run, 50, run.library.offload(_unknown_call()), 300_000)}


@benchmark(
    "Unknown C calls",
    ["vthreads"],
    Below(100),
    Below(0.6, "ten later calls of 0.3 s, s"),
    patch=False,
    rounds=3,
)
def pinned(run: Run) -> Figures:
    """A new thread beside a 2 s call; then ten threads with the target that has pinned."""
    vthreads, usleep = run.library, _unknown_call()
    vthreads.configure(parallelism=1, native=False)  # A gate would hand the call off.
    vthreads.patch_all()
    logging.getLogger("vthreads").disabled = True
    entered = threading.Event()

    def sleep_then_call(microseconds: int) -> None:
        time.sleep(0.01)
        entered.set()
        usleep(microseconds)

    first = vthreads.spawn(sleep_then_call, run.size(2_000_000, 200_000))
    entered.wait()
    start = timed(vthreads.run, int)
    first.result()
    later = timed(together, run, 10, sleep_then_call, 300_000)
    return {"a new thread's start, ms": 1000 * start, "ten later calls of 0.3 s, s": later}


@benchmark(
    "Two cores: computation", ["vthreads", "threads"], Above(1.8), free_threaded=True, rounds=3
)
def cores_computation(run: Run) -> Figures:
    """Eight jobs. One OS thread for each core shows the most that the machine gives."""
    sizes = [run.size(1_500_000, 1000)] * 8

    def on(cores: int) -> None:
        if run.peer == "threads":
            with ThreadPoolExecutor(cores) as pool:
                totals = set(pool.map(_compute, sizes))
        else:
            with run.library.Scheduler(cores) as scheduler:
                start = run.library.Thread.of_virtual().scheduler(scheduler).start
                totals = {job.result() for job in [start(_compute, size) for size in sizes]}
        assert len(totals) == 1

    return run.speed_up(lambda cores: timed(on, cores))


_WAYS = "pool of 2", "pool of 8", "pool of 32, 2 jobs at a time", "scope", "parallel_map"


@benchmark(
    "Two cores: work that a thread shares out",
    ["vthreads", "threads"],
    *(Ahead("threads", 1 / 1.1, f"{way}, ms") for way in _WAYS),
    free_threaded=True,
    rounds=3,
)
def cores_sharing(run: Run) -> Figures:
    """Sixteen jobs, each of which computes. Without vthreads, each job of a scope gets a thread."""
    size = run.size(150_000, 1000)

    def in_pool(workers: int, at_once: int = 16) -> float:
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(time.sleep, [0.01] * workers))  # Every worker has long since started.
            began = time.perf_counter()
            for _ in range(16 // at_once):
                assert len(set(pool.map(_compute, [size] * at_once))) == 1
            return time.perf_counter() - began

    def in_scope() -> None:
        with run.library.TaskScope() as scope:
            for _ in range(16):
                scope.fork(_compute, size)

    def mapped() -> None:
        assert len(set(run.library.parallel_map(_compute, [size] * 16, limit=4))) == 1

    def typical(seconds: Callable[..., float], *args: object) -> float:
        return 1000 * median(run.call(seconds, *args) for _ in range(run.size(9, 1)))

    is_ours = run.peer == "vthreads"
    times = [typical(in_pool, 2), typical(in_pool, 8), typical(in_pool, 32, 2)]
    times.append(typical(timed, in_scope if is_ours else lambda: together(run, 16, _compute, size)))
    times.append(typical(timed, mapped) if is_ours else typical(in_pool, 4))
    return {f"{way}, ms": each for way, each in zip(_WAYS, times, strict=True)}


@benchmark("Two cores: TCP echo", ["vthreads"], Above(1.8), free_threaded=True, rounds=3)
def cores_echo(run: Run) -> Figures:
    def seconds_on(cores: int) -> float:
        with run.library.Scheduler(cores) as scheduler:
            start = run.library.Thread.of_virtual().scheduler(scheduler).start
            return start(echo_seconds, run, 100, run.size(400, 5)).result()

    return run.speed_up(seconds_on)
