"""TCP echo, and the stdlib's HTTP server under wrk."""

import asyncio
import re
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks import java
from benchmarks.harness import Ahead, Figures, Run, benchmark, clock
from benchmarks.workloads.scheduling import BLOCKING, EVERYONE, PURE_LEADS, ahead_of

MESSAGE = b"x" * 64


def echo_seconds(run: Run, connections: int, count: int, timeout: float | None = None) -> float:
    """Both ends of every connection are in this process, a thread each. Set-up is not timed."""

    def serve(sock: socket.socket) -> None:
        while data := sock.recv(4096):
            sock.sendall(data)

    def ask(sock: socket.socket) -> None:
        for _ in range(count):
            sock.sendall(MESSAGE)
            assert sock.recv(4096) == MESSAGE
        sock.shutdown(socket.SHUT_WR)

    def body() -> float:
        ends = []
        with socket.create_server(("127.0.0.1", 0), backlog=8) as listener:
            for _ in range(connections):
                ends.append((ask, socket.create_connection(listener.getsockname())))
                ends.append((serve, listener.accept()[0]))
        for _, sock in ends:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.settimeout(timeout)
        spawn, wait = run.spawner()
        began = clock()
        handles = [spawn(*end) for end in ends[::2] + ends[1::2]]
        for handle in handles:
            wait(handle)
        seconds = clock() - began
        for _, sock in ends:
            sock.close()
        return seconds

    return run.call(body)


async def _echo_streams(connections: int, count: int) -> float:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(4096):
            writer.write(data)
            await writer.drain()
        writer.close()

    async def ask(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for _ in range(count):
            writer.write(MESSAGE)
            await writer.drain()
            assert await reader.read(4096) == MESSAGE

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    address = server.sockets[0].getsockname()
    streams = [await asyncio.open_connection(*address) for _ in range(connections)]
    began = clock()
    await asyncio.gather(*[ask(*stream) for stream in streams])
    seconds = clock() - began
    for _, writer in streams:
        writer.close()
    server.close()
    return seconds


def _echo(run: Run, timeout: float | None) -> Figures:
    count = run.size(50, 5)
    if run.peer == "java":
        seconds = java.measure("echo", 100, count)
    elif run.is_async:
        seconds = run.best(lambda: run.call_async(_echo_streams(100, count)))
    else:
        seconds = run.best(echo_seconds, run, 100, count, timeout)
    return {"µs": seconds / (100 * count) * 1e6}


@benchmark(
    "TCP echo, 100 connections",
    EVERYONE,
    *ahead_of(gevent=2.3, uvloop=1.25, filament=1.5),
    PURE_LEADS,
)
def echo(run: Run) -> Figures:
    return _echo(run, None)


@benchmark("TCP echo, with socket timeouts", BLOCKING, Ahead("gevent", 1.5))
def echo_with_timeouts(run: Run) -> Figures:
    return _echo(run, 30)


class Hello(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # one packet for each response

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Length", "5")
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"hello")

    def log_message(self, *args: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 4096

    def handle_error(self, *args: object) -> None:
        """wrk resets its connections when it stops."""


def _under_wrk(run: Run, *options: str) -> Figures:
    server = _Server(("127.0.0.1", 0), Hello)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    connections, seconds = run.size((1000, 3), (10, 1))
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "--latency"]
    url = f"http://127.0.0.1:{server.server_port}/"
    began = clock()
    with subprocess.Popen([*command, *options, url], stdout=subprocess.PIPE, text=True) as wrk:
        while wrk.poll() is None:
            time.sleep(0.02)  # eventlet's `communicate` would stop the server
        output = wrk.communicate()[0]
    took = clock() - began
    count = re.search(r"(\d+) requests in", output)
    p99 = re.search(r"99%\s+([\d.]+)(\w+)", output)
    assert count and p99 and int(count[1]) and "Non-2xx" not in output, output
    milliseconds = float(p99[1]) * {"us": 0.001, "ms": 1, "s": 1000}[p99[2]]
    return {"requests/s": int(count[1]) / took, "p99 ms": milliseconds}


_HTTP_TARGETS = *ahead_of(gevent=1.3, filament=1), Ahead("gevent", 1, "p99 ms")
_HTTP_PEERS = [*BLOCKING, "filament"]


@benchmark("http.server, 1,000 connections, keep-alive", _HTTP_PEERS, *_HTTP_TARGETS, rounds=3)
def http_keep_alive(run: Run) -> Figures:
    return _under_wrk(run)


@benchmark("http.server, 1,000 connections, no keep-alive", _HTTP_PEERS, *_HTTP_TARGETS, rounds=3)
def http_close(run: Run) -> Figures:
    return _under_wrk(run, "-H", "Connection: close")
