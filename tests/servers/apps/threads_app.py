"""A Flask app whose requests leave things behind on their threads, or take too long."""

import contextlib
import contextvars
import threading
import time
from pathlib import Path

import flask
import flask_sock

import vthreads

app = flask.Flask(__name__)
user = contextvars.ContextVar("user", default=None)
local = threading.local()


@app.get("/litter")
def litter():
    time.sleep(0.001)  # An earlier request's interrupt or deadline would end this.
    found = user.get()
    local.requests = getattr(local, "requests", 0) + 1
    user.set("somebody")
    local.deadline = vthreads.timeout(0)
    local.deadline.__enter__()
    threading.current_thread().interrupt()
    return {"user": found, "requests": local.requests}


@app.route("/name/<path:rest>", methods=["GET", "POST"])
def name(rest):
    return threading.current_thread().name


@app.get("/errors")
def errors():
    flask.request.environ["wsgi.errors"].write("from the app\n")
    return "written"


@app.get("/stuck/<how>")
def stuck(how):
    def pieces():
        time.sleep(3600)
        yield "never"

    if how == "streaming":
        return flask.Response(pieces(), headers={"X-Stale": "1"})
    try:
        while how == "computing":
            pass
        with contextlib.suppress(BaseException if how == "swallowing" else ()):
            time.sleep(3600)
    finally:
        Path(f"{how}.unwound").touch()
    return "too late"


@app.get("/begun/<float:seconds>")
def begun(seconds):
    def pieces():
        yield "early, "
        time.sleep(seconds)
        yield "late"

    return pieces()


@app.get("/interrupted")
def interrupted():
    def pieces():
        yield "begun"
        threading.current_thread().interrupt()
        time.sleep(3600)

    return flask.Response(pieces(), headers={"Content-Length": "100"})


@flask_sock.Sock(app).route("/echo")
def echo(websocket):
    while True:
        websocket.send(websocket.receive())
