"""psycopg2 parks in its wait callback, and all that a wait callback breaks still works."""

import contextlib
import io
import select
import socket

import pytest

import vthreads
from tests.support import PATIENCE, results, until, until_parked


@pytest.fixture
def psycopg2(package):
    return package("psycopg2")


@pytest.fixture
def connect(psycopg2, postgres_port):
    with contextlib.ExitStack() as stack:

        def connect(**options):
            address = {"host": "127.0.0.1", "port": postgres_port, "user": "postgres"}
            return stack.enter_context(contextlib.closing(psycopg2.connect(**address, **options)))

        yield connect


def ask(connection, sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def copy_out(connection, sql):
    file = io.StringIO()
    connection.cursor().copy_expert(f"COPY ({sql}) TO STDOUT", file)
    return file.getvalue()


LOCK = "SELECT 1 FROM pg_advisory_xact_lock(1)"


def test_a_query_parks(alone, connect, compensated):
    holder, other = connect(), connect()
    ask(holder, LOCK)
    waiter = alone(ask, other, LOCK)
    until_parked(waiter)
    alone(holder.commit).result(PATIENCE)
    assert waiter.result(PATIENCE) == 1
    assert not compensated


def test_copy_and_queries_wait_for_each_other(alone, connect):
    def in_turn(connection, fn):
        for _ in range(15):
            with connection:
                assert int(fn(connection, LOCK)) == 1
                vthreads.yield_now()

    results([alone(in_turn, connect(), fn) for fn in (ask, ask, ask, copy_out)])


def test_large_objects_named_cursors_and_settings(alone, connect, psycopg2):
    data = bytes(range(256)) * 4096

    def run():
        connection = connect()
        connection.readonly = False
        large = connection.lobject(mode="rwb")
        large.write(data)
        large.seek(0)
        assert large.read() == data
        large.close()
        cursor = connection.cursor()
        cursor.execute("CREATE TEMP TABLE t (n int)")
        cursor.copy_from(io.StringIO("1\n2\n"), "t")
        cursor.executemany("INSERT INTO t VALUES (%s)", [(3,), (4,)])
        with connection.cursor("named") as named:
            named.itersize = 3
            named.execute("SELECT n FROM t")
            assert list(named) == [(1,), (2,), (3,), (4,)]
        with pytest.raises(psycopg2.DataError):
            cursor.execute("SELECT 1 / 0")

    alone(run).result(PATIENCE)


def test_threads_share_a_connection(start, connect):
    connection = connect()
    threads = [
        start(lambda n: [ask(connection, f"SELECT {n}") for _ in range(20)], n) for n in range(6)
    ]
    assert results(threads) == [[n] * 20 for n in range(6)]


def test_a_sibling_can_cancel_a_query(alone, connect, psycopg2):
    connection = connect()
    sleeper = alone(ask, connection, "SELECT pg_sleep(60)")
    until(lambda: alone(connection.cancel).result(PATIENCE) or not sleeper.is_alive())
    with pytest.raises(psycopg2.extensions.QueryCanceledError):
        sleeper.result()


def test_connect_timeout_holds(alone, psycopg2):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"host=127.0.0.1 port={silent.getsockname()[1]} connect_timeout=1"
        with pytest.raises(psycopg2.OperationalError, match="timeout expired"):
            alone(psycopg2.connect, address).result(PATIENCE)


def test_a_users_own_callback_is_used(alone, connect, psycopg2):
    calls = []

    def callback(connection):
        calls.append(connection)
        while state := connection.poll():
            select.select(*([[connection], []] if state == 1 else [[], [connection]]), [])

    psycopg2.extensions.set_wait_callback(callback)
    try:
        connection = alone(connect).result(PATIENCE)
        calls.clear()
        assert alone(ask, connection, "SELECT 1").result(PATIENCE) == 1
        assert calls
        assert psycopg2.extensions.get_wait_callback() is callback
    finally:
        psycopg2.extensions.set_wait_callback(None)
    assert alone(copy_out, connection, "SELECT 1").result(PATIENCE) == "1\n"


class BrokenFile:
    def write(self, data):
        raise OSError("the disk is full")

    def read(self, size):
        raise OSError("the disk is gone")


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("direction", ["TO STDOUT", "FROM STDIN"])
@pytest.mark.parametrize("file", [BrokenFile(), object()], ids=["raises", "no file"])
def test_a_connection_is_usable_after_a_copy_whose_file_fails(
    alone, connect, psycopg2, direction, autocommit, file
):
    def body():
        connection = connect()
        connection.autocommit = autocommit
        cursor = connection.cursor()
        cursor.execute("CREATE TEMP TABLE numbers AS SELECT generate_series(1, 10000)")
        with pytest.raises((OSError, TypeError, psycopg2.Error)):
            cursor.copy_expert(f"COPY numbers {direction}", file)
        connection.rollback()
        return ask(connection, "SELECT 1")

    assert alone(body).result(PATIENCE) == 1
