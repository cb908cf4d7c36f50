"""Requests a second from one server process, under 500 connections with a browser's headers.

With `--cpu-time` the seconds are those of the server's processor time.
"""

import contextlib
import importlib
import os
import signal
import socket
import ssl
import subprocess
import sys
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from time import sleep
from typing import Any, NamedTuple

import psutil

from benchmarks.harness import CPU_TIME, Above, Ahead, Figures, Run, benchmark
from benchmarks.workloads.servers import _free_port, _server, _until

SCRIPT = Path(__file__).parent.parent / "apps" / "browser.lua"
PEERS = ["vthreads", "gevent", "uvicorn", "granian"]
P99 = Ahead("gevent", 1, "p99 ms")

Measure = Callable[[Run], Figures]


class Load(NamedTuple):
    path: str = "/"
    is_bare: bool = True
    connection: str = "keep-alive"
    body_size: int = 0
    certificate: str | None = None
    seconds: int = 3
    granian_threads: int = 1  # This is the number with which granian is quickest.


def _command(peer: str, port: int, load: Load) -> list[object]:
    wsgi = "benchmarks.apps.bare:wsgi" if load.is_bare else "benchmarks.apps.shop:app"
    if peer == "uvicorn":
        app = "benchmarks.apps.bare:asgi" if load.is_bare else "benchmarks.apps.shop_async:app"
        words = ["uvicorn", app, "--port", port, "--loop", "uvloop", "--http", "httptools"]
        words += ["--no-access-log", "--no-proxy-headers", "--timeout-keep-alive", 30]
        tls = ["--ssl-certfile", load.certificate]
    elif peer == "granian":
        words = ["granian", wsgi, "--port", port, "--interface", "wsgi", "--http", 1, "--no-ws"]
        words += ["--blocking-threads", load.granian_threads, "--backlog", 2048]
        tls = ["--ssl-certificate", load.certificate, "--ssl-keyfile", load.certificate]
    else:
        worker = "vthreads.gunicorn.Worker" if peer == "vthreads" else peer
        words = ["gunicorn", wsgi, "-b", f"127.0.0.1:{port}", "-k", worker, "--keep-alive", 30]
        words += ["--worker-connections", 4000]
        tls = ["--certfile", load.certificate]
    return [sys.executable, "-m", *words, *(tls if load.certificate else [])]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def _serving(peer: str, load: Load, **variables: str) -> Iterator[tuple[str, list[psutil.Process]]]:
    """Give the URL and the processes of a server, once it has answered correctly."""
    port = _free_port()
    url = f"{'https' if load.certificate else 'http'}://127.0.0.1:{port}{load.path}"
    with _server([*map(str, _command(peer, port, load))], "", **variables) as server:
        assert _until(lambda: _is_listening(port) or server.poll() is not None)
        body = bytes(load.body_size) or None
        with urllib.request.urlopen(url, body, 60, context=ssl._create_unverified_context()) as got:
            answer = got.read()
        assert b"ok" in answer or len(answer) == 1_000_000, answer
        master = psutil.Process(server.pid)
        processes = [master, *master.children(recursive=True)]
        try:
            yield url, processes
        finally:
            for process in processes:
                process.kill()


def _wrk(run: Run, url: str, load: Load, seconds: int) -> tuple[float, float, float]:
    """Return the number of requests, the seconds that they took, and their p99 in milliseconds."""
    command = ["wrk", "-t1", f"-c{run.size(500, 5)}", f"-d{seconds}s", "--timeout", "60s"]
    command += ["-s", str(SCRIPT), url, load.connection, str(load.body_size)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
        assert wrk.stdout is not None
        if run.quick:  # It cannot be asked to run for less than a second.
            sleep(0.3)
            wrk.send_signal(signal.SIGINT)
        output = wrk.stdout.read()
    requests, elapsed, p99, failures = map(float, output.splitlines()[-1].split())
    assert not failures, output
    return requests, elapsed, p99


def _measure(run: Run, load: Load, **variables: str) -> Figures:
    with _serving(run.peer, load, **variables) as (url, processes):

        def processor_time() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        if not run.quick:
            _wrk(run, url, load, 1)  # to warm up
        before = processor_time()
        requests, seconds, p99 = _wrk(run, url, load, load.seconds)
        assert requests or run.quick, "no request was answered; the machine may be too busy"
        if os.environ.get(CPU_TIME):
            seconds = max(processor_time() - before, 0.01)
    return {"requests/s": requests / seconds, "p99 ms": p99}


def _services() -> Any:
    return importlib.import_module("tests.services").Services()


def _declare(title: str, *targets: Ahead) -> Callable[[Measure], Measure]:
    return benchmark(title, PEERS, *targets, P99, patch=False, rounds=3)


@_declare("A bare app, keep-alive", Ahead("gevent", 6), Ahead("uvicorn", 1.5))
def bare(run: Run) -> Figures:
    return _measure(run, Load())


@_declare("Flask, waiting 10 ms", Ahead("gevent", 1.8), Ahead("uvicorn", 1), Ahead("granian", 1))
def flask_waiting(run: Run) -> Figures:
    return _measure(run, Load("/wait/7", is_bare=False, granian_threads=128))


@_declare("Flask with a PostgreSQL query", Ahead("gevent", 1.4), Ahead("granian", 1))
def flask_query(run: Run) -> Figures:
    with _services() as services:
        url = f"postgresql://postgres@127.0.0.1:{services.postgres_port}/postgres"
        with importlib.import_module("psycopg").connect(url) as connection:
            connection.execute("create table items (id integer primary key, name text)")
            connection.execute("insert into items select generate_series(1, 1000), 'ok'")
        load = Load("/query/7", is_bare=False, granian_threads=2)
        return _measure(run, load, DATABASE_URL=url)


@_declare("A bare app, without keep-alive", Ahead("gevent", 1.5))
def no_keep_alive(run: Run) -> Figures:
    return _measure(run, Load(connection="close"))


@_declare("A bare app, over TLS", Ahead("gevent", 1.5))
def tls(run: Run) -> Figures:
    with _services() as services:
        return _measure(run, Load(certificate=services.tls.server, seconds=6))


@_declare("A bare app, a 10 KB POST", Ahead("gevent", 1.5))
def post(run: Run) -> Figures:
    return _measure(run, Load(body_size=10_000))


@_declare("A bare app, a 1 MB answer", Ahead("gevent", 1.5))
def large_answer(run: Run) -> Figures:
    return _measure(run, Load("/large"))


@benchmark(
    "Flask on two carriers, by the processor time of the busier",
    ["vthreads"],
    Above(1.6),
    patch=False,
    free_threaded=True,
    rounds=3,
)
def flask_on_two_carriers(run: Run) -> Figures:
    """On two cores wrk takes a part of one, so elapsed time cannot show what two carriers give."""
    load = Load("/now/7", is_bare=False)

    def rates(carriers: int) -> tuple[float, float]:
        with _serving("vthreads", load, VTHREADS_PARALLELISM=str(carriers)) as (url, processes):

            def times() -> dict[int, float]:
                return {id_: user + system for id_, user, system in processes[-1].threads()}

            _wrk(run, url, load, 1)
            before = times()
            requests, elapsed, _ = _wrk(run, url, load, 3)
            busiest = max(seconds - before.get(id_, 0) for id_, seconds in times().items())
        return max(requests, 1) / max(busiest, 0.01), max(requests, 1) / elapsed

    one, two = rates(1), rates(2)
    return {"speed-up": two[0] / one[0], "elapsed time's speed-up": two[1] / one[1]}
