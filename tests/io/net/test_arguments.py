"""Odd and wrong arguments give what they give on an OS thread with nothing patched."""

import json

from tests.support import program

CALLS = """
near.recv()
near.recv(0)
near.recv(-1)
near.recv("1")
near.recv(1.0)
near.recv(2**70)
near.recv(1, 0.0)
near.recv(1, None)
near.recv(1, 2**40)
near.recv(Index(2), Index(0))
near.recv(Index(2), socket.MSG_WAITALL)
near.recv(-1, socket.MSG_WAITALL)
near.recv(0, socket.MSG_WAITALL)
near.recv("1", socket.MSG_WAITALL)
near.recv(size=1)
near.recv_into(b"read-only")
near.recv_into(bytearray())
near.recv_into(bytearray(1), 2)
near.recv_into(bytearray(1), -1)
near.recv_into(bytearray(1), None)
near.recv_into(nbytes=1, buffer=bytearray(2), flags=0)
near.recv_into(b"read-only", 0, socket.MSG_WAITALL)
near.recv_into(bytearray(1), 2, socket.MSG_WAITALL)
near.recv_into(memoryview(bytearray(4))[::2], 0, socket.MSG_WAITALL)
near.recv_into(None, 0, socket.MSG_WAITALL)
near.recvfrom(-1)
near.recvfrom_into(bytearray(1), 2)
near.recvmsg(1, -1)
near.recvmsg_into(None)
near.recvmsg_into([b"read-only"])
near.send("text")
near.send(b"")
near.send(b"x", 0.0)
near.send(memoryview(b"abcd")[::2])
near.send(memoryview(b"abcd").cast("B", (2, 2)))
near.sendall(None)
near.sendall(b"")
near.sendall(b"x", "0")
near.sendmsg([])
near.sendmsg(["text"])
near.sendmsg([b"x"], None)
near.sendmsg([b"x"], [(1,)])
near.sendfile(io.StringIO())
near.sendfile(io.BytesIO(b"x"), 0, 0)
near.sendfile(open(os.__file__))
near.sendfile(open(os.__file__, "rb"), -1)
near.sendfile(open(os.__file__, "rb"), 10**9)
near.sendfile(open(os.__file__, "rb"), 1, 2)
near.accept()
udp.sendto(b"x")
udp.sendto(b"x", None)
udp.sendto(b"x", None, ("127.0.0.1", 9))
udp.sendto(b"x", ("localhost", 70000))
udp.sendto(b"x", ("localhost", "9"))
tcp.accept()
tcp.recv(1)
tcp.send(b"x")
tcp.connect("127.0.0.1")
tcp.connect(("127.0.0.1",))
tcp.connect(("127.0.0.1", -1))
tcp.connect((None, 1))
tcp.connect(("local\\0host", 1))
tcp.connect(("\\udc80", 1))
tcp.connect_ex(("localhost", "1"))
tcp.bind((bytearray(b"localhost"), 0))
tcp.listen("1")
tcp.setsockopt(socket.SOL_SOCKET)
closed.recv(1)
closed.recvfrom(1)
closed.sendall(b"x")
closed.connect(("127.0.0.1", 1))
closed.connect_ex(("127.0.0.1", 1))
closed.accept()
closed.listen()
closed.close()
closed.detach()
socket.close(-1)
socket.close("1")
socket.dup(-1)
socket.getaddrinfo()
socket.getaddrinfo(1, 80)
socket.getaddrinfo("localhost", 1.5)
socket.getaddrinfo("x" * 70, 80)
socket.getaddrinfo("name", 80, flags=socket.AI_NUMERICHOST)
socket.getaddrinfo(None, 80)
socket.gethostbyname(None)
socket.getnameinfo("text", 0)
select.select(None, [], [])
select.select([None], [], [])
select.select([closed], [], [])
select.select([60], [], [])
select.select([], [], [], -1)
select.select([], [], [], "1")
select.select([], [], [], float("nan"))
select.select([], [], [], 1e300)
select.select([], [], [], 1e-9)
len(select.select(iter([near]), (near, near), {near}, Index(1))[1])
select.poll().poll("1")
select.poll().poll(2**63)
ready_poll(near).poll(2**31)[0][1]
select.poll().poll(0.001)
os.waitpid("1", 0)
os.waitpid(1, None)
os.waitpid(1, 0)
os.waitpid(-1, 2**28)
os.wait()
os.wait3(options=0)
os.wait4(pid=1, options=0)
os.dup(fd=0)
os.set_blocking(-1, False)
time.sleep(-1)
time.sleep("1")
time.sleep(float("nan"))
""".strip().splitlines()


def evaluate():
    import io
    import json
    import os
    import select
    import socket
    import sys
    import threading
    import time

    import vthreads

    class Index:
        def __init__(self, value):
            self.value = value

        def __index__(self):
            return self.value

    def ready_poll(sock):
        poller = select.poll()
        poller.register(sock)
        return poller

    def evaluate(call, timeout):
        near, far = socket.socketpair()
        tcp, udp, closed = socket.socket(), socket.socket(type=socket.SOCK_DGRAM), socket.socket()
        far.send(b"some data")
        for sock in (near, tcp, udp, closed):
            sock.settimeout(timeout)
        closed.close()
        names = {module.__name__: module for module in (io, os, select, socket, time)}
        with near, far, tcp, udp:
            try:
                sockets = {"near": near, "tcp": tcp, "udp": udp, "closed": closed}
                return repr(
                    eval(call, {**names, **sockets, "Index": Index, "ready_poll": ready_poll})
                )
            except Exception as error:
                # A message that counts arguments is worded differently for a Python function.
                return "TypeError" if type(error) is TypeError else repr(error)

    def evaluate_all():
        calls = sys.stdin.read().splitlines()
        print(json.dumps({f"{c}, {t}": evaluate(c, t) for c in calls for t in (None, 20)}))

    if sys.argv[1] == "patched":
        vthreads.patch_all()
    threading.Thread(target=evaluate_all).start()


def test_each_call_gives_what_the_stdlib_gives():
    patched, plain = (
        json.loads(program(evaluate, mode, stdin="\n".join(CALLS)).stdout)
        for mode in ("patched", "plain")
    )
    assert len(plain) == 2 * len(CALLS)
    assert patched == plain
