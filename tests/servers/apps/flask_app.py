"""An ordinary Flask app, which knows nothing of vthreads."""

import atexit
import concurrent.futures
import ctypes
import os
import threading
import time
from pathlib import Path

import flask

app = flask.Flask(__name__)
imported_in = os.getpid()
crowd = threading.Barrier(int(os.environ.get("CROWD", 1)))
local = threading.local()


def announce(name):
    Path(f"{name}.began").touch()


def is_released(name):
    return Path(f"{name}.released").exists()


@app.route("/", methods=["GET", "POST"])
def about():
    return {
        "pid": os.getpid(),
        "imported_in": imported_in,
        "threads": threading.active_count(),
        "address": flask.request.remote_addr,
        "virtual": threading.current_thread().is_virtual,
        "scheme": flask.request.scheme,
    }


@app.post("/meet/<word>")
def meet(word):
    local.word = word
    crowd.wait(20)
    return f"{local.word} {flask.request.path} {len(flask.request.get_data())}"


@app.get("/wait/<name>")
def wait(name):
    announce(name)
    while not is_released(name):
        time.sleep(0.01)
    return name


@app.get("/compute/<name>")
def compute(name):
    announce(name)
    while not is_released(name):
        for _ in range(100_000):
            pass
    return name


@app.get("/pin/<name>")
def pin(name):
    """Block in C until a line comes through the FIFO.

    The same call announces it: a thread that started on this carrier in between would be stuck.
    """
    ctypes.CDLL(None).system(f"touch {name}.began; read line < {name}".encode())
    return name


@app.get("/later/<name>")
def later(name):
    threading.Thread(target=lambda: announce(f"after-{wait(name)}")).start()
    return name


@app.get("/endless/<kind>")
def endless(kind):
    """Leave a thread that exit would wait for, as a WebSocket library does."""
    atexit.register(announce, "exit")
    if kind == "platform":
        threading.stack_size(16 << 20)  # Such a thread gets an OS thread of its own.
    if kind == "pool":
        concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 3600)
    else:
        threading.Thread(target=time.sleep, args=(3600,), daemon=False).start()
    return kind


@app.get("/file")
def file():
    return flask.send_file(Path("file").absolute())


@app.get("/fail")
def fail():
    raise SystemExit("the view gave up")
