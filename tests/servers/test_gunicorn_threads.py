"""What the worker's reused threads keep and forget, its limits, and the less usual protocols."""

import http.client
import json
import signal
import socket
import ssl
import subprocess
import sys
import time

import psutil
import pytest

from tests.servers.test_gunicorn import about, answer, serve  # noqa: F401
from tests.support import PATIENCE, ROOT, environment

# ruff: noqa: F811

OWN_RESPONSE = """
from gunicorn.http import wsgi

class Response(wsgi.Response):
    def default_headers(self):
        return [*super().default_headers(), f"X-Query: {self.req.query}\\r\\n"]

wsgi.Response = Response
"""


@pytest.fixture
def serve_threads(serve, package):
    package("flask_sock")
    return lambda *options, **variables: serve(*options, app="threads", **variables)


def test_a_thread_is_reused_but_forgets_context_variables_deadlines_and_interrupts(serve_threads):
    server = serve_threads(VTHREADS_PARALLELISM=1)
    found = [json.loads(answer(server.send("/litter"))) for _ in range(30)]
    assert {each["user"] for each in found} == {None}
    assert max(each["requests"] for each in found) > 5
    assert answer(server.send("/name/a%1B?secret")) == "GET /name/a%1B"
    assert answer(server.send("/name/b?secret", iter([b"chunked"]))) == "POST /name/b"


@pytest.mark.slow
def test_djangos_cache_keeps_its_connections_between_requests(serve, package, redis_port):
    server = serve(app="django", CROWD=1, REDIS_PORT=redis_port, VTHREADS_PARALLELISM=1)
    with package("redis").Redis("127.0.0.1", redis_port) as redis:
        before = redis.info()["total_connections_received"]
        assert [answer(server.send("/count")) for _ in range(100)] == [f"{n}" for n in range(100)]
        assert redis.info()["total_connections_received"] - before < 10


@pytest.mark.slow
def test_an_idle_connection_has_no_thread_and_takes_little_memory(serve):
    server = serve()
    for _ in range(100):
        worker = psutil.Process(server.about()["pid"])
    before = worker.memory_info().rss
    for _ in range(500):
        about(server.connect())
    assert worker.memory_info().rss - before < 500 * 10_000
    assert server.about()["threads"] < 20


@pytest.mark.slow
def test_a_request_that_does_not_begin_its_answer_in_time_gets_504(serve_threads, tmp_path):
    server = serve_threads("--access-logfile", "-", VTHREADS_REQUEST_TIMEOUT=1)
    ways = "waiting", "computing", "swallowing", "streaming"
    connections, begun = [server.send(f"/stuck/{how}") for how in ways], server.send("/begun/1.5")
    for connection in connections:
        response = connection.getresponse()
        assert (response.status, response.headers["X-Stale"]) == (504, None)
    assert len(list(tmp_path.glob("*.unwound"))) == 3
    assert answer(begun) == "early, late"
    server.until_logged('"GET /stuck/computing HTTP/1.1" 504')
    assert "Request timed out after 1 s: GET /stuck/waiting" in server.log


@pytest.mark.slow
def test_a_response_class_of_the_users_own_is_used(serve):
    connection = serve(settings=OWN_RESPONSE).connect()
    for number in "1", "2":
        connection.request("GET", f"/?{number}")
        response = connection.getresponse()
        assert response.read() and response.headers["X-Query"] == number


def run_gunicorn(*words, **variables):
    command = [sys.executable, *words, "-b", "127.0.0.1:0", "wsgiref.simple_server:demo_app"]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env=environment(**variables)
    )


def test_the_short_name_finds_the_worker_and_a_bad_timeout_stops_it(package, tmp_path):
    package("gunicorn")
    (tmp_path / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(ROOT)!r})")
    result = run_gunicorn(
        *("-m", "gunicorn", "-k", "vthreads"),
        PYTHONPATH=f"{ROOT}:{tmp_path}",
        VTHREADS_REQUEST_TIMEOUT="soon",
        HOME=tmp_path,
    )
    assert result.returncode == 1
    assert "VTHREADS_REQUEST_TIMEOUT is 'soon'; set it to a number" in result.stderr


