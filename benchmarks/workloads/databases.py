"""Django on PostgreSQL under wrk: many requests that each need a connection for only a moment."""

import importlib
import re
import subprocess
import sys
import urllib.request
from time import sleep

from benchmarks.harness import Ahead, Below, Figures, Run, benchmark
from benchmarks.workloads.servers import _free_port, _server

# Each peer has the best settings that it can have, on about as many connections.
SET_UPS = {"vthreads": "app", "gevent": "pool", "gthread": "persistent"}
PEERS = ["vthreads", "gthread:32 threads", "gevent"]
TARGETS = Below(20, "connections"), Below(0, "errors")
TABLE = "CREATE TABLE product AS SELECT n AS id, md5(n::text) AS name FROM generate_series(1, 99) n"
CLIENTS = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"


def _under_wrk(run: Run, target: str, clients: int, seconds: int, unit: str) -> Figures:
    services = importlib.import_module("tests.services").Services()
    url = f"http://{(address := f'127.0.0.1:{_free_port()}')}/"
    worker = "vthreads.gunicorn.Worker" if run.peer == "vthreads" else run.peer
    command = [sys.executable, "-m", "gunicorn", "-k", worker, "-b", address]
    command += ["--worker-connections", "4000", "--keep-alive", "30"]
    command += ["--threads", run.variant.split()[0]] if run.variant else []
    with services:
        port = str(services.postgres_port)
        psycopg = importlib.import_module("psycopg")
        database = services.enter_context(
            psycopg.connect(host="127.0.0.1", port=port, user="postgres", autocommit=True)
        )
        database.execute(TABLE)
        command.append("benchmarks.apps.django_site:app")
        services.enter_context(
            _server(command, "Booting worker", PGPORT=port, SET_UP=SET_UPS[run.peer])
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert len(opener.open(f"{url}page", timeout=60).read()) == 32
        load = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout", "60s", url + target]
        peak = 0
        with subprocess.Popen(load, stdout=subprocess.PIPE, text=True) as wrk:
            while wrk.poll() is None:
                peak = max(peak, *database.execute(CLIENTS).fetchone())
                sleep(0.1)
            output = wrk.communicate()[0]
    failures = " ".join(re.findall(r"(?:Socket errors|3xx responses):(.*)", output))
    return {
        unit: int(re.findall(r"(\d+) requests in", output)[0]) / seconds,
        "connections": peak,
        "errors": sum(map(int, re.findall(r"\d+", failures))),
    }


@benchmark(
    "Django, 500 clients on a view that queries and then waits 0.1 s",
    PEERS,
    Ahead(PEERS[1], 3),
    *TARGETS,
    patch=False,
    rounds=3,
)
def django_view(run: Run) -> Figures:
    return _under_wrk(run, "page", run.size(500, 10), run.size(6, 1), "requests/s")


@benchmark(
    "Django, 1,000 event streams that query each second",
    PEERS,
    *TARGETS,
    patch=False,
    rounds=1,
)
def django_streams(run: Run) -> Figures:
    """A stream lasts 2 s, so a client can finish four in the 9 s: at most 444 a second in all."""
    clients, seconds, pause = run.size((1000, 9, 1), (10, 1, 0.1))
    return _under_wrk(run, f"events?pause={pause}", clients, seconds, "streams/s")
