"""`vthreads.django`, on a real PostgreSQL."""

import json
import subprocess
import sys
import urllib.request
import uuid
from pathlib import Path

import pytest

from tests.services import Process, free_port, listening
from tests.support import PATIENCE, ROOT, environment, quiet, results

PROJECT = Path(__file__).with_name("django_app") / "project"


@pytest.fixture
def python(package, postgres_port):
    package("django")

    def run(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            **{"cwd": ROOT, "env": environment(PGPORT=postgres_port), "timeout": 170, **options},
        )
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
        return done

    return run


@pytest.mark.timeout(180)
def test_the_checks_that_need_django_set_up(python):
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/clients/django_app/checks.py")


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.parametrize(("mode", "seed"), [("virtual", 1), ("virtual", 2), ("shared", 3)])
def test_a_random_program_sees_what_it_does_in_plain_django(python, mode, seed):
    ours, plain = (
        python("-m", "tests.clients.django_app.mix", each, seed, 10) for each in (mode, "plain")
    )
    assert json.loads(ours.stdout) == json.loads(plain.stdout)
    assert not ours.stderr


@pytest.fixture
def server(package, postgres_port):
    with package("psycopg").connect(
        host="127.0.0.1", port=postgres_port, user="postgres", autocommit=True
    ) as connection:
        yield connection


@pytest.fixture
def project(server, postgres_port):
    """The environment of the project, with a new database."""
    name = f"d{uuid.uuid4().hex}"
    server.execute(f"CREATE DATABASE {name}")
    variables = {"DJANGO_SETTINGS_MODULE": "settings", "DATABASE": name, "APP": "vthreads.django"}
    return environment(PGPORT=postgres_port, PYTHONPATH=f"{ROOT}:{PROJECT}", **variables)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "app"),
    [
        ("django test suite --noinput", "vthreads.django"),
        ("django test suite --noinput --parallel 2", "vthreads.django"),
        ("vthreads run -m django test suite --noinput", "vthreads.django"),
        ("pytest", ""),
        ("pytest -k each_run", ""),
        ("pytest -k each_run --vthreads", ""),
        ("pytest -k each_run", "vthreads.django"),
        ("pytest --vthreads", "vthreads.django"),
    ],
)
def test_a_test_runner_passes_and_drops_its_database(python, project, server, words, app, tmp_path):
    (tmp_path / "suite.py").write_text((PROJECT / "suite.py").read_text())
    words = words.replace("pytest", "pytest suite.py -p pytest_vthreads -p pytest_django.plugin")
    variables = {**project, "APP": app, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = python("-m", *words.split(), cwd=tmp_path, env=variables)
    assert "PytestWarning" not in done.stdout and "Traceback" not in done.stderr
    left = "SELECT datname FROM pg_database WHERE starts_with(datname, %s)"
    assert not server.execute(left, [f"test_{project['DATABASE']}"]).fetchall()


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "vthreads run django-admin runserver {address}",
        "gunicorn -k vthreads.gunicorn.Worker -b {address} --preload"
        " django.core.wsgi:get_wsgi_application()",
    ],
    ids=["runserver", "gunicorn"],
)
def test_requests_share_the_pool_and_get_clean_connections(project, words, tmp_path):
    port = free_port()
    command = [sys.executable, "-m", *words.format(address=f"127.0.0.1:{port}").split()]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get():
        with opener.open(f"http://127.0.0.1:{port}/", timeout=2 * PATIENCE) as response:
            return response.read()

    with Process(command, tmp_path / "log", cwd=tmp_path, env=project) as web:
        web.until(lambda: listening(port))
        for _ in range(2):
            assert results([quiet().start(get) for _ in range(30)]) == [b"None True"] * 30
        assert "INSTALLED_APPS" not in web.log


@pytest.mark.slow
def test_celery_tasks_share_the_pool_and_get_clean_connections(
    package, project, redis_port, tmp_path
):
    url = f"redis://127.0.0.1:{redis_port}"
    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        "views",
        "worker",
        "--pool",
        "custom",
        "-c",
        30,
    ]
    variables = {**project, "REDIS_URL": url}
    variables["CELERY_CUSTOM_WORKER_POOL"] = "vthreads.celery:TaskPool"
    with (
        Process([*command, "--without-mingle"], tmp_path / "log", cwd=tmp_path, env=variables),
        package("celery").Celery(broker=url, backend=url, fixups=[]) as app,
    ):
        sent = [app.send_task("meet") for _ in range(60)]
        assert [result.get(2 * PATIENCE) for result in sent] == ["None True"] * 60
