"""Ordinary Celery tasks. They tell the test where they are, and wait for it, through Redis."""

import contextlib
import hashlib
import os
import threading
import time

import celery
import redis
from celery.exceptions import SoftTimeLimitExceeded

import vthreads

URL = os.environ["REDIS_URL"]
app = celery.Celery("celery_app", broker=os.environ.get("BROKER_URL", URL), backend=URL)
app.conf.worker_soft_shutdown_timeout = float(os.environ.get("SOFT_SHUTDOWN", 0))
app.conf.result_backend_thread_safe = os.environ.get("SHARED_BACKEND") == "1"
app.conf.broker_transport_options = {
    "polling_interval": 0.05,
    **dict.fromkeys(["data_folder_in", "data_folder_out"], "."),  # for the file system as a broker
}
board = redis.Redis.from_url(URL, socket_timeout=60, max_connections=1000)
crowd = threading.Barrier(int(os.environ.get("CROWD", 1)))


@app.task(bind=True, name="meet")
def meet(self, number):
    crowd.wait(30)
    return [number, self.request.args, threading.current_thread().is_virtual]


@app.task(name="echo")
def echo(value):
    return value


@app.task(name="delegate")
def delegate(value):
    return [echo.delay(value).get(30), *celery.group([echo.s(value)])().get(30)]


@app.task(name="wait")
def wait(name):
    board.rpush("began", name)
    try:
        board.blpop(f"release-{name}")
    finally:
        board.rpush("unwound", name)
    return name


@app.task(name="wait_acking_late", acks_late=True)
def wait_acking_late(name):
    return wait(name)


@app.task(name="tidy_up")
def tidy_up(name):
    try:
        return wait(name)
    except SoftTimeLimitExceeded:
        return "tidied"


@app.task(name="tidy_up_slowly")
def tidy_up_slowly(name):
    outcome = tidy_up(name)
    board.blpop(f"release-{name}")
    return outcome


@app.task(name="compute")
def compute(path):
    """It never waits, so only a forced interrupt can reach it.

    Hashing lets go of the GIL. A Python loop would add 5 ms to each of Celery's system calls.
    """
    while True:
        with vthreads.uninterruptible():  # On a slow machine this call leaves the carrier.
            if os.path.exists(path):
                return "computed"
        hashlib.sha256(bytes(1 << 20))


@app.task(name="stubborn")
def stubborn(name):
    with contextlib.suppress(BaseException):
        wait(name)
    try:
        time.sleep(3600)
    finally:
        board.rpush("unwound", f"{name} again")


@app.task(bind=True, name="fail", autoretry_for=[ValueError], default_retry_delay=0, max_retries=2)
def fail(self, kind):
    raise {"value": ValueError, "exit": SystemExit}[kind](self.request.retries)


@celery.signals.task_postrun.connect
def on_end(task_id, **details):
    time.sleep(0.001)  # a wait, where a leftover interrupt would land
    board.rpush("ended", task_id)


@celery.signals.task_retry.connect
def on_retry(request, **details):
    board.rpush("retried", request.id)
