"""The real `gunicorn` command, with apps that know nothing of vthreads."""

import contextlib
import http.client
import json
import os
import random
import shutil
import signal
import socket
import ssl
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.services import Process, dump, free_port, listening
from tests.support import PATIENCE, environment, until
from vthreads._diagnostics import address

APPS = Path(__file__).with_name("apps")
HOOKS = """
def post_worker_init(worker):
    worker.log.info("Ready to serve")
"""
OWN_PATCH = """
import vthreads

def post_fork(server, worker):
    vthreads.patch_all(threads=False)
"""


class Gunicorn(Process):
    def __init__(self, folder, options, app, variables, settings="", **how):
        self.folder, self.port, self.clients = folder, free_port(), contextlib.ExitStack()
        shutil.copy(APPS / f"{app}_app.py", folder)
        (folder / "gunicorn.conf.py").write_text(HOOKS + settings)
        command = [sys.executable, "-m", "gunicorn", "-k", "vthreads.gunicorn.Worker"]
        command += ["-b", f"127.0.0.1:{self.port}", "--keep-alive", 60, *options, f"{app}_app:app"]
        # gunicorn puts its control socket in one of these.
        homes = {"HOME": folder, "XDG_RUNTIME_DIR": folder}
        env = environment(**homes, **variables)
        super().__init__(command, folder / "log", cwd=folder, env=env, **how)

    def connect(self, context=None):
        if context is None:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE)
        else:
            connection = http.client.HTTPSConnection(
                "127.0.0.1", self.port, timeout=PATIENCE, context=context
            )
        connection.connect()
        connection.auto_open = False  # or a closed connection would be opened again unseen
        return self.clients.enter_context(contextlib.closing(connection))

    def send(self, path, body=None, context=None):
        connection = self.connect(context)
        connection.request("GET" if body is None else "POST", path, body)
        return connection

    def begin(self, view, name):
        """Send a request, and wait until its view is running."""
        connection = self.send(f"/{view}/{name}")
        self.until((self.folder / f"{name.partition('?')[0]}.began").exists)
        return connection

    def release(self, name):
        (self.folder / f"{name}.released").touch()

    def about(self):
        with contextlib.closing(self.connect()) as connection:
            return about(connection)


def answer(connection):
    response = connection.getresponse()
    assert response.status == 200
    return response.read().decode()


def about(connection):
    connection.request("GET", "/")
    return json.loads(answer(connection))


def is_closed(connection):
    return connection.sock.recv(1) == b""


@pytest.fixture
def serve(package, tmp_path):
    package("gunicorn")
    with contextlib.ExitStack() as stack:

        def start(*options, app="flask", settings="", **variables):
            package("django" if app == "django" else "flask")
            server = stack.enter_context(Gunicorn(tmp_path, options, app, variables, settings))
            stack.enter_context(server.clients)
            server.until_logged("Ready to serve")
            return server

        yield start


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--preload"], marks=pytest.mark.slow)], ids=["plain", "preload"]
)
def test_flask_requests_overlap_each_on_its_own_thread(serve, options):
    server = serve(*options, CROWD=300)
    connections = [server.send(f"/meet/{n}", b"." * n) for n in range(300)]
    assert [answer(each) for each in connections] == [f"{n} /meet/{n} {n}" for n in range(300)]
    facts = server.about()
    assert facts["virtual"]
    assert facts["imported_in"] == (server.pid if options else facts["pid"])
    server.clients.close()
    assert server.stop() == 0
    assert "Traceback" not in server.log and "WARNING" not in server.log


@pytest.mark.slow
def test_django_keeps_connections_and_time_zones_apart(serve):
    server = serve("--preload", app="django", CROWD=100)
    connections = [server.send(f"/meet/{n}") for n in range(100)]
    assert [answer(each) for each in connections] == [f"[({n},)] True" for n in range(100)]


