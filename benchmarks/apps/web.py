"""A Flask app whose requests wait 10 ms. Each echoes the time at which wrk sent it."""

import time

import flask

from benchmarks.harness import compute

app = flask.Flask(__name__)


@app.get("/light/<sent>")
def light(sent: str) -> str:
    time.sleep(0.01)
    return f"light {sent}"


@app.get("/heavy/<sent>")
def heavy(sent: str) -> str:
    time.sleep(0.01)
    compute(0.2)
    return f"heavy {sent}"
