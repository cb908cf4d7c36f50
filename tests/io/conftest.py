import contextlib
import socket
import ssl

import pytest
import trustme

import vthreads
from tests.support import PATIENCE, quiet
from vthreads._os import poller


@pytest.fixture(params=["virtual", "portable", "platform"])
def run(request, monkeypatch):
    """Starts threads that wait in the runtime: on one carrier with either poller, or OS threads."""
    if request.param == "platform":
        return start_bounded_platform_thread
    if request.param == "portable":
        monkeypatch.setattr(poller, "new_poller", poller.SelectorPoller)
    return request.getfixturevalue("alone")


def start_bounded_platform_thread(fn, *args):
    def call():
        with vthreads.timeout(2 * PATIENCE):  # without which it would just block in C
            return fn(*args)

    return quiet(vthreads.Thread.of_platform()).start(call)


@pytest.fixture(params=[None, PATIENCE], ids=["blocking", "timeout"])
def timeout(request):
    return request.param


@pytest.fixture
def keep():
    """`keep(thing)` closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def pair(keep):
    return tuple(map(keep, socket.socketpair()))


@pytest.fixture
def listener(keep):
    return keep(socket.create_server(("127.0.0.1", 0), backlog=256))


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def certificate(authority):
    return authority.issue_cert("localhost")


@pytest.fixture
def contexts(authority, certificate):
    """A client's and a server's."""
    client, server = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    authority.configure_trust(client)
    certificate.configure_cert(server)
    server.num_tickets = 0  # or a client would have something to read before any data
    return client, server