@pytest.mark.slow
def test_no_error_page_follows_an_answer_that_has_begun(serve_threads):
    with pytest.raises(http.client.IncompleteRead) as failure:
        answer(serve_threads().send("/interrupted"))
    assert failure.value.partial == b"begun"


@pytest.mark.slow
def test_wsgi_errors_follows_a_log_that_is_reopened(serve_threads, tmp_path):
    server = serve_threads("--error-logfile", "log")
    answer(server.send("/errors"))
    (tmp_path / "log").rename(tmp_path / "old")
    (tmp_path / "log").touch()
    server.send_signal(signal.SIGUSR1)
    server.until(lambda: answer(server.send("/errors")) and "from the app" in server.log)


@pytest.mark.slow
def test_statsd_hears_of_each_request(serve):
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        statsd.settimeout(PATIENCE)
        serve("--statsd-host", f"127.0.0.1:{statsd.getsockname()[1]}").about()
        while b"gunicorn.request.status.200:1" not in statsd.recv(1000):
            pass


@pytest.mark.slow
def test_a_proxy_header_holds_for_the_whole_connection(serve):
    connection = serve(settings="proxy_protocol = True").connect()
    connection.sock.sendall(b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n")
    assert [about(connection)["address"] for _ in range(3)] == ["192.0.2.1"] * 3


@pytest.mark.slow
def test_pipelined_requests_over_tls_are_all_answered(serve, tls):
    server = serve("--certfile", tls.server)
    connection = server.connect(ssl.create_default_context(cafile=tls.authority))
    request = b"GET / HTTP/1.1\r\nHost: a\r\nX: %s\r\n\r\n" % (b"a" * 992)  # 8 fill one read.
    assert len(request) == 1024
    connection.sock.sendall(request * 40 + b"GET / HTTP/1.0\r\n\r\n")
    with connection.sock.makefile("rb") as stream:
        assert stream.read().count(b"200 OK") == 41


@pytest.mark.slow
def test_a_websocket_outlasts_the_request_timeout(serve_threads, package):
    server = serve_threads(VTHREADS_REQUEST_TIMEOUT=0.1)
    client = package("simple_websocket").Client.connect(f"ws://127.0.0.1:{server.port}/echo")
    try:
        for word in "before", "after":
            client.send(word)
            assert client.receive(PATIENCE) == word
            time.sleep(0.2)
    finally:
        client.close()


@pytest.mark.slow
@pytest.mark.parametrize("is_secure", [True, False], ids=["TLS", "cleartext"])
def test_http2_streams_are_kept_apart_and_limited(serve_threads, package, need, tls, is_secure):
    package("h2")
    need(package("gunicorn").version_info >= (26, 2), "gunicorn 26.2")
    options = ["--certfile", tls.server] if is_secure else ["--http2-cleartext", "both"]
    server = serve_threads("--http-protocols", "h2,h1", *options, VTHREADS_REQUEST_TIMEOUT=1)
    url = f"{'https' if is_secure else 'http'}://127.0.0.1:{server.port}"
    context = ssl.create_default_context(cafile=tls.authority)
    httpx = package("httpx")
    with httpx.Client(base_url=url, http1=False, http2=True, verify=context, trust_env=False) as h2:
        assert [h2.get("/litter").json()["user"] for _ in range(3)] == [None] * 3
        assert h2.get("/stuck/waiting", timeout=PATIENCE).status_code == 504
        response = h2.get("/name/a?secret")
        assert (response.http_version, response.text) == ("HTTP/2", "GET /name/a")
    context = ssl.create_default_context(cafile=tls.authority) if is_secure else None
    assert answer(server.send("/name/b", b"body", context)) == "POST /name/b"
