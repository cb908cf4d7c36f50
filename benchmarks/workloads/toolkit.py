"""Scopes, channels and fork/join."""

import asyncio
import importlib
import resource
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import psutil

from benchmarks.harness import Above, Ahead, Below, Figures, Run, benchmark
from benchmarks.workloads.scheduling import seconds_for, timed


def _one() -> int:
    return 1


async def _one_async() -> int:
    return 1


@benchmark(
    "Scope fork + join, against asyncio.TaskGroup",
    ["vthreads", "asyncio", "uvloop"],
    Ahead("asyncio", 1.5),
)
def scope(run: Run) -> Figures:
    size, batches = run.size((1000, 5), (100, 1))

    def body() -> None:
        for _ in range(batches):
            with run.library.TaskScope() as scope:
                children = [scope.fork(_one) for _ in range(size)]
            assert sum([child.result() for child in children]) == size

    async def async_body() -> None:
        for _ in range(batches):
            async with asyncio.TaskGroup() as group:
                children = [group.create_task(_one_async()) for _ in range(size)]
            assert sum([child.result() for child in children]) == size

    return {"µs": seconds_for(run, body, async_body) / (size * batches) * 1e6}


@benchmark("Channel round trip", ["vthreads", "gevent"], Ahead("gevent", 1.5))
def channel(run: Run) -> Figures:
    count = run.size(6000, 100)

    def ends() -> tuple[Any, Any]:
        if run.peer == "gevent":
            theirs = importlib.import_module("gevent.queue").Channel()
            return theirs.put, theirs.get
        ours = run.library.Channel()
        return ours.send, ours.receive

    def body() -> None:
        (ask, asked), (answer, answered) = ends(), ends()

        def echo() -> None:
            for _ in range(count):
                answer(asked())

        spawn, wait = run.spawner()
        other = spawn(echo)
        for number in range(count):
            ask(number)
            assert answered() == number
        wait(other)

    return {"µs": run.best(run.call, timed, body) / count * 1e6}


def _total_task(library: Any) -> Any:
    global Total  # as a program would have it: cores fight over the count of a closure's cell

    class Total(library.RecursiveTask):
        """The sum of a range, by a tree of tasks with one leaf for each number."""

        def __init__(self, low: int, high: int) -> None:
            self.low, self.high = low, high

        def compute(self) -> int:
            low, high = self.low, self.high
            if high - low == 1:
                return low
            middle = (low + high) // 2
            left, right = Total(low, middle).fork(), Total(middle, high).fork()
            return right.join() + left.join()

    return Total


def _million_tasks(run: Run, total: Any, parallelism: int | None) -> float:
    leaves = run.size(500_001, 501)

    def add_up() -> None:
        assert pool.invoke(total(0, leaves)) == leaves * (leaves - 1) // 2

    with run.library.ForkJoinPool(parallelism) as pool:
        return timed(add_up)


def _peak_megabytes() -> float:
    # Not `ru_maxrss`, which on Linux starts at the parent process's size.
    if psutil.LINUX:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@benchmark("Fork/join of a million tasks", ["vthreads"], Below(200, "MB"), rounds=3)
def fork_join(run: Run) -> Figures:
    seconds = run.best(_million_tasks, run, _total_task(run.library), None, passes=3)
    return {"s": seconds, "MB": _peak_megabytes()}


@benchmark("Two cores: fork/join", ["vthreads"], Above(1.6), free_threaded=True, rounds=3)
def fork_join_cores(run: Run) -> Figures:
    total = _total_task(run.library)
    return run.speed_up(lambda cores: _million_tasks(run, total, cores))


@benchmark(
    "20 recursive jobs of 255 tasks each",
    ["vthreads", "threads:ThreadPoolExecutor"],
    rounds=3,
)
def recursive_jobs(run: Run) -> Figures:
    """A pool's worker is held while it waits for a subtask, so too few workers deadlock.

    The `ThreadPoolExecutor` may start a thread for each task that waits, and one more: the fewest
    that is always safe. Like the fork/join task it is written to hand over both halves.
    """
    jobs, leaves = 20, run.size(128, 4)
    began = perf_counter()
    if run.peer == "vthreads":
        task = _total_task(run.library)
        with run.library.ForkJoinPool() as pool:
            totals = [job.join() for job in [pool.submit(task(0, leaves)) for _ in range(jobs)]]
    else:

        def total(low: int, high: int) -> int:
            if high - low == 1:
                return low
            middle = (low + high) // 2
            left, right = executor.submit(total, low, middle), executor.submit(total, middle, high)
            return right.result() + left.result()

        with ThreadPoolExecutor(jobs * (leaves - 1) + 1) as executor:
            totals = list(executor.map(total, [0] * jobs, [leaves] * jobs))
    assert totals == [sum(range(leaves))] * jobs
    return {"ms": 1000 * (perf_counter() - began), "MB": _peak_megabytes()}