@pytest.mark.slow
def test_keep_alive_serves_many_requests_and_closes_only_idle_connections(serve):
    server = serve("--keep-alive", 1)
    slow, running = server.connect(), server.begin("wait", "running")
    slow.sock.sendall(b"GET / HTTP/1.1\r\nHo")
    connection = server.send("/", b"a body that the view does not read" * 1000)
    answer(connection)
    assert all(about(connection)["virtual"] for _ in range(3))
    assert is_closed(connection)
    slow.sock.sendall(b"st: a\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
    with slow.sock.makefile("rb") as stream:
        assert stream.read().count(b"200 OK") == 2
    server.release("running")
    assert answer(running) == "running"
    assert "Traceback" not in server.log


def test_large_files_bad_requests_and_failing_views(serve, tmp_path):
    server = serve("--access-logfile", "-")
    content = random.Random(1).randbytes(10_000_000)
    (tmp_path / "file").write_bytes(content)
    download = server.send("/file").getresponse()  # unread, so the worker waits to send the rest
    garbage = server.connect()
    garbage.sock.sendall(b"not HTTP\r\n\r\n")
    assert garbage.sock.recv(12) == b"HTTP/1.1 400"
    assert server.send("/fail").getresponse().status == 500
    assert download.read() == content
    server.until_logged('"GET /file HTTP/1.1" 200')
    assert server.log.count("Booting worker") == 1


def test_worker_connections_makes_the_rest_wait(serve):
    server = serve("--worker-connections", 2)
    first, second = server.connect(), server.connect()
    worker = psutil.Process(about(first)["pid"])
    third = server.send("/wait/third")
    for _ in range(50):
        about(second)
    assert len([c for c in worker.net_connections("tcp") if c.status == "ESTABLISHED"]) == 2
    first.close()
    server.release("third")
    assert answer(third) == "third"
    assert server.log.count("All 2 of --worker-connections are in use") == 1


@pytest.mark.slow
def test_running_out_of_descriptors_delays_connections_and_loses_none(serve, need):
    need(hasattr(psutil.Process, "rlimit"), "prlimit")
    server = serve()
    worker = psutil.Process(about(server.connect())["pid"])
    worker.rlimit(psutil.RLIMIT_NOFILE, (worker.num_fds() + 10,) * 2)
    connections = [server.send("/") for _ in range(15)]
    server.until_logged("Cannot accept a connection: [Errno 24]")
    for connection in connections:
        assert json.loads(answer(connection))["pid"] == worker.pid
        connection.close()


def test_tls(serve, tls):
    server = serve("--certfile", tls.server, CROWD=50)
    context = ssl.create_default_context(cafile=tls.authority)
    server.connect().sock.sendall(b"\x16\x03")  # a handshake that stalls holds up no other
    with pytest.raises(ConnectionError):
        server.send("/").getresponse()
    server.until_logged("Invalid request from ip=127.0.0.1")
    connections = [server.send(f"/meet/{n}", bytes(50_000), context) for n in range(50)]
    assert [answer(each) for each in connections] == [f"{n} /meet/{n} 50000" for n in range(50)]
    assert about(connections[0])["scheme"] == "https"
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_unix_socket_beside_a_port(serve, tmp_path, monkeypatch):
    server = serve("-b", "unix:socket")
    monkeypatch.chdir(tmp_path)  # its full path may be too long
    connection = server.connect()
    connection.close()
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect("socket")
    assert about(connection)["pid"] == server.about()["pid"]


def test_max_requests_replaces_the_worker_and_drops_nothing(serve):
    server = serve("--max-requests", 4, "--preload")
    running = server.begin("wait", "running")
    pids = [server.about()["pid"] for _ in range(3)]
    queued = server.send("/")
    server.release("running")
    assert answer(running) == "running"
    running.close()
    assert len(set(pids)) == 1
    assert json.loads(answer(queued))["pid"] not in pids


@pytest.mark.slow
def test_hup_starts_new_workers_while_the_old_ones_finish(serve):
    server = serve("--preload", "--workers", 2)
    server.until_logged("Ready to serve", 2)
    old, running = server.children(), server.begin("wait", "running")
    server.send_signal(signal.SIGHUP)
    server.until(lambda: server.about()["pid"] not in old)
    server.release("running")
    assert answer(running) == "running"
    running.close()
    server.until(lambda: not set(old) & set(server.children()))


@pytest.mark.slow
def test_reload_follows_the_source(serve, tmp_path):
    server = serve("--reload", "--reload-engine", "poll")
    source = tmp_path / "flask_app.py"
    source.write_text(source.read_text().replace('"scheme"', '"new"'))

    def reloaded():
        source.touch()  # the reloader may have taken its first look after the edit
        return server.log.count("Ready to serve") > 1

    server.until(reloaded)
    assert "new" in server.about()


def test_a_graceful_stop_answers_every_accepted_request(serve, tmp_path):
    server = serve("--worker-connections", 4, "--graceful-timeout", 60)
    idle, silent = server.send("/later/background"), server.connect()
    answer(idle)
    running = [server.begin("wait", name) for name in "ab"]
    in_backlog = server.send("/")
    server.send_signal(signal.SIGTERM)
    assert is_closed(idle)
    assert in_backlog.getresponse().headers["Connection"] == "close"
    server.until(lambda: not listening(server.port))
    assert about(silent)["virtual"]
    for name, connection in zip("ab", running, strict=True):
        server.release(name)
        assert answer(connection) == name
        connection.close()
    server.until_logged("Worker exiting")
    server.release("background")
    assert server.wait(PATIENCE) == 0
    assert (tmp_path / "after-background.began").exists()
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("number", "grace"), [(signal.SIGQUIT, 60), (signal.SIGTERM, 0)], ids=["quick", "timed out"]
)
def test_a_request_that_never_ends_cannot_keep_its_worker(serve, number, grace):
    server = serve("--graceful-timeout", grace, "--timeout", 60)
    [worker] = server.children()
    server.begin("compute", "endless")
    os.kill(worker, number)
    server.until(lambda: worker not in server.children())
    assert ("graceful timeout" in server.log) == (number == signal.SIGTERM)


