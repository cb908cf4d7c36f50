"""What it costs a program to be profiled, and to have its metrics read."""

import importlib
import json
import subprocess
import sys
import time
from statistics import median

from benchmarks.harness import Below, Figures, Run, benchmark

_PROGRAM = """
import os, sys, threading, time

def work(depth, pause):
    global done
    if depth:
        return work(depth - 1, pause)
    while True:
        time.sleep(pause)
        for _ in range(1000):
            pass
        done += 1

done, count = 0, int(sys.argv[1])
for n in range(count):
    threading.Thread(target=work, args=(10 + n % 10, 0.01)).start()
while done < 3 * count:
    time.sleep(0.1)
for _ in sys.stdin:
    print(done, time.perf_counter(), flush=True)
os._exit(0)
"""


def _rate(program: subprocess.Popen[str], seconds: float) -> float:
    def read() -> list[float]:
        print(file=program.stdin, flush=True)
        return [float(word) for word in program.stdout.readline().split()]

    done_before, began = read()
    time.sleep(seconds)
    done, ended = read()
    return (done - done_before) / (ended - began)


@benchmark(
    "Slow-down from vthreads profile, at 10,000 threads",
    ["vthreads"],
    Below(5, "wall time, %"),
    Below(5, "running time, %"),
    patch=False,
    rounds=3,
)
def profile(run: Run) -> Figures:
    """The threads, 10 to 20 calls deep, sleep and compute, and keep their carrier busy.

    Each profiled stretch is compared with the plain ones on both sides, so that drift cancels.
    """
    client = importlib.import_module("vthreads._cli.client")
    count, stretch = run.size((10_000, 0.5), (200, 0.1))
    losses: dict[str, list[float]] = {"wall": [], "cpu": []}
    with subprocess.Popen(
        [sys.executable, "-m", "vthreads", "run", "--inspect", "-c", _PROGRAM, str(count)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as program:
        before = _rate(program, stretch)
        for mode in [*losses] * run.size(11, 1):
            with client.answer(program.pid, f"{mode} profile", 30, 30) as batches:
                profiled = _rate(program, stretch)
                if not json.loads(batches.readline())["samples"]:
                    raise RuntimeError("the profile has no samples")
            time.sleep(stretch / 2)  # The sampler stops at its next batch.
            after = _rate(program, stretch)
            losses[mode].append(100 * (1 - 2 * profiled / (before + after)))
            before = after
    return {"wall time, %": median(losses["wall"]), "running time, %": median(losses["cpu"])}


@benchmark(
    "Reading the OpenTelemetry metrics of 100,000 threads",
    ["vthreads"],
    Below(10, "metrics, ms"),
    rounds=3,
)
def metrics(run: Run) -> Figures:
    """One collection by the SDK, beside one call of `stats()`, which reads every thread."""
    vthreads, count = run.library, run.size(100_000, 1000)
    sdk = importlib.import_module("opentelemetry.sdk.metrics")
    reader = importlib.import_module("opentelemetry.sdk.metrics.export").InMemoryMetricReader()
    importlib.import_module("vthreads.opentelemetry").instrument(sdk.MeterProvider([reader]))
    for _ in range(count):
        vthreads.spawn(vthreads.park)
    while vthreads.stats().runnable:
        time.sleep(0.1)

    def milliseconds(read) -> float:
        began = time.perf_counter()
        read()
        return (time.perf_counter() - began) * 1000

    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    threads = next(metric for metric in scope.metrics if metric.name == "vthreads.threads")
    if sum(point.value for point in threads.data.data_points) != count:
        raise RuntimeError("the metrics do not count every thread")
    return {
        "metrics, ms": run.best(milliseconds, reader.get_metrics_data),
        "stats(), ms": run.best(milliseconds, vthreads.stats),
    }
