"""TLS sockets."""

import os
import socket
import ssl
import threading

import pytest
from cryptography.hazmat.primitives import serialization

import vthreads
from tests.io.net.support import BULK, outcome, parked, read_exactly
from tests.support import PATIENCE, os_thread, program, results


def saw_the_end(reader):
    """OpenSSL answers an abrupt end with an alert, and newer Pythons report failing to send it."""
    found = outcome(reader)
    return found == b"" or isinstance(found, BrokenPipeError)


@pytest.fixture
def wrapped(contexts, pair, keep):
    """A client and a server that have yet to shake hands."""
    (client, server), (near, far) = contexts, pair
    return (
        keep(client.wrap_socket(near, server_hostname="localhost", do_handshake_on_connect=False)),
        keep(server.wrap_socket(far, server_side=True, do_handshake_on_connect=False)),
    )


@pytest.fixture
def tls(wrapped, run):
    results([run(sock.do_handshake) for sock in wrapped])
    return wrapped


def test_each_step_of_a_connection_parks(run, contexts, listener, keep, timeout):
    client = keep(contexts[0].wrap_socket(socket.socket(), server_hostname="localhost"))
    listener = keep(contexts[1].wrap_socket(listener, server_side=True))
    client.settimeout(timeout)
    connector = parked(run(client.connect, listener.getsockname()))
    served = keep(run(listener.accept).result(PATIENCE)[0])
    connector.result(PATIENCE)
    reader = parked(run(keep(client.makefile("rb")).readline))
    run(served.sendall, b"line\n")
    assert reader.result(PATIENCE) == b"line\n"
    assert (client.gettimeout(), client.timeout, client.getblocking()) == (timeout, timeout, True)


def test_a_write_sends_everything(run, tls, timeout):
    near, far = tls
    near.settimeout(timeout)
    writer = parked(run(near.send, BULK))
    assert results([run(read_exactly, far, len(BULK)), writer]) == [BULK, len(BULK)]


def test_one_thread_reads_while_another_writes(alone, wrapped):
    results([alone(sock.do_handshake) for sock in wrapped])
    writers = [alone(sock.sendall, BULK) for sock in wrapped]
    readers = [alone(read_exactly, sock, len(BULK)) for sock in wrapped]
    assert results(writers + readers) == [None, None, BULK, BULK]


def test_many_connections_overlap(start, contexts, listener):
    together = threading.Barrier(8)

    def serve():
        with contexts[1].wrap_socket(listener.accept()[0], server_side=True) as sock:
            together.wait(PATIENCE)
            sock.sendall(sock.recv(1))

    def ask(number):
        plain = socket.create_connection(listener.getsockname())
        with contexts[0].wrap_socket(plain, server_hostname="localhost") as sock:
            sock.sendall(bytes([number]))
            return sock.recv(1)[0]

    servers = [start(serve) for _ in range(8)]
    assert results([start(ask, number) for number in range(8)]) == list(range(8))
    results(servers)


def test_a_handshake_times_out(run, wrapped):
    wrapped[0].settimeout(0.002)
    error = outcome(run(wrapped[0].do_handshake))
    assert repr(error) == "TimeoutError('The handshake operation timed out')"


def test_timeouts_and_interrupts_leave_the_connection_usable(run, tls):
    near, far = tls
    reader = parked(run(near.recv, 8))
    reader.interrupt()
    assert isinstance(outcome(reader), vthreads.Interrupted)
    near.settimeout(0.002)
    assert repr(outcome(run(near.recv, 8))) == "TimeoutError('The read operation timed out')"
    near.setblocking(False)
    assert isinstance(outcome(run(near.recv, 8)), ssl.SSLWantReadError)
    near.setblocking(True)
    far.sendall(b"late")
    assert run(near.recv, 8).result(PATIENCE) == b"late"


def test_timeouts_are_checked_as_the_stdlib_checks_them(alone, wrapped):
    results([alone(sock.do_handshake) for sock in wrapped])
    sock = wrapped[0]
    sock.settimeout(3)
    for wrong, error in ((-1, ValueError), ("1", TypeError), (1e300, OverflowError)):
        with pytest.raises(error):
            sock.settimeout(wrong)
    assert repr(sock.gettimeout()) == "3.0"


