"""A parked call keeps its file when its descriptor is closed, as a call in the kernel does."""

import contextlib
import fcntl
import os
import select
import socket

import pytest

import vthreads
from tests.io.net.support import BULK, outcome, parked, read_exactly
from tests.support import PATIENCE, lasting_descriptors, program, quiet, results, until
from vthreads._core import descriptors

CLOSES = {
    "close": socket.socket.close,
    "os.close": lambda sock: os.close(sock.detach()),
    "socket.close": lambda sock: socket.close(sock.detach()),
}


def reuse(fd, keep):
    """Put a socket that has data to read at `fd`, unless another thread has just taken that."""
    near, far = map(keep, socket.socketpair())
    keep(socket.socket(fileno=fcntl.fcntl(near, fcntl.F_DUPFD_CLOEXEC, fd)))
    near.send(b"wrong")
    far.send(b"wrong")


@pytest.mark.parametrize("close", CLOSES.values(), ids=CLOSES)
def test_readers_go_on_with_their_own_file(run, pair, keep, timeout, close):
    near, far = pair
    near.settimeout(timeout)
    fd = near.fileno()
    readers = [parked(run(near.recv, 1)) for _ in range(3)]
    close(near)
    reuse(fd, keep)
    far.send(b"abc")
    assert sorted(results(readers)) == [b"a", b"b", b"c"]
    assert run(far.recv, 1).result(PATIENCE) == b""  # the last of them has closed it


def test_a_close_lists_a_crowd_that_changes_on_another_core(start, pair):
    near, _ = pair
    near.settimeout(0.001)
    stop = False

    def come_and_go():
        while not stop:
            with contextlib.suppress(TimeoutError):
                near.recv(1)

    def count():
        return len(descriptors._waiting_for(near.fileno()))

    readers = [start(come_and_go) for _ in range(50)]
    try:
        until(count)
        counts = {count() for _ in range(1000)}
    finally:
        stop = True
    assert results(readers) == [None] * 50
    assert max(counts) <= 50


def test_a_writer_finishes(run, pair, keep):
    near, far = pair
    writer = parked(run(near.sendall, BULK))
    fd = near.fileno()
    near.close()
    reuse(fd, keep)
    assert results([run(read_exactly, far, len(BULK)), writer]) == [BULK, None]
    assert run(far.recv, 1).result(PATIENCE) == b""


def test_accept_goes_on(run, listener, keep):
    address = listener.getsockname()
    acceptor = parked(run(listener.accept))
    listener.close()
    client = keep(socket.create_connection(address))
    assert keep(acceptor.result(PATIENCE)[0]).getpeername() == client.getsockname()


def test_a_stored_exception_does_not_keep_the_file_open(run, pair):
    near, far = pair
    reader = parked(run(near.recv, 1))
    near.close()
    parked(reader).interrupt()
    error = outcome(reader)
    assert run(far.recv, 1).result(PATIENCE) == b""
    assert isinstance(error, vthreads.Interrupted)


def test_shutdown_then_close_always_ends_a_reader_cleanly(start):
    results([start(int)])
    open_before = lasting_descriptors()
    for _ in range(60):
        near, far = socket.socketpair()
        with near, far:
            reader = start(near.recv, 1)
            while reader._vthreads_task.waiter is None:
                vthreads.yield_now()
            near.shutdown(socket.SHUT_RDWR)
            near.close()
            assert reader.result(PATIENCE) == b""
    until(lambda: lasting_descriptors() <= open_before)


def wait_in_poll(sock):
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return [fd for fd, _ in poller.poll()]


def wait_in_select(sock):
    fd = sock.fileno()
    return [fd for found in select.select([sock], [], [])[0] if found is sock]


@pytest.mark.parametrize("wait", [wait_in_select, wait_in_poll])
def test_select_hears_of_a_shutdown_that_a_close_follows(alone, pair, wait):
    near, _ = pair
    fd = near.fileno()
    waiter = parked(alone(wait, near))
    alone(lambda: (near.shutdown(socket.SHUT_RDWR), near.close()))
    assert waiter.result(PATIENCE) == [fd]


@pytest.mark.parametrize("wait", [wait_in_select, wait_in_poll])
def test_select_sleeps_through_a_close_until_the_file_is_ready(run, pair, wait):
    near, far = pair
    fd = near.fileno()
    waiter = parked(run(wait, near))
    near.close()
    parked(waiter)
    far.send(b"x")
    assert waiter.result(PATIENCE) == [fd]


@pytest.mark.skipif(not hasattr(select, "epoll"), reason="needs epoll")
def test_epoll_goes_on_when_it_is_closed(run, pair):
    near, far = pair
    with select.epoll() as poller:
        poller.register(near, select.EPOLLIN)
        waiter = parked(run(poller.poll))
    far.send(b"x")
    assert waiter.result(PATIENCE) == [(near.fileno(), select.EPOLLIN)]


def test_a_lingering_close_holds_up_nobody(alone, listener, keep):
    client = socket.create_connection(listener.getsockname())
    served = keep(listener.accept()[0])
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, (1).to_bytes(4, "little") * 2)
    client.setblocking(False)
    sent = client.send(bytes(1 << 25))
    carrier = alone(lambda: vthreads._core.current_host()).result(PATIENCE)
    closer = alone(client.close)
    until(lambda: carrier.pool.counts["compensations"])
    assert results([alone(read_exactly, served, sent), closer]) == [bytes(sent), None]


def test_a_platform_thread_in_accept_keeps_its_listener(listener, keep):
    address = listener.getsockname()
    acceptor = parked(quiet(vthreads.Thread.of_platform()).start(listener.accept))
    fd = listener.fileno()
    listener.close()
    reuse(fd, keep)
    client = keep(socket.create_connection(address))
    assert keep(acceptor.result(PATIENCE)[0]).getpeername() == client.getsockname()


def test_a_signal_handler_that_closes_the_socket_ends_its_own_threads_call():
    def body():
        import errno
        import signal
        import socket
        import ssl

        import vthreads

        vthreads.patch_all()
        near, far = socket.socketpair()
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(
            near, server_hostname="localhost", do_handshake_on_connect=False
        )
        listener = socket.create_server(("127.0.0.1", 0))
        for sock, call in ((listener, listener.accept), (tls, tls.do_handshake)):
            signal.signal(signal.SIGALRM, lambda *_, sock=sock: sock.close())
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                call()
            except OSError as error:
                print(errno.errorcode.get(error.errno))
        far.close()

    assert program(body).stdout.split() == ["EBADF", "EBADF"]


def test_sockets_work_with_no_descriptor_to_spare():
    def body():
        import contextlib
        import os
        import resource
        import socket
        import threading

        import vthreads

        vthreads.patch_all()
        near, far = socket.socketpair()
        near.settimeout(20)
        vthreads.run(int)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        threading.Timer(0.01, far.send, [b"data"]).start()
        assert vthreads.run(near.recvfrom, 8)[0] == b"data"

    program(body)
