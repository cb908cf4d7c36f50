"""A price comparison service: Flask, PostgreSQL, a deadline, a fan-out and tracing.

Start it with `examples/service/run`. It is ordinary blocking code, and gunicorn's vthreads worker
gives each connection a virtual thread.
"""

import json
import os
import time
import urllib.request

import flask
from opentelemetry import propagate, trace
from opentelemetry.instrumentation.flask import FlaskInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from psycopg_pool import ConnectionPool

import vthreads
import vthreads.opentelemetry

DEADLINE = float(os.environ.get("DEADLINE", 1))  # seconds for a whole request
# The suppliers are played by this same server, with these delays. The last is always too late.
SUPPLIERS = {"acme": 0.02, "globex": 0.05, "initech": DEADLINE}
SUPPLIERS_URL = f"http://127.0.0.1:{os.environ['PORT']}/suppliers"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # no proxy for loopback
SCHEMA = """
CREATE TABLE IF NOT EXISTS example_products (id bigint PRIMARY KEY, name text NOT NULL);
INSERT INTO example_products VALUES (1, 'kettle'), (2, 'teapot') ON CONFLICT DO NOTHING;
"""


def one_line(span):
    parent = span.parent.span_id if span.parent else 0
    ids = f"trace={span.context.trace_id:032x} id={span.context.span_id:016x} parent={parent:016x}"
    return f"span {ids} {(span.end_time - span.start_time) / 1e6:4.0f} ms {span.name}\n"


# A real service would send its spans to a collector, with an OTLP exporter.
provider = TracerProvider()
exporter = ConsoleSpanExporter(formatter=one_line)
provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=200))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("prices")
vthreads.opentelemetry.instrument()

# There may be thousands of requests at once, so they share a few connections and wait their turn.
database = ConnectionPool(os.environ.get("DATABASE_URL", ""), min_size=1, max_size=10, open=True)
with database.connection() as connection:
    connection.execute(SCHEMA)

app = flask.Flask(__name__)
FlaskInstrumentor().instrument_app(app)


@app.get("/products/<int:product_id>")
def product(product_id):
    # The deadline covers the wait for a connection, the query and the fan-out.
    with vthreads.timeout(DEADLINE):
        name = find_name(product_id)
        offers = collect_offers(product_id, within=vthreads.remaining() / 2)
    return {"name": name, "offers": offers, "missing": sorted(SUPPLIERS.keys() - offers.keys())}


@app.errorhandler(TimeoutError)
def too_slow(error):
    return {"error": f"no answer within {DEADLINE:g} s"}, 504


def find_name(product_id):
    with tracer.start_as_current_span("find product"), database.connection() as connection:
        query = "SELECT name FROM example_products WHERE id = %s"
        row = connection.execute(query, [product_id]).fetchone()
    return row[0] if row else flask.abort(404)


def collect_offers(product_id, within):
    """Ask every supplier at once. Those that are late are interrupted, and left out."""
    offers = {}
    with vthreads.move_on_after(within), vthreads.TaskScope() as scope:
        for supplier in SUPPLIERS:
            scope.fork(ask, supplier, product_id, offers)
    return offers


def ask(supplier, product_id, offers):
    with tracer.start_as_current_span(f"ask {supplier}") as span:
        headers = {}
        propagate.inject(headers)
        request = urllib.request.Request(f"{SUPPLIERS_URL}/{supplier}/{product_id}", None, headers)
        try:
            with OPENER.open(request) as response:
                offers[supplier] = json.load(response)["cents"]
        except OSError as error:  # One supplier's failure does not fail the page.
            span.record_exception(error)


@app.get(f"/suppliers/<any({', '.join(SUPPLIERS)}):supplier>/<int:product_id>")
def offer(supplier, product_id):
    time.sleep(SUPPLIERS[supplier])
    return {"cents": 1000 * product_id + 25 * len(supplier)}
