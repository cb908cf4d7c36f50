"""The files and commands of docs/recipes.md, run as they stand there."""

import contextlib
import re
import sys
import urllib.request

import psutil
import pytest

from tests.services import Process, free_port, listening
from tests.support import PATIENCE, ROOT, environment, program, quiet, results

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "recipes.md").read_text()
FILES = dict(re.findall(r"(?ms)^```py\n# (\w+)\.py\n(.*?)^```", PAGE))
COMMANDS = re.findall(r"(?ms)^```sh\n(.*?)\n```", PAGE)


@pytest.fixture
def serve(tmp_path):
    """`serve(name)` starts the command of the recipe with that file, on the port `serve.port`."""
    with contextlib.ExitStack() as stack:

        def start(name, **variables):
            (tmp_path / f"{name}.py").write_text(FILES[name])
            (command,) = [each for each in COMMANDS if f" {name}" in each]
            words = [sys.executable, "-m", *command.replace("8000", str(start.port)).split()]
            process = Process(words, tmp_path / "log", cwd=tmp_path, env=environment(**variables))
            stack.enter_context(process)
            process.until(lambda: "8000" not in command or listening(start.port))
            return process

        start.port = free_port()
        yield start


def get(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/", timeout=PATIENCE) as response:
        return response.read().decode()


def test_each_recipe_has_a_test():
    assert sorted(FILES) == ["api", "chat", "jobs", "metrics", "settings"]


def test_django(package, postgres_port):
    package("django")
    source = f"""
import django.conf, django.db
from tests.clients.django_app import new_database, run
INSTALLED_APPS, DATABASES = [], {{"default": new_database()}}
{FILES["settings"]}
django.conf.settings.configure(INSTALLED_APPS=INSTALLED_APPS, DATABASES=DATABASES)
django.setup()
assert run("SELECT 1") == [(1,)] and django.db.connection.connection._vthreads_session.held is None
"""
    program(source, PGPORT=postgres_port)


def test_fastapi_runs_more_than_40_endpoints_at_once_on_few_os_threads(package, serve, monkeypatch):
    package("fastapi")
    source = FILES["api"].replace("time.sleep(1)", "crowd.wait(20)")
    monkeypatch.setitem(FILES, "api", f"{source}\nimport threading\ncrowd = threading.Barrier(200)")
    server = serve("api")
    assert results([quiet().start(get, serve.port) for _ in range(200)]) == ['"done"'] * 200
    assert psutil.Process(server.pid).num_threads() < 100


def test_dramatiq(package, serve, redis_port, tmp_path):
    package("dramatiq")
    url = f"redis://127.0.0.1:{redis_port}"
    worker = serve("jobs", REDIS_URL=url)
    send = "import jobs; [jobs.notify.send(user) for user in range(500)]"
    program(send, REDIS_URL=url, PYTHONPATH=tmp_path)
    worker.until_logged("notified", 500)
    assert max(psutil.Process(pid).num_threads() for pid in worker.children()) < 100


def test_websockets(package, serve):
    client = package("simple_websocket").Client
    serve("chat")
    sockets = [client.connect(f"ws://127.0.0.1:{serve.port}/echo") for _ in range(50)]
    for number, socket in enumerate(sockets):
        socket.send(str(number))
    assert [socket.receive(PATIENCE) for socket in sockets] == list(map(str, range(50)))
    for socket in sockets:
        socket.close()


def test_prometheus(package, serve):
    package("prometheus_client")
    serve("metrics")
    assert re.search(r'^vthreads_threads{.*state="runnable".*} [1-9]', get(serve.port), re.M)