def test_unwrapping_gives_back_a_plain_socket_in_its_old_mode(run, tls, timeout):
    near, far = tls
    near.settimeout(timeout)
    results([parked(run(near.unwrap)), run(far.unwrap)])
    assert (near.gettimeout(), os.get_blocking(near.fileno())) == (timeout, timeout is None)
    reader = parked(run(near.recv, 8))
    far.sendall(b"plain")
    assert reader.result(PATIENCE) == b"plain"
    near.setblocking(False)
    assert near.gettimeout() == 0


def test_detaching_gives_back_a_blocking_descriptor(tls, keep):
    assert os.get_blocking(keep(socket.socket(fileno=tls[0].detach())).fileno())


def test_peeking_beneath_tls_waits_as_the_user_has_set(run, tls):
    near, far = tls
    reader = parked(run(socket.socket.recv, near, 1, socket.MSG_PEEK))
    far.sendall(b"data")
    assert len(reader.result(PATIENCE)) == 1
    assert near.recv(8) == b"data"


def test_shutdown_then_close_ends_a_reader_cleanly(run, tls):
    near, _ = tls
    reader = parked(run(near.recv, 8))
    run(lambda: (near.shutdown(socket.SHUT_RDWR), near.close()))
    assert saw_the_end(reader)


def test_a_reader_goes_on_parking_when_writing_is_shut_down(run, tls):
    near, far = tls
    reader = parked(run(near.recv, 8))
    near.shutdown(socket.SHUT_WR)
    assert not os.get_blocking(near.fileno())  # which would block the reader's carrier
    run(far.sendall, b"data")
    assert reader.result(PATIENCE) == b"data"
    assert os.get_blocking(near.fileno())


def test_a_reader_keeps_its_connection_through_a_close(run, tls, keep):
    near, far = tls
    reader = parked(run(near.recv, 8))
    near.close()
    assert near.fileno() == -1
    for sock in map(keep, socket.socketpair()):
        sock.send(b"wrong")
    far.sendall(b"data")
    assert reader.result(PATIENCE) == b"data"
    assert saw_the_end(run(far.recv, 1))


def test_server_name_callbacks_may_block(alone, contexts, keep):
    client, server = contexts
    together, names = threading.Barrier(3), []

    def choose(sock, name, context):
        together.wait(PATIENCE)
        names.append((name, threading.current_thread()))

    server.sni_callback = choose
    pairs = [tuple(map(keep, socket.socketpair())) for _ in range(3)]
    servers = [alone(server.wrap_socket, far, True) for _, far in pairs]
    clients = [alone(client.wrap_socket, near, False, True, True, "localhost") for near, _ in pairs]
    for sock in results(servers + clients):
        keep(sock)
    assert set(names) == {("localhost", thread) for thread in servers}


def test_password_callbacks_may_block(alone, certificate, tmp_path):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    encryption = serialization.BestAvailableEncryption(b"secret")
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
    )
    (tmp_path / "pem").write_bytes(pem + certificate.cert_chain_pems[0].bytes())
    together, askers = threading.Barrier(3), {}

    def password():
        askers[threading.current_thread()] = os_thread()
        together.wait(PATIENCE)
        return "secret"

    contexts = [ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for _ in range(3)]
    threads = [alone(each.load_cert_chain, tmp_path / "pem", None, password) for each in contexts]
    results(threads)
    assert len({askers[thread] for thread in threads}) == 3


def test_a_finalizer_at_exit_can_wait_for_an_answer(certificate, tmp_path):
    def body():
        import os
        import socket
        import ssl
        import sys
        import time

        import vthreads

        vthreads.patch_all()
        near, far = socket.socketpair()
        if not os.fork():
            near.close()
            server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            server.load_cert_chain(sys.argv[1])
            far = server.wrap_socket(far, server_side=True)
            far.recv(4)
            time.sleep(0.02)
            far.send(b"bye")
            os._exit(0)
        far.close()
        client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        client.check_hostname, client.verify_mode = False, ssl.CERT_NONE

        class Session:
            def __del__(self, write=os.write):
                self.sock.send(b"quit")
                write(1, self.sock.recv(4))

        sys.session = Session()  # outside any cycle, whose weak references would be cleared
        sys.session.sock = client.wrap_socket(near)

    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    done = program(body, tmp_path / "pem")
    assert (done.stdout, done.stderr) == ("bye", "")
