"""The families of calls. Each runs in an empty folder of its own."""

import binascii
import fcntl
import hashlib
import hmac
import logging
import os
import pwd
import queue
import select
import selectors
import socket
import sqlite3
import ssl
import subprocess
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from benchmarks.calls import Names, Row, family

_MODULES = binascii, fcntl, hashlib, hmac, os, pwd, queue, select, socket, subprocess, threading
_COMMON = {
    **{module.__name__: module for module in (*_MODULES, time, zlib)},
    "Future": Future,
    "Path": Path,
    "small": b"x" * 64,
    "large": b"x" * 65536,
    "line": "2024-05-17 12:00:00,000 INFO GET /api/items/12345 200\n",
}
_CROWD = 50
_LOOPBACK = "127.0.0.1"


def _start(target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def _relay(take: Callable[[], object], give: Callable[[object], object]) -> None:
    """Start a thread that gives back whatever it takes."""

    def run() -> None:
        while True:
            give(take())

    _start(run)


def _echo(sock: socket.socket) -> None:
    with sock:
        while data := sock.recv(65536):
            sock.sendall(data)


def _connections(listener: socket.socket, count: int) -> list[tuple[socket.socket, socket.socket]]:
    pairs = [
        (socket.create_connection(listener.getsockname()), listener.accept()[0])
        for _ in range(count)
    ]
    for pair in pairs:
        for end in pair:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pairs


@family(
    Row("Lock, with", "with lock: pass"),
    Row("Lock, acquire with a timeout", "lock.acquire(timeout=1); lock.release()"),
    Row("Lock, new", "threading.Lock()"),
    Row("RLock, nested", "with rlock:\n with rlock: pass"),
    Row("Condition, notify_all", "with condition: condition.notify_all()"),
    Row("Event, set, wait and clear", "event.set(); event.wait(); event.clear()"),
    Row("Semaphore, with", "with semaphore: pass"),
    Row("Semaphore, contended", "with semaphore: time.sleep(0)", 1, _CROWD),
    Row("Barrier", "barrier.wait()", 1, _CROWD),
    Row("threading.local", "local.value = 1; local.value"),
    Row("get_ident", "threading.get_ident()"),
    Row("current_thread", "threading.current_thread()"),
    Row("time.sleep, 1 ms", "time.sleep(0.001)", 1, _CROWD),
)
def locks() -> Names:
    yield _COMMON | {
        "lock": threading.Lock(),
        "rlock": threading.RLock(),
        "condition": threading.Condition(),
        "event": threading.Event(),
        "semaphore": threading.Semaphore(5),
        "barrier": threading.Barrier(_CROWD),
        "local": threading.local(),
    }


@family(
    Row("Queue, no wait", "plain.put(1); plain.get()"),
    Row("Queue, no wait, with timeouts", "bounded.put(1, timeout=1); bounded.get(timeout=1)"),
    Row("Queue, task_done", "plain.put_nowait(1); plain.get_nowait(); plain.task_done()"),
    Row("Queue, empty", "try: plain.get_nowait()\nexcept queue.Empty: pass"),
    Row("PriorityQueue, no wait", "priority.put(1); priority.get()"),
    Row("SimpleQueue, no wait", "simple.put(1); simple.get()", 0.7),
    Row("Queue, round trip with a timeout", "out.put(1); back.get(timeout=5)", 2.5),
    Row("SimpleQueue, round trip", "simple_out.put(1); simple_back.get()", 1),
    Row("Future, no wait", "future = Future(); future.set_result(1); future.result()"),
    Row(
        "ThreadPoolExecutor, 1,000 submits",
        "for future in [pool.submit(abs, 1) for _ in range(1000)]: future.result()",
        1.2,
    ),
    Row("ThreadPoolExecutor, round trip", "pool.submit(abs, 1).result()", 1),
)
def queues() -> Names:
    out, back = queue.Queue(), queue.Queue()
    simple_out, simple_back = queue.SimpleQueue(), queue.SimpleQueue()
    _relay(lambda: out.get(timeout=3600), back.put)
    _relay(simple_out.get, simple_back.put)
    with ThreadPoolExecutor(8) as pool:
        yield (
            _COMMON
            | locals()
            | {
                "plain": queue.Queue(),
                "bounded": queue.Queue(10),
                "priority": queue.PriorityQueue(),
                "simple": queue.SimpleQueue(),
            }
        )


@family(
    Row("TCP echo", "clients[n].sendall(small); clients[n].recv(4096)", 2, _CROWD),
    Row("TCP echo, one connection", "clients[0].sendall(small); clients[0].recv(4096)", 1),
    Row("TCP echo, makefile", "clients[n].sendall(b'x\\n'); streams[n].readline()", 1, _CROWD),
    Row(
        "TCP connect and close, no wait",
        "with socket.create_connection(address): listener.accept()[0].close()",
    ),
    Row(
        "TCP connect and close",
        "with socket.create_connection(door) as sock: sock.recv(1)",
        1.5,
        _CROWD,
    ),
    Row("TCP, no wait", "near.send(small); far.recv(4096)"),
    Row("TCP, no wait, 64 KB", "near.sendall(large); far.recv(65536, socket.MSG_WAITALL)"),
    Row("UDP, no wait", "udp.sendto(small, udp_address); udp.recvfrom(4096)"),
    Row("socketpair and close", "for end in socket.socketpair(): end.close()"),
    Row("getaddrinfo of a number", "socket.getaddrinfo('127.0.0.1', 80)"),
    Row("select, ready", "select.select([], [near], [], 1)"),
    Row("selectors, ready", "selector.select(1)"),
    Row(
        "select, waiting",
        "clients[n].send(small); select.select([clients[n]], [], [], 5); clients[n].recv(4096)",
        1,
        _CROWD,
    ),
)
def sockets() -> Names:
    listener = socket.create_server((_LOOPBACK, 0))
    (near, far), *pairs = _connections(listener, _CROWD + 1)
    clients = [client for client, _ in pairs]
    streams = [client.makefile("rb") for client in clients]
    for _, served in pairs:
        _start(_echo, served)
    closer = socket.create_server((_LOOPBACK, 0), backlog=128)
    door = closer.getsockname()
    _relay(closer.accept, lambda accepted: accepted[0].close())
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind((_LOOPBACK, 0))
    selector = selectors.DefaultSelector()
    selector.register(near, selectors.EVENT_WRITE)
    yield _COMMON | locals() | {"address": listener.getsockname(), "udp_address": udp.getsockname()}


@family(
    Row("TLS echo", "clients[n].sendall(small); clients[n].recv(4096)", 2, _CROWD),
    Row("TLS echo, one connection", "clients[0].sendall(small); clients[0].recv(4096)", 1),
    server="tls",
)
def tls(certificate: str) -> Names:
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    server.load_cert_chain(certificate)
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    clients = []
    for near, far in _connections(socket.create_server((_LOOPBACK, 0)), _CROWD):
        _start(lambda sock: _echo(server.wrap_socket(sock, server_side=True)), far)
        clients.append(client.wrap_socket(near))
    yield _COMMON | {"clients": clients}


@family(
    Row("urllib3 GET", "pool.request('GET', '/')", 1.2, _CROWD),
    packages=("urllib3",),
    server="http",
)
def http(port: str) -> Names:
    yield {
        "pool": import_module("urllib3").HTTPConnectionPool(_LOOPBACK, int(port), maxsize=_CROWD)
    }


@family(Row("redis-py GET", "client.get('key')", 1.4, _CROWD), packages=("redis",), server="redis")
def redis(port: str) -> Names:
    yield {"client": import_module("redis").Redis(_LOOPBACK, int(port))}


@family(
    Row(
        "psycopg's pool, a short query",
        "with pool.connection() as connection: connection.execute('SELECT 1').fetchone()",
        1.4,
        _CROWD,
    ),
    packages=("psycopg", "psycopg_pool"),
    server="postgres",
)
def postgres(port: str) -> Names:
    address = f"host={_LOOPBACK} port={port} user=postgres"
    with import_module("psycopg_pool").ConnectionPool(address, min_size=10) as pool:
        pool.wait()
        yield {"pool": pool}


@family(
    Row("pipe, no wait", "os.write(near[1], small); os.read(near[0], 4096)", 0.6),
    Row("pipe, no wait, 64 KB", "os.write(near[1], large); os.read(near[0], 65536)", 0.6),
    Row("pipe, round trip", "os.write(out[1], small); read(back[0], 4096)", 1),
    Row("subprocess.run", "subprocess.run(['true'], capture_output=True)", 1),
)
def pipes() -> Names:
    near, out, back = os.pipe(), os.pipe(), os.pipe()

    def read(fd: int, size: int) -> bytes:
        select.select([fd], [], [])  # gevent's `os.read` would block every thread.
        return os.read(fd, size)

    _relay(lambda: read(out[0], 4096), lambda data: os.write(back[1], data))
    yield _COMMON | locals()


@family(
    Row("open, append and close", "with open('log', 'a') as file: file.write(line)"),
    Row("open, read 2 KB and close", "with open('small') as file: file.read()"),
    Row("open, read 1 MB and close", "with open('large', 'rb') as file: file.read()"),
    Row("open, read lines and close", "with open('small') as file: list(file)"),
    Row("buffered write of a line", "text.write(line)"),
    Row("buffered write of 64 bytes", "binary.write(small)"),
    Row("buffered seek and read", "source.seek(0); source.read(64)"),
    Row("print to a file", "print(1, 2, file=text)"),
    Row("logging to a file", "logger.info('item %d', 1)"),
    Row("os.open and os.close", "os.close(os.open('small', os.O_RDONLY))"),
    Row("os.pread", "os.pread(fd, 64, 0)"),
    Row("os.pwrite", "os.pwrite(fd, small, 0)"),
    Row("os.path.exists", "os.path.exists('small')", 0.85),
    Row("os.path.exists, missing", "os.path.exists('missing')"),
    Row("os.listdir", "os.listdir()"),
    Row("flock", "fcntl.flock(fd, fcntl.LOCK_EX); fcntl.flock(fd, fcntl.LOCK_UN)"),
    Row("getpwuid", "pwd.getpwuid(0)"),
)
def files() -> Names:
    Path("small").write_text(str(_COMMON["line"]) * 40)
    Path("large").write_bytes(bytes(1_000_000))
    logger = logging.Logger("benchmark")
    logger.addHandler(logging.FileHandler("logged"))
    fd = os.open("large", os.O_RDWR)
    with open("text", "w") as text, open("binary", "wb") as binary, open("small", "rb") as source:
        yield _COMMON | locals()


@family(
    Row(
        "sqlite3, look-up by key", "db.execute('SELECT b FROM t WHERE a = ?', (5,)).fetchone()", 0.8
    ),
    Row("sqlite3, 100 rows", "for row in db.execute('SELECT * FROM t'): pass"),
    Row("sqlite3, update and commit", "with db: db.execute('UPDATE t SET b = b + 1 WHERE a = 5')"),
)
def sqlite() -> Names:
    db = sqlite3.connect("db", check_same_thread=False)
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;"
        "CREATE TABLE t (a INTEGER PRIMARY KEY, b)"
    )
    with db:
        db.executemany("INSERT INTO t VALUES (?, 1)", [(key,) for key in range(100)])
    yield {"db": db}


