"""`connect`, `accept` and name look-ups."""

import contextlib
import errno
import os
import socket
import sys
import threading

import pytest

import vthreads
from tests.io.net.support import outcome, parked
from tests.support import PATIENCE, os_thread, program, results
from vthreads._io.net import connections, names

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other kernels refuse at once")


@pytest.fixture(params=["private", "shared"])
def any_listener(request, listener, keep):
    if request.param == "shared":
        keep(listener.dup())
    return listener


def test_accept_parks_until_a_client_connects(run, any_listener, keep, timeout):
    any_listener.settimeout(timeout)
    acceptor = parked(run(any_listener.accept))
    assert os.get_blocking(any_listener.fileno()) == (timeout is None)
    client = keep(socket.socket())
    client.settimeout(timeout)
    run(client.connect, any_listener.getsockname()).result(PATIENCE)
    served, address = acceptor.result(PATIENCE)
    assert address == client.getsockname()
    assert (keep(served).gettimeout(), os.get_blocking(served.fileno())) == (None, True)
    assert (client.gettimeout(), os.get_blocking(client.fileno())) == (timeout, timeout is None)


def test_each_of_many_acceptors_gets_one_client(start, any_listener, keep, timeout):
    any_listener.settimeout(timeout)
    acceptors = [start(any_listener.accept) for _ in range(12)]
    acceptors.append(vthreads.Thread.of_platform().daemon(True).start(any_listener.accept))
    clients = [keep(socket.create_connection(any_listener.getsockname())) for _ in acceptors]
    served = [keep(sock).getpeername() for sock, _ in results(acceptors)]
    assert sorted(served) == sorted(client.getsockname() for client in clients)


def test_accept_times_out_and_is_interrupted(alone, any_listener):
    acceptors = [parked(alone(any_listener.accept)) for _ in range(2)]
    for acceptor in reversed(acceptors):
        acceptor.interrupt()
        assert isinstance(outcome(acceptor), vthreads.Interrupted)
    any_listener.settimeout(0.002)
    assert repr(outcome(alone(any_listener.accept))) == "TimeoutError('timed out')"


@linux_only
def test_shutting_a_listener_down_ends_accept(run, any_listener):
    acceptor = parked(run(any_listener.accept))
    any_listener.shutdown(socket.SHUT_RDWR)
    any_listener.close()
    assert outcome(acceptor).errno == errno.EINVAL


def send_to_another_process(listener):
    near, far = socket.socketpair()
    with near, far:
        socket.send_fds(near, [b"x"], [listener.fileno()])


@pytest.mark.parametrize(
    "share",
    [
        lambda listener: listener.dup().close(),
        lambda listener: os.close(os.dup(listener.fileno())),
        lambda listener: listener.set_inheritable(True),
        send_to_another_process,
    ],
    ids=["dup", "os.dup", "inheritable", "sent"],
)
def test_a_listener_that_becomes_shared_stops_accepting_on_the_carrier(
    alone, listener, keep, share
):
    acceptor = parked(alone(listener.accept))
    assert listener.fileno() in connections.private_listeners
    share(listener)
    assert listener.fileno() not in connections.private_listeners
    client = keep(socket.create_connection(listener.getsockname()))
    assert keep(acceptor.result(PATIENCE)[0]).getpeername() == client.getsockname()


def test_losing_a_connection_to_another_acceptor_holds_up_nobody(
    alone, listener, keep, monkeypatch
):
    rival, lost = keep(listener.dup()), threading.Event()
    accept = connections._accept

    def lose_the_first(sock):
        if not lost.is_set():
            os.close(accept(rival)[0])
            lost.set()
        return accept(sock)

    monkeypatch.setattr(connections, "_accept", lose_the_first)
    acceptor = alone(listener.accept)
    keep(socket.create_connection(listener.getsockname()))
    assert lost.wait(PATIENCE)
    client = keep(alone(socket.create_connection, listener.getsockname()).result(PATIENCE))
    assert keep(acceptor.result(PATIENCE)[0]).getpeername() == client.getsockname()


def test_a_refused_connection_is_reported_and_may_be_tried_again(run, keep, timeout):
    server, client, other = (keep(socket.socket()) for _ in range(3))
    server.bind(("127.0.0.1", 0))
    address = server.getsockname()
    other.settimeout(timeout)
    assert run(other.connect_ex, address).result(PATIENCE) == errno.ECONNREFUSED
    assert isinstance(outcome(run(client.connect, address)), ConnectionRefusedError)
    if sys.platform == "linux":
        server.listen()
        assert run(client.connect_ex, address).result(PATIENCE) == 0
        assert run(client.connect_ex, address).result(PATIENCE) == errno.EISCONN


