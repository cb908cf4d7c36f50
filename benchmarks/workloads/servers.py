"""The gunicorn worker under wrk, and the Celery pool on Redis, beside those that they ship with."""

import contextlib
import importlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

from benchmarks.harness import Ahead, Below, Figures, Run, benchmark, percentile

SCRIPT = Path(__file__).parent.parent / "apps" / "latency.lua"
# gthread is quickest with a few dozen threads, and fairest with one for each connection.
WORKERS = ["vthreads", "gevent", "gthread:64 threads", "gthread:1000 threads"]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _until(condition: Callable[[], object], seconds: float = 60) -> bool:
    deadline = perf_counter() + seconds
    while not condition():
        if perf_counter() > deadline:
            return False
        sleep(0.02)
    return True


@contextlib.contextmanager
def _server(command: list[str], ready: str, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run a server from when its output says `ready`. The runner ends any child that it leaves."""
    with tempfile.NamedTemporaryFile("ab") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **variables})
        output = Path(log.name).read_text
        try:
            _until(lambda: ready in output() or process.poll() is not None)
            assert ready in output(), output()
            yield process
        finally:
            process.kill()
            process.wait()


def _under_wrk(run: Run, heavy_every: int, seconds: int) -> dict[str, list[float]]:
    """Each kind of request's latencies in milliseconds, from one worker."""
    port, connections = _free_port(), run.size(1000, 10)
    worker = "vthreads.gunicorn.Worker" if run.peer == "vthreads" else run.peer
    command = [sys.executable, "-m", "gunicorn", "-k", worker, "-b", f"127.0.0.1:{port}"]
    command += ["--worker-connections", "4000", "--keep-alive", "30", "--preload"]
    command += ["--threads", run.variant.split()[0]] if run.variant else []
    with _server([*command, "benchmarks.apps.web:app"], "Booting worker"):

        def wrk(seconds: int, heavy_every: int) -> str:
            load = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s"]
            load += ["-s", str(SCRIPT), f"http://127.0.0.1:{port}/", str(heavy_every)]
            return subprocess.check_output(load, text=True)

        with socket.create_connection(("127.0.0.1", port), 60) as probe:  # until it has booted
            probe.sendall(b"GET /light/0 HTTP/1.0\r\n\r\n")
            assert b"200 OK" in probe.recv(4096)
        if not run.quick:
            wrk(1, 0)  # to warm up
            sleep(1)
        output = wrk(seconds, heavy_every)
    latencies: dict[str, list[float]] = {"light": [], "heavy": [], "wrong": []}
    for kind, milliseconds in re.findall(r"^(light|heavy|wrong) ([\d.]+)$", output, re.MULTILINE):
        latencies[kind].append(float(milliseconds))
    assert latencies["light"] and not latencies["wrong"], output[:1000]
    assert "Socket errors" not in output, output[:1000]
    return latencies


@benchmark(
    "gunicorn and Flask, 1,000 connections, 10 ms of I/O",
    WORKERS,
    Ahead("gevent", 1),
    *[Ahead(peer, 1.5) for peer in WORKERS[2:]],
    patch=False,
    rounds=3,
)
def gunicorn_waiting(run: Run) -> Figures:
    seconds = run.size(8, 1)
    latencies = _under_wrk(run, 0, seconds)["light"]
    return {"requests/s": len(latencies) / seconds, "p99 ms": percentile(latencies, 0.99)}


@benchmark(
    "gunicorn, 1% of requests computing for 200 ms",
    WORKERS,
    *[Ahead(peer, 2 if peer == "gevent" else 1) for peer in WORKERS[1:]],
    Ahead("gevent", 0.7, "heavy requests/s"),
    patch=False,
    rounds=3,
)
def gunicorn_computing(run: Run) -> Figures:
    """This load is more than one core can do, so the heavy requests' side is shown as well."""
    seconds = run.size(12, 1)
    latencies = _under_wrk(run, 100, seconds)
    return {
        "p99 ms, other requests": percentile(latencies["light"], 0.99),
        "median ms, other requests": median(latencies["light"]),
        "other requests/s": len(latencies["light"]) / seconds,
        "heavy requests/s": len(latencies["heavy"]) / seconds,
    }


@benchmark(
    "Celery, 5,000 one-second tasks on two workers, one stopped midway",
    ["vthreads", "gevent", "threads"],
    Below(0, "tasks lost"),
    patch=False,
    rounds=1,
)
def celery_with_a_stop(run: Run) -> Figures:
    count, concurrency, seconds = run.size((5000, 500, 1.0), (40, 5, 0.1))
    port = _free_port()
    url = os.environ["REDIS_URL"] = f"redis://127.0.0.1:{port}"
    os.environ["CELERY_CUSTOM_WORKER_POOL"] = "vthreads.celery:TaskPool"
    app = importlib.import_module("benchmarks.apps.tasks").app
    board = importlib.import_module("redis").Redis.from_url(url)
    command = [sys.executable, "-m", "celery", "-A", "benchmarks.apps.tasks", "worker"]
    command += ["--pool", "custom" if run.peer == "vthreads" else run.peer, "--without-mingle"]
    command += ["-c", str(concurrency)]
    with contextlib.ExitStack() as stack:
        redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        stack.enter_context(_server(redis, "Ready to accept"))
        for number in range(count):
            app.send_task("nap", (number, seconds), task_id=str(number))
        began = perf_counter()
        stopped, _ = (
            stack.enter_context(_server([*command, "-n", name], "[queues]")) for name in "ab"
        )
        assert _until(lambda: board.llen("finished") >= count // 2)
        stopped.terminate()
        stopped.wait(120)
        _until(lambda: board.llen("finished") >= count)
        _until(lambda: len(board.keys("celery-task-meta-*")) == count, 10)
        elapsed = perf_counter() - began
        finished = board.lrange("finished", 0, -1)
        stored = sum(app.backend.get_task_meta(str(n))["result"] == n for n in range(count))
    return {
        "s": elapsed,
        "tasks lost": count - stored,
        "tasks run twice": len(finished) - len(set(finished)),
    }
