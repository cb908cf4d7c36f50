"""Modes that the kernel keeps and Python does not know of, and sockets older than the patches.

Until some socket has such a mode no call asks about them, so each way to get one needs a process.
"""

import socket
import struct

import pytest

import vthreads
from tests.io.net.support import BULK, clog, outcome
from tests.support import PATIENCE, program

BRIEF = struct.pack("ll", 0, 20_000)
CHANGES = [
    f"near.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, {BRIEF!r})",
    "os.set_blocking(near.fileno(), False)",
    "fcntl.fcntl(near, fcntl.F_SETFL, os.O_NONBLOCK)",
    "fcntl.ioctl(near, termios.FIONBIO, struct.pack('i', 1))",
    "near.dup().setblocking(False)",
]


@pytest.mark.parametrize(
    "steps",
    [
        *(f"vthreads.patch_all(); {change}" for change in CHANGES),
        f"{CHANGES[0]}; vthreads.patch_all()",
        f"{CHANGES[0]}; gc.freeze(); vthreads.patch_all()",
    ],
)
def test_a_receive_gives_up_when_the_kernel_would(steps):
    source = f"""
        import fcntl, gc, os, socket, struct, termios, vthreads
        near, far = socket.socketpair()
        {steps}
        try:
            vthreads.run(near.recv, 1)
        except BlockingIOError:
            print("gave up")
    """
    assert program(source).stdout == "gave up\n"


def test_the_kernels_send_timeout_ends_a_send_with_its_count(run, pair):
    near, _ = pair
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, BRIEF)
    assert 0 < run(near.send, BULK).result(PATIENCE) < len(BULK)
    clog(near)
    assert isinstance(outcome(run(near.sendall, b"x")), BlockingIOError)


def test_the_kernels_receive_timeout_ends_accept(run, listener):
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, BRIEF)
    assert isinstance(outcome(run(listener.accept)), BlockingIOError)


def test_sockets_contexts_and_bound_methods_from_before_patching_park(certificate, tmp_path):
    def body():
        import socket
        import ssl
        import sys
        from select import select

        import vthreads

        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.load_cert_chain(sys.argv[1])
        client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
        near, far = socket.socketpair()
        near = client.wrap_socket(near, do_handshake_on_connect=False)
        far = server.wrap_socket(far, server_side=True, do_handshake_on_connect=False)
        plain, peer = socket.socketpair()
        filed, writer = socket.socketpair()
        listener = socket.create_server(("127.0.0.1", 0))
        waits = [
            (plain.recv, 1),
            (filed.makefile("rb").readline,),
            (select, [listener], [], [], 0.01),
            (listener.accept,),
            (near.recv, 1),
        ]
        vthreads.patch_all()

        def answer():
            socket.create_connection(listener.getsockname()).close()
            peer.send(b"a")
            writer.send(b"b\n")
            far.send(b"c")

        with vthreads.Scheduler(1) as scheduler:
            scheduler._pool._add_spare = lambda: None
            start = vthreads.Thread.of_virtual().scheduler(scheduler).start
            threads = [start(*wait) for wait in waits]
            start(answer)
            first, second, *_, last = (thread.result(20) for thread in threads)
        assert (first, second, last) == (b"a", b"b\n", b"c")

    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    program(body, tmp_path / "pem")


def test_the_default_timeout_applies_to_new_sockets_only(alone, pair, keep):
    socket.setdefaulttimeout(0.002)
    try:
        near, _ = map(keep, socket.socketpair())
        assert isinstance(outcome(alone(near.recvfrom, 1)), TimeoutError)
        with pytest.raises(TimeoutError, match="after"), vthreads.timeout(0.02):
            pair[0].recvfrom(1)
    finally:
        socket.setdefaulttimeout(None)
