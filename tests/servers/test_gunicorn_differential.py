"""The worker beside gunicorn's gthread: the same bytes give the same `environ`, answer and logs.

`STREAMS=100000 pytest -m "" --timeout 0 tests/servers/test_gunicorn_differential.py` runs longer.
"""

import contextlib
import os
import re
import socket
import sys
import tempfile

import pytest

from tests.servers.gunicorn_requests import stream
from tests.servers.test_gunicorn import Gunicorn
from tests.support import PATIENCE

STREAMS = int(os.environ.get("STREAMS", 300))
LOGGED = """
import sys

accesslog = "notes"
access_log_format = '%(h)s %(u)s "%(r)s" %(s)s %(B)s %(U)s %(q)s %({cookie}i)s %({x-empty}o)s'
proxy_protocol = True
forwarded_allow_ips = "192.0.2.1"

def post_request(worker, req, environ, resp):
    facts = req.method, req.uri, req.path, req.query, req.fragment, req.version, req.scheme
    facts += req.headers, req.trailers, req.req_number, req.proxy_protocol_info, req.peer_addr[:1]
    sys.modules["mirror_app"].note(*facts, resp and (resp.status, resp.headers, resp.sent))
"""
STRICT = """
limit_request_line = 94
limit_request_fields = 6
limit_request_field_size = 60
header_map = "refuse"
secure_scheme_headers = {"X-TIGHT": "a", "X-FORWARDED-SSL": "on"}
"""
LAX = """
limit_request_line = limit_request_field_size = 0
header_map = "dangerous"
casefold_http_method = permit_unconventional_http_method = True
permit_unconventional_http_version = permit_obsolete_folding = strip_header_spaces = True
sendfile = False
"""
HOOKED = """
def pre_request(worker, req):
    req.headers.append(("X-ADDED", req.path))
"""


def pieces_socket():
    """Each read of such a socket gets one piece, so both servers see the same splits."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Mirror(Gunicorn):
    def __init__(self, folder, worker, settings):
        folder.mkdir()
        (folder / "notes").touch()
        self.notes = (folder / "notes").open("rb")
        short = tempfile.TemporaryDirectory()  # pytest's folder may have too long a path.
        with socket.create_server(("127.0.0.1", 0)) as tcp, pieces_socket() as unix:
            unix.bind(f"{short.name}/socket")
            unix.listen()
            fds = tcp.fileno(), unix.fileno()
            options = ["-k", worker, *(f"--bind=fd://{fd}" for fd in fds)]
            super().__init__(folder, options, "mirror", {}, settings, pass_fds=fds)
            self.port, self.pieces_address = tcp.getsockname()[1], unix.getsockname()
        self.clients.enter_context(self.notes)
        self.clients.enter_context(short)

    def exchange(self, pieces):
        """Return what the client got, and the lines that the app and the logs wrote."""
        answer = re.sub(rb"Date: \w+, [\w :]+ GMT", b"Date: now", self._send(pieces))
        self._send([])  # gthread may close before its hook has run, but it has only one thread.
        return answer, self.notes.read().splitlines()

    def _send(self, pieces):
        if len(pieces) == 1:
            client = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        else:
            client = pieces_socket()
            client.settimeout(PATIENCE)
            client.connect(self.pieces_address)
        received = b""
        with client:
            with contextlib.suppress(OSError):  # It may have refused the first piece already.
                for piece in pieces:
                    client.sendall(piece)
                client.shutdown(socket.SHUT_WR)
            if client.family == socket.AF_UNIX:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            while True:
                with contextlib.suppress(ConnectionResetError):
                    data, sender, *_ = client.recvmsg(1 << 17, 64)
                    if not (data or sender):  # An empty piece has a sender, and the end has none.
                        return received
                    received += data


@pytest.mark.skipif(sys.platform != "linux", reason="it needs SOCK_SEQPACKET")
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("", id="default"),
        pytest.param(LOGGED, id="logged"),
        pytest.param(STRICT, id="strict", marks=pytest.mark.slow),
        pytest.param(LAX, id="lax", marks=pytest.mark.slow),
        pytest.param(HOOKED, id="hooked", marks=pytest.mark.slow),
    ],
)
def test_the_app_and_the_client_see_what_they_would_under_gthread(package, tmp_path, settings):
    package("gunicorn")
    package("gunicorn_h1c")
    with (
        Mirror(tmp_path / "ours", "vthreads.gunicorn.Worker", settings) as ours,
        Mirror(tmp_path / "theirs", "gthread", settings) as theirs,
        ours.clients,
        theirs.clients,
    ):
        ours.until_logged("Ready to serve")
        theirs.until_logged("Ready to serve")
        short_ways, statuses = 0, set()
        for seed in range(STREAMS):
            pieces = stream(f"{settings}{seed}")
            answer, notes = ours.exchange(pieces)
            common = [line for line in notes if b"the short way" not in line]
            assert (answer, common) == theirs.exchange(pieces), (seed, pieces)
            short_ways += len(notes) - len(common)
            statuses.update(re.findall(rb"HTTP/1.1 (\d+)", answer))
    assert statuses >= {b"200", b"400", b"500"}
    assert not short_ways if settings is HOOKED else short_ways > STREAMS / 10
    print(f"{short_ways} requests took the short way")
