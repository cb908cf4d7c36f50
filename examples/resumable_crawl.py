"""A crawl that survives the end of its process, written as a plain recursive function.

With no arguments this serves a small site and crawls it with three processes in turn. The first is
sent SIGTERM, the second is killed, and the third finishes. Each is `resumable_crawl.py URL FILE`.
It needs `vthreads[serialize]`.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import vthreads

PAGES = 60
SAVE_EVERY = 5  # pages
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # no proxy for loopback
stopping = threading.Event()  # globals are not saved: each process has its own


def fetch(url):
    """The connection is a variable of this function, which has returned by the time of a save."""
    with OPENER.open(url, timeout=30) as response:
        return response.read().decode()


def visit(site, path, titles):
    page = fetch(site + path)
    titles[path] = re.search("<h1>(.*)</h1>", page)[1]
    if stopping.is_set():
        vthreads.park_and_serialize(store)
    elif len(titles) % SAVE_EVERY == 0:
        vthreads.park_and_serialize(store, keep_running=True)
    for link in re.findall('href="(.*?)"', page):
        if link not in titles:
            visit(site, link, titles)
    return titles


def store(data):
    """Replace the file in one step, so that a crash leaves either the old bytes or the new."""
    with open(f"{saved}.new", "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, saved)


def crawl(site):
    vthreads.patch_all()
    signal.signal(signal.SIGTERM, lambda number, frame: stopping.set())
    if saved.exists():
        thread = vthreads.unpark_serialized(saved.read_bytes())  # only ever load your own files
    else:
        thread = vthreads.spawn(visit, site, "/0", {})
    try:
        print(f"finished with {len(thread.result())} titles")
        saved.unlink(missing_ok=True)
    except vthreads.Serialized:
        print("saved and stopped")


class Site(BaseHTTPRequestHandler):
    """Page n links to pages 2n + 1 and 2n + 2, and home. The twelfth request brings a signal."""

    def do_GET(self):
        server, number = self.server, int(self.path[1:])
        server.requests.append(number)
        if len(server.requests) == 12 and server.signal:
            server.crawler.send_signal(server.signal)
        if len(server.requests) >= 12 and server.signal == signal.SIGKILL:
            return
        links = [n for n in (0, 2 * number + 1, 2 * number + 2) if n < PAGES]
        self.send_response_only(200)
        self.end_headers()
        body = f"<h1>Page {number}</h1>" + "".join(f'<a href="/{n}">{n}</a>' for n in links)
        self.wfile.write(body.encode())


def demonstrate():
    with HTTPServer(("127.0.0.1", 0), Site) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        fetched, outcomes = [], []
        for server.signal in (signal.SIGTERM, signal.SIGKILL, None):
            server.requests = []
            command = [sys.executable, __file__, url, Path(folder, "crawl")]
            server.crawler = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            outcome = server.crawler.communicate()[0].strip() or "killed"
            print(f"{len(server.requests)} requests from page {server.requests[0]} on, {outcome}")
            fetched += server.requests
            outcomes.append(outcome)
        server.shutdown()
    assert outcomes == ["saved and stopped", "killed", f"finished with {PAGES} titles"]
    assert set(fetched) == set(range(PAGES))
    assert len(fetched) <= PAGES + SAVE_EVERY  # only the kill makes it fetch a few pages again
    print(f"{PAGES} pages took {len(fetched)} requests")


if __name__ == "__main__" and len(sys.argv) == 3:
    saved = Path(sys.argv[2])
    crawl(sys.argv[1])
elif __name__ == "__main__":
    demonstrate()
