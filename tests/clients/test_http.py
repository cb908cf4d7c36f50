"""requests, httpx and Flask. No request is answered until all have arrived, on one carrier."""

import random
import ssl
import sys
import threading
import urllib.request
from pathlib import Path

import pytest

import vthreads
from tests.services import Process, free_port
from tests.support import PATIENCE, environment, results

CROWD = 200
BODIES = [random.Random(n).randbytes(20_000) for n in range(CROWD)]  # two TLS records each


@pytest.fixture
def url(tls, tmp_path):
    port = free_port()
    script = Path(__file__).with_name("meeting_server.py")
    command = [sys.executable, script, port, tls.server, CROWD]
    with Process(command, tmp_path / "log", env=environment()) as server:
        server.until_logged("ready")
        yield f"https://127.0.0.1:{port}/"


def assert_echoed(alone, post):
    responses = results([alone(post, body) for body in BODIES])
    assert [response.content[::-1] for response in responses] == BODIES


def test_requests_shares_a_session_over_tls(package, alone, url, tls):
    requests = package("requests")
    with requests.Session() as session:
        session.trust_env, session.verify = False, tls.authority
        session.mount("https://", requests.adapters.HTTPAdapter(pool_maxsize=CROWD))
        for _ in range(2):  # the second round reuses each connection from some other thread
            assert_echoed(alone, lambda body: session.post(url, body, timeout=PATIENCE))


@pytest.mark.slow
def test_httpx_shares_a_client_over_tls(package, alone, url, tls):
    httpx = package("httpx")
    with httpx.Client(
        verify=ssl.create_default_context(cafile=tls.authority),
        limits=httpx.Limits(max_connections=CROWD, max_keepalive_connections=CROWD),
        timeout=PATIENCE,
        trust_env=False,
    ) as client:
        assert_echoed(alone, lambda body: client.post(url, content=body))


def test_flask_keeps_each_request_its_own_context(package, alone):
    flask, serving = package("flask"), package("werkzeug.serving")
    app, everybody = flask.Flask(__name__), threading.Barrier(CROWD)

    @app.get("/<int:number>")
    def meet(number):
        flask.g.number = number
        everybody.wait(PATIENCE)
        return f"{flask.g.number} {flask.request.path} {vthreads.is_virtual()}"

    server = serving.make_server("127.0.0.1", 0, app, threaded=True)
    server.socket.listen(CROWD)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(number):
        with opener.open(f"http://127.0.0.1:{server.port}/{number}", timeout=PATIENCE) as response:
            return response.read().decode()

    alone(server.serve_forever, 0.01)
    try:
        answers = results([alone(get, number) for number in range(CROWD)])
    finally:
        server.shutdown()
    assert answers == [f"{number} /{number} True" for number in range(CROWD)]
