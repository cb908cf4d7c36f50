"""examples/service, started by its own command, with a real PostgreSQL."""

import contextlib
import os
import re
import shutil
import signal
import sys

import pytest
import requests

import vthreads
from tests.services import Process, free_port, listening
from tests.support import PATIENCE, ROOT, environment, results, until

pytestmark = pytest.mark.slow

PACKAGES = "flask gunicorn psycopg_pool opentelemetry.sdk opentelemetry.instrumentation.flask"
WAITING_BACKENDS = "SELECT pid FROM pg_locks WHERE NOT granted"
PAGE = {"name": "kettle", "offers": {"acme": 1100, "globex": 1150}, "missing": ["initech"]}


@pytest.fixture
def serve(package, tmp_path):
    for name in PACKAGES.split():
        package(name)

    @contextlib.contextmanager
    def serving(database_url):
        port = free_port()
        variables = environment(
            PORT=port, PYTHON=sys.executable, DATABASE_URL=database_url, DEADLINE=3
        )
        command = [ROOT / "examples" / "service" / "run"]
        with Process(command, tmp_path / "log", env=variables) as server, requests.Session() as web:
            web.trust_env = False
            server.until(lambda: listening(port))
            server.until_logged("Booting worker")
            server.get = lambda path: web.get(f"http://127.0.0.1:{port}{path}", timeout=PATIENCE)
            try:
                yield server
            finally:  # Once gunicorn has ended, a temporary database is removed.
                os.kill(
                    int(re.search(r"Listening at: \S+ \((\d+)\)", server.log)[1]), signal.SIGINT
                )
                server.wait(PATIENCE)

    return serving


def test_one_command_serves_a_page_whose_spans_form_one_tree(serve, need):
    need(shutil.which("pg_virtualenv"), "pg_virtualenv")
    with serve("") as server:
        assert server.get("/products/1").json() == PAGE
        server.until_logged("GET /products/")
        spans = re.findall(r"span trace=(\w+) id=(\w+) parent=(\w+) +\d+ ms (.*)", server.log)
        assert server.get("/products/99").status_code == 404
    assert len({trace for trace, *_ in spans}) == 1
    (root,) = (span for _, span, _, name in spans if name.startswith("GET /products/"))
    children = {name for _, _, parent, name in spans if parent == root}
    assert children == {"find product", "ask acme", "ask globex", "ask initech"}


def test_a_stuck_query_meets_the_deadline_and_the_service_recovers(serve, package, postgres_port):
    url = f"postgresql://postgres@127.0.0.1:{postgres_port}/postgres"
    with serve(url) as server:
        assert server.get("/products/99").status_code == 404
        with package("psycopg").connect(url) as rival:
            rival.execute("LOCK TABLE example_products")
            assert server.get("/products/1").status_code == 504
        assert server.get("/products/1").json() == PAGE


def test_requests_that_run_out_of_time_in_the_queue_cost_no_connection(
    serve, package, postgres_port
):
    url = f"postgresql://postgres@127.0.0.1:{postgres_port}/postgres"
    with serve(url) as server:
        assert server.get("/products/99").status_code == 404
        with package("psycopg").connect(url) as rival, contextlib.ExitStack() as stall:
            rival.execute("LOCK TABLE example_products")
            crowd = [vthreads.spawn(server.get, "/products/1") for _ in range(30)]
            until(lambda: rival.execute(WAITING_BACKENDS).rowcount == 10)
            for (pid,) in rival.execute(WAITING_BACKENDS).fetchall():
                os.kill(pid, signal.SIGSTOP)  # It ignores a cancel, so its connection stays busy.
                stall.callback(os.kill, pid, signal.SIGCONT)
            assert {response.status_code for response in results(crowd)} == {504}
        assert server.get("/products/1").json() == PAGE
