"""A deadline cancels a statement at a real server, and slow or encrypted links stall nobody."""

import contextlib
import io
import socket
import ssl
import threading

import pytest

import vthreads
from tests.support import PATIENCE, quiet, results, until
from vthreads._adapters import statements

SLEEP = "select pg_sleep(60)"
RUNNING = f"select count(*) from pg_stat_activity where state = 'active' and query = '{SLEEP}'"
both_drivers = pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])


@pytest.fixture
def connect(package, driver, postgres_port):
    with contextlib.ExitStack() as stack:

        def connect(autocommit=True, port=postgres_port, sslmode="disable"):
            address = f"host=127.0.0.1 port={port} user=postgres gssencmode=disable"
            connection = package(driver).connect(address, sslmode=sslmode)
            connection.autocommit = autocommit
            return stack.enter_context(contextlib.closing(connection))

        yield connect


def ask(connection, sql):
    cursor = connection.cursor()
    cursor.execute(sql)
    return cursor.description and cursor.fetchone()[0]


def times_out(fn, *args, seconds=0.05):
    with pytest.raises(TimeoutError), vthreads.timeout(seconds):
        fn(*args)


class Relay(socket.socket):
    """A link to the server that can be stopped, or can send each reply in 16 KB TLS records."""

    def __init__(self, port, context=None):
        super().__init__()
        self.bind(("127.0.0.1", 0))
        self.listen()
        self.port, self._server_port, self._context = self.getsockname()[1], port, context
        self.flowing = threading.Event()
        self.flowing.set()
        self._threads = [quiet().unstarted(self._admit)]
        self._threads[0].start()

    def _admit(self):
        while True:
            self._threads.append(quiet().start(self._serve, self.accept()[0]))

    def _serve(self, client):
        if self._context is not None:
            client.recv(8)
            client.sendall(b"S")
            client = self._context.wrap_socket(client, server_side=True)
        with client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
            while self._context is not None and (request := client.recv(65536)):
                server.sendall(request)
                reply = b""
                while reply[-6:-1] != b"Z\0\0\0\5" and (part := server.recv(1 << 20)):
                    reply += part
                client.sendall(reply)
            with vthreads.TaskScope.first_success() as scope:
                scope.fork(self._pump, client, server)
                scope.fork(self._pump, server, client)

    def _pump(self, source, sink):
        while data := source.recv(1 << 20):
            self.flowing.wait()
            sink.sendall(data)

    def __exit__(self, *exc_info):
        for thread in self._threads:
            thread.interrupt()
            thread.join()
        self.close()


@both_drivers
@pytest.mark.parametrize("autocommit", [True, False])
def test_a_timeout_cancels_the_statement_and_keeps_the_connection(connect, alone, autocommit):
    connection = connect(autocommit)
    alone(times_out, ask, connection, SLEEP).result(PATIENCE)
    assert ask(connect(), RUNNING) == 0
    connection.rollback()
    times_out(ask, connection, SLEEP)  # This is on a platform thread.
    connection.rollback()
    assert ask(connection, "select 7") == 7


@both_drivers
@pytest.mark.parametrize("seconds", [0, 0.05])
def test_a_timed_out_update_is_not_applied(connect, alone, seconds):
    connection = connect()
    ask(connection, "create temp table counter as select 0 as n")
    update = f"update counter set n = 1 from pg_sleep({60 if seconds else 0})"
    alone(times_out, ask, connection, update, seconds=seconds).result(PATIENCE)
    assert ask(connection, "select n from counter") == 0


@both_drivers
@pytest.mark.parametrize("kind", ["execute", "executemany", "copy", "named cursor"])
def test_an_interrupt_cancels_each_kind_of_call(connect, alone, driver, kind):
    connection, observer = connect(False), connect()

    def work():
        cursor = connection.cursor("named") if kind == "named cursor" else connection.cursor()
        if kind == "executemany":
            cursor.executemany(SLEEP, [(), ()])
        elif kind != "copy":
            cursor.execute(SLEEP)
            with cursor:
                cursor.fetchall()
        elif driver == "psycopg2":
            cursor.copy_expert(f"copy ({SLEEP}) to stdout", io.StringIO())
        else:
            with cursor.copy(f"copy ({SLEEP}) to stdout") as copy:
                copy.read()

    sleeping = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'"
    thread = alone(work)
    until(lambda: ask(observer, sleeping))
    thread.interrupt()
    with pytest.raises(vthreads.Interrupted):
        thread.result(PATIENCE)
    until(lambda: not ask(observer, sleeping))
    if not connection.closed:
        connection.rollback()
        assert ask(connection, "select 7") == 7


@both_drivers
def test_timeouts_through_sqlalchemys_pool_leave_nothing_running(
    connect, package, driver, alone, postgres_port
):
    sqlalchemy = package("sqlalchemy")
    url = f"postgresql+{driver}://postgres@127.0.0.1:{postgres_port}/postgres?gssencmode=disable"
    engine = sqlalchemy.create_engine(url, pool_size=2, max_overflow=0)

    def query(sql):
        with engine.connect() as connection:
            return connection.scalar(sqlalchemy.text(sql))

    assert query("select 1") == 1
    results([alone(times_out, query, SLEEP, seconds=0.05 * n) for n in range(1, 9)])
    assert ask(connect(), RUNNING) == 0
    assert engine.pool.checkedout() == 0
    assert query("select 7") == 7
    engine.dispose()


@both_drivers
@pytest.mark.parametrize("method", ["execute", "executemany"])
def test_a_connection_whose_server_is_silent_is_closed(
    connect, alone, postgres_port, monkeypatch, method
):
    monkeypatch.setattr(statements, "GRACE", 0.05)
    with Relay(postgres_port) as relay:
        connection = connect(port=relay.port)
        relay.flowing.clear()
        send = getattr(connection.cursor(), method)
        alone(times_out, send, "select 1", [()] if method == "executemany" else ()).result(PATIENCE)
        assert connection.closed


@pytest.mark.parametrize("driver", ["psycopg2"])
@pytest.mark.slow
def test_a_long_statement_parks_while_it_is_sent(connect, alone, postgres_port):
    with Relay(postgres_port) as relay:  # It needs the GIL, so nothing moves if that is held.
        sql = f"select length('{'x' * 20_000_000}')"
        assert alone(ask, connect(port=relay.port), sql).result(PATIENCE) == 20_000_000


@pytest.mark.parametrize("driver", ["psycopg2"])
def test_a_reply_in_large_tls_records_is_read(connect, alone, postgres_port, tls):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tls.server)
    with Relay(postgres_port, context) as relay:
        for size in range(14_000, 66_000, 6000):
            connection = connect(port=relay.port, sslmode="require")
            sql = f"select repeat('x', 3000) from generate_series(1, {size // 3000})"
            assert len(alone(ask, connection, sql).result(PATIENCE)) == 3000