@family(
    Row("sha256, 64 bytes", "hashlib.sha256(small).digest()"),
    Row("sha256, update", "running.update(small)"),
    Row("sha256, 64 KB", "hashlib.sha256(large).digest()"),
    Row("hmac, 64 bytes", "hmac.digest(small, small, 'sha256')"),
    Row("crc32, 64 bytes", "zlib.crc32(small)"),
    Row("zlib.decompress, 64 bytes", "zlib.decompress(packed)"),
    Row("zlib stream, 64 bytes", "compressor.compress(small)"),
)
def hashes() -> Names:
    running, compressor, packed = hashlib.sha256(), zlib.compressobj(), zlib.compress(b"x" * 64)
    yield _COMMON | locals()


@family(
    Row(
        "Thread, start and join",
        "thread = threading.Thread(target=int); thread.start(); thread.join()",
        3,
    ),
    Row("computation in 16 threads", "sum(i * i for i in range(20_000))", 0.95, 16),
)
def threads() -> Names:
    yield _COMMON


@family(Row("pydantic, a small model", "Item(key=1, name='x')", 0.8), packages=("pydantic",))
def pydantic() -> Names:
    yield {"Item": import_module("pydantic").create_model("Item", key=(int, ...), name=(str, ...))}


@family(Row("orjson.dumps", "dumps(item)", 0.6), packages=("orjson",))
def orjson() -> Names:
    yield {"dumps": import_module("orjson").dumps, "item": {"key": 1, "name": "x"}}


@family(
    Row("NumPy, indexing an array", "array[5]", 0.6),
    Row(
        "NumPy, 100 threads that call it once",
        "for thread in [start(array.sum) for _ in range(100)]: thread.join()",
        3,
    ),
    packages=("numpy",),
)
def numpy() -> Names:
    yield {"array": import_module("numpy").arange(10.0), "start": _start}