@linux_only
def test_connect_parks_while_the_peer_is_silent(run, keep):
    server = keep(socket.create_server(("127.0.0.1", 0), backlog=0))
    address = server.getsockname()
    keep(socket.create_connection(address))  # the backlog is now full, so the kernel drops requests
    patient, hasty, hasty_too = (keep(socket.socket()) for _ in range(3))
    connector = parked(run(patient.connect, address))
    assert os.get_blocking(patient.fileno())
    hasty.settimeout(0.002)
    hasty_too.settimeout(0.002)
    assert repr(outcome(run(hasty.connect, address))) == "TimeoutError('timed out')"
    assert outcome(run(hasty_too.connect_ex, address)) == errno.EWOULDBLOCK
    connector.interrupt()
    assert isinstance(outcome(connector), vthreads.Interrupted)


@linux_only
def test_connect_parks_while_a_unix_backlog_is_full(run, keep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server, first, second = (keep(socket.socket(socket.AF_UNIX)) for _ in range(3))
    server.bind("server")
    server.listen(0)
    first.connect("server")
    connector = parked(run(second.connect, "server"))
    keep(run(server.accept).result(PATIENCE)[0])
    connector.result(PATIENCE)
    assert second.getpeername() == "server"


NAMED = {
    "getaddrinfo": lambda sock, name, port: socket.getaddrinfo(host=name, port=port),
    "connect": lambda sock, name, port: sock.connect((name, port)),
    "connect_ex": lambda sock, name, port: sock.connect_ex((name.encode(), port)),
    "bind": lambda sock, name, port: sock.bind((name, 0)),
    "sendto": lambda sock, name, port: sock.sendto(b"x", (name, port)),
    "sendmsg": lambda sock, name, port: sock.sendmsg([b"x"], [], 0, (name, port)),
}


@pytest.fixture
def inbox(keep):
    sock = keep(socket.socket(type=socket.SOCK_DGRAM))
    sock.bind(("127.0.0.1", 0))
    return sock


@pytest.mark.parametrize("use", NAMED.values(), ids=NAMED)
def test_slow_look_ups_overlap(alone, keep, inbox, monkeypatch, use):
    names_used = ["slow.invalid", "1.2.3.4.5", "not:numeric"]
    together, resolve = threading.Barrier(len(names_used)), names._getaddrinfo
    resolvers = set()

    def slow_resolver(*args, **kwargs):
        resolvers.add(os_thread())
        together.wait(PATIENCE)
        return resolve("127.0.0.1", None)

    monkeypatch.setattr(names, "_getaddrinfo", slow_resolver)
    port = inbox.getsockname()[1]
    socks = [keep(socket.socket(type=socket.SOCK_DGRAM)) for _ in names_used]
    results([alone(use, *each, port) for each in zip(socks, names_used, strict=True)])
    assert len(resolvers - {alone(os_thread).result(PATIENCE)}) == len(names_used)


def test_only_names_leave_the_carrier(keep, inbox):
    def compensations(fn, *args):
        with vthreads.Scheduler(1) as scheduler:
            with contextlib.suppress(OSError):
                vthreads.Thread.of_virtual().scheduler(scheduler).start(fn, *args).result(PATIENCE)
            return scheduler._pool.counts["compensations"]

    for use in NAMED.values():
        sock = keep(socket.socket(type=socket.SOCK_DGRAM))
        assert compensations(use, sock, "127.0.0.1", inbox.getsockname()[1]) == 0
    assert compensations(keep(socket.socket()).bind, ("", 0)) == 0
    assert compensations(socket.gethostbyname, "localhost") == 1
    assert compensations(socket.gethostbyname_ex, "localhost") == 1
    assert compensations(socket.gethostbyaddr, "127.0.0.1") == 1
    assert compensations(socket.getnameinfo, ("127.0.0.1", 80), socket.NI_NUMERICHOST) == 1


def test_an_audit_hook_that_uses_the_network_misdirects_nothing():
    def body():
        import socket
        import sys

        import vthreads

        vthreads.patch_all()
        log, logged = socket.socketpair()
        inbox, sender = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
        inbox.bind(("127.0.0.1", 0))
        inbox.settimeout(20)
        sender.settimeout(20)
        sys.addaudithook(lambda event, args: event == "socket.sendto" and log.sendall(b"audit"))
        vthreads.run(sender.sendto, b"data", inbox.getsockname())
        assert (inbox.recv(16), logged.recv(16)) == (b"data", b"audit")

    program(body)
