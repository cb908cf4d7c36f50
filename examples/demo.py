"""The stdlib's HTTP server and 5,000 urllib clients at once, with and without vthreads.

Every client is a plain `threading.Thread`. Every response is a real file, sent after 100 ms. With
no options, the demo goes on to run `many_threads.py` and `sleepers.py`.
"""

import argparse
import contextlib
import functools
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

import vthreads

FILES = 100
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # no proxy for loopback


class SlowFiles(SimpleHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.1)
        super().do_GET()

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 8192


def connections_allowed():
    """Each takes two sockets and a file. Raise the open-file limit as far as it will go."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10240):  # macOS refuses its own hard limit
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, soft), hard))
            break
    return max((resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 32) // 3, 1)


def download(url):
    with OPENER.open(url, timeout=120) as response:
        return response.read()


def serve_and_fetch(clients, fetch=download, tls=None):
    """Return how many bodies were right, the seconds taken, and the most OS threads seen."""
    bodies = [os.urandom(1000 + 200 * number) for number in range(FILES)]
    room = threading.Semaphore(connections_allowed())
    go, right, os_threads = threading.Event(), [], []

    def client(number):
        go.wait()
        with room:
            if fetch(f"{site}/{number % FILES}") == bodies[number % FILES]:
                right.append(number)
        if number % 100 == 0:
            os_threads.append(psutil.Process().num_threads())

    with tempfile.TemporaryDirectory() as folder:
        for number, body in enumerate(bodies):
            Path(folder, str(number)).write_bytes(body)
        with Server(("127.0.0.1", 0), functools.partial(SlowFiles, directory=folder)) as server:
            if tls:
                server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
            site = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            began = time.perf_counter()
            threads = [threading.Thread(target=client, args=(n,)) for n in range(clients)]
            try:
                for thread in threads:
                    thread.start()
            finally:
                go.set()
            for thread in threads:
                thread.join()
            seconds = time.perf_counter() - began
            server.shutdown()
    return len(right), seconds, max(os_threads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=5000)
    parser.add_argument("--only", choices=["virtual", "os"], help="run just this kind of thread")
    options = parser.parse_args()
    clients = options.clients
    if clients < 1:
        parser.error("--clients must be at least 1")
    if options.only is None:
        print(f"{clients} clients each fetch a file that takes 100 ms.", flush=True)
        if (allowed := connections_allowed()) < clients:
            print(f"The open-file limit lets {allowed} of them connect at a time.", flush=True)
        command = [sys.executable, __file__, "--clients", str(clients), "--only"]
        statuses = [subprocess.call([*command, kind]) for kind in ("virtual", "os")]
        for name in () if sys.argv[1:] else ("many_threads.py", "sleepers.py"):
            print(flush=True)
            statuses.append(subprocess.call([sys.executable, Path(__file__).with_name(name)]))
        return any(statuses)

    if options.only == "virtual":
        vthreads.patch_all()

    right, seconds, os_threads = serve_and_fetch(clients)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    label = "with patch_all()" if options.only == "virtual" else "without"
    print(
        f"{label:>16}: {seconds:5.2f} s {megabytes:5.0f} MB {os_threads:6} OS threads"
        f"   {right} of {clients} bodies right"
    )
    return right != clients


if __name__ == "__main__":
    sys.exit(main())
