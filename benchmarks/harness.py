"""What a workload is written with. Each module in `workloads/` declares benchmarks:

    @benchmark("Lock, uncontended", ["vthreads", "gevent", "threads"], Ahead("gevent", 1.2))
    def lock(run: Run) -> Figures:
        count = run.size(1_000_000, 1000)
        return {"µs": run.call(time_the_lock, count) / count * 1e6}

Each figure comes from a fresh process, which is patched for its peer before the workload's module
is imported. The first peer is the one that targets are about. A peer may carry a variant after a
colon, as in "vthreads:2 carriers". A figure's name is its unit: more is better if that ends in
"/s" or is a speed-up, and less otherwise. A workload checks its own results, and raises if they are
wrong.
"""

import importlib
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from statistics import median
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Figures = dict[str, float]
PURE = "vthreads:pure"  # This peer runs with `VTHREADS_NATIVE=0`.
CPU_TIME = "BENCHMARKS_CPU_TIME"  # This variable is set by `--cpu-time`.
clock = time.process_time if os.environ.get(CPU_TIME) else time.perf_counter


class Ahead(NamedTuple):
    """A target: at least `times` as good as `peer`, on `figure` or else the first one.

    It is about the peer `ours`, or else the first. With `python` it holds on that version alone.
    """

    peer: str
    times: float
    figure: str | None = None
    ours: str | None = None
    python: str | None = None


class Below(NamedTuple):
    """A target that needs no peer."""

    limit: float
    figure: str | None = None


class Above(NamedTuple):
    """The same, for a figure of which more is better."""

    limit: float
    figure: str | None = None


class Run:
    """One measurement, on one peer."""

    def __init__(self, label: str, quick: bool) -> None:
        self.peer, _, self.variant = label.partition(":")
        self.quick = quick

    @property
    def library(self) -> Any:
        """The peer's package. A workload does not import peers, which may be missing."""
        return importlib.import_module("threading" if self.peer == "threads" else self.peer)

    @property
    def is_async(self) -> bool:
        return self.peer in ("asyncio", "uvloop")

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def best(self, seconds: Callable[..., float], *args: Any, passes: int = 7) -> float:
        """The least of several short passes: a busy neighbour only ever adds time."""
        return min(seconds(*args) for _ in range(self.size(passes, 1)))

    def speed_up(self, seconds_on: Callable[[int], float]) -> Figures:
        """Of two cores over one: the median of passes that are paired, so that drift cancels.

        Best passes would mislead here, as a neighbour leaves one core alone more often than both.
        """
        pairs = self.size(7, 1)
        return {"speed-up": median(seconds_on(1) / seconds_on(2) for _ in range(pairs))}

    def patch(self) -> None:
        if self.peer == "vthreads":
            self.library.patch_all()
        elif self.peer == "gevent":
            importlib.import_module("gevent.monkey").patch_all()
        elif self.peer == "eventlet":
            self.library.monkey_patch()
        elif self.peer == "filament":
            importlib.import_module("concurrent.futures.thread")  # This fails once it has patched.
            importlib.import_module("filament.patcher").patch_all()
            importlib.import_module("time").sleep = self.library.sleep  # This skips a wrapper.

    def spawner(self) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
        """The peer's own `spawn(fn, *args)`, and `wait(handle)`, which gives `fn`'s result."""
        library = self.library
        if self.peer == "vthreads":
            return library.spawn, library.Thread.result
        if self.peer == "gevent":
            return library.spawn, library.Greenlet.get
        if self.peer == "eventlet":
            return library.spawn, library.greenthread.GreenThread.wait
        if self.peer == "filament":
            return library.spawn, library.Filament.wait

        def spawn(fn: Callable[..., Any], *args: Any) -> Any:
            box: list[Any] = []
            thread = library.Thread(target=lambda: box.append(fn(*args)))
            thread.start()
            return thread, box

        return spawn, lambda handle: handle[0].join() or handle[1][0]

    def call(self, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn` on one of the peer's threads."""
        spawn, wait = self.spawner()
        return wait(spawn(fn, *args))

    def call_async(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.library.run(coroutine)


class Benchmark(NamedTuple):
    title: str
    measure: Callable[[Run], Figures]
    peers: Sequence[str]
    targets: Sequence[Ahead | Below | Above]
    patch: bool
    free_threaded: bool
    rounds: int | None

    @property
    def name(self) -> str:
        return f"{self.measure.__module__.rpartition('.')[2]}.{self.measure.__name__}"


registry: dict[str, Benchmark] = {}


def benchmark(
    title: str,
    peers: Sequence[str],
    *targets: Ahead | Below | Above,
    patch: bool = True,
    free_threaded: bool = False,
    rounds: int | None = None,
) -> Callable[[Callable[[Run], Figures]], Callable[[Run], Figures]]:
    """Declare a benchmark.

    Without `patch` the process is left alone, to configure itself or to drive other processes.
    With `free_threaded` it runs only where the GIL is off. `rounds` caps the rounds of a long one.
    """

    def declare(measure: Callable[[Run], Figures]) -> Callable[[Run], Figures]:
        entry = Benchmark(title, measure, peers, targets, patch, free_threaded, rounds)
        registry[entry.name] = entry
        return measure

    return declare


def compute(seconds: float) -> None:
    """Run Python code for so long, however fast the machine is just now.

    Each tenth of a millisecond has its own deadline. A single one would let threads share the time.
    """
    for _ in range(round(seconds / 0.0001)):
        end = time.perf_counter() + 0.0001
        while time.perf_counter() < end:
            pass


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]
