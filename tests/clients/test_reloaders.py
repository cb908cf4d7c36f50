"""`vthreads run` with the real reloaders. Django's is in `test_django.py`."""

import sys
import urllib.request

import pytest

from tests.services import Process, free_port, listening
from tests.support import PATIENCE, environment

APP = """
import fastapi, flask, vthreads

wsgi, asgi = flask.Flask(__name__), fastapi.FastAPI()

@wsgi.get("/")
@asgi.get("/")
def index():
    return {"virtual": vthreads.is_virtual()}
"""


@pytest.mark.slow
@pytest.mark.parametrize("words", ["flask --app app:wsgi run", "uvicorn app:asgi"])
def test_the_server_that_a_reloader_starts_is_patched(package, words, tmp_path):
    package("fastapi")
    (tmp_path / "app.py").write_text(APP)
    port, opener = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [sys.executable, "-m", "vthreads", "run", *words.split(), "--reload", "--port", port]
    with Process(command, tmp_path / "log", cwd=tmp_path, env=environment()) as server:
        server.until(lambda: listening(port))
        with opener.open(f"http://127.0.0.1:{port}/", timeout=PATIENCE) as response:
            assert response.read().strip() == b'{"virtual":true}'
