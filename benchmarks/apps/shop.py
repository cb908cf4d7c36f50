"""A Flask service. `shop_async.py` is the same one on FastAPI."""

import importlib
import os
import time

import flask

app = flask.Flask(__name__)
if url := os.environ.get("DATABASE_URL"):
    pool = importlib.import_module("psycopg_pool").ConnectionPool(
        url, min_size=20, kwargs={"autocommit": True}, open=True
    )


@app.get("/now/<int:number>")
def now(number: int) -> dict[str, object]:
    return {"id": number, "name": "ok"}


@app.get("/wait/<int:number>")
def wait(number: int) -> dict[str, object]:
    time.sleep(0.01)
    return {"id": number, "name": "ok"}


@app.get("/query/<int:number>")
def query(number: int) -> dict[str, object]:
    with pool.connection() as connection:
        [name] = connection.execute("select name from items where id = %s", [number]).fetchone()
    return {"id": number, "name": name}