@pytest.mark.parametrize(
    "kind",
    ["virtual", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("pool", "platform"))],
)
def test_the_apps_own_threads_get_only_the_graceful_timeout(serve, tmp_path, kind):
    server = serve("--graceful-timeout", 0, "--timeout", 60)
    [worker] = server.children()
    answer(server.send(f"/endless/{kind}"))
    os.kill(worker, signal.SIGTERM)
    server.until(lambda: worker not in server.children())
    assert kind == "platform" or (tmp_path / "exit.began").exists()
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_the_worker_can_be_dumped_and_removes_its_socket(serve):
    server = serve("--preload")
    [worker] = server.children()
    server.begin("wait", "running?secret")
    shown = dump(worker)
    assert shown.returncode == 0, shown.stderr
    assert '"GET /wait/running"' in shown.stdout
    assert "flask_app.py" in shown.stdout
    path = Path(address.socket_in(address.make_folder(), worker))
    assert path.exists()
    server.stop(signal.SIGQUIT)
    assert not path.exists()


@pytest.mark.slow
def test_the_users_own_settings_win(serve):
    server = serve(settings=OWN_PATCH, VTHREADS_INSPECT=0)
    assert not Path(address.socket_in(address.make_folder(), server.about()["pid"])).exists()


@pytest.mark.slow
def test_the_worker_follows_a_master_that_dies(serve):
    server = serve("--timeout", 2, "--preload")
    server.stop(signal.SIGKILL)
    until(lambda: "Worker exiting" in server.log)


@pytest.mark.slow
def test_computing_or_blocking_in_c_stops_neither_the_heartbeat_nor_other_requests(serve, tmp_path):
    server = serve("--timeout", 2, "--preload")
    [worker] = server.children()
    os.mkfifo(tmp_path / "fifo")
    stalled = server.connect()
    stalled.sock.sendall(b"GET / HT")
    pinned = server.begin("pin", "fifo")
    computing = server.begin("compute", "heavy")
    past_the_timeout = time.monotonic() + 3.2  # the master looks once a second
    while time.monotonic() < past_the_timeout:
        assert server.about()["pid"] == worker
    server.release("heavy")
    (tmp_path / "fifo").write_bytes(b"\n")
    assert (answer(computing), answer(pinned)) == ("heavy", "fifo")
    assert "WORKER TIMEOUT" not in server.log
    assert is_closed(stalled)  # which is what the timeout does limit
