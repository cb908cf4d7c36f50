"""sqlite3 never holds its carrier, and behaves as on OS threads."""

import contextlib
import gc
import queue
import re
import sqlite3
import threading
import weakref

import pytest

from tests.support import PATIENCE, program, results, until, until_parked
from vthreads._adapters import sqlite_state
from vthreads._core import current_host

COUNT = """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
    SELECT max(i) FROM n"""


@pytest.fixture
def connect(tmp_path):
    def connect(**options):
        connection = sqlite3.connect(tmp_path / "db", **{"timeout": PATIENCE, **options})
        connection.execute("PRAGMA synchronous = OFF")
        return contextlib.closing(connection)

    with connect() as db:
        db.execute("CREATE TABLE t (n)")
    return connect


def until_in_place(compensated, fn, *args):
    def in_place():
        before = len(compensated)
        fn(*args)
        return len(compensated) == before

    until(in_place)


def test_quick_statements_come_to_run_in_place(alone, connect, compensated):
    def run():
        with connect() as db:
            db.create_function("unused", 0, int)
            numbers = iter(range(10**6))
            until_in_place(compensated, db.execute, "INSERT INTO t VALUES (?)", (1,))
            until_in_place(
                compensated, lambda: db.execute(f"SELECT {next(numbers)}, 'a'").fetchall()
            )
            until_in_place(compensated, lambda: list(db.execute("SELECT * FROM t")))
            return db.execute("PRAGMA busy_timeout").fetchone()

    assert alone(run).result(PATIENCE) == (PATIENCE * 1000,)


@pytest.mark.parametrize("isolation", [None, "DEFERRED"])
def test_a_quick_statement_waits_for_a_lock_off_its_carrier(alone, connect, compensated, isolation):
    warm, locked = threading.Event(), threading.Event()

    def insert():
        with connect(isolation_level=isolation) as db:
            until_in_place(compensated, db.execute, "INSERT INTO t VALUES (?)", (0,))
            db.commit()
            warm.set()
            locked.wait()
            compensated.clear()
            with db:
                db.execute("INSERT INTO t VALUES (?)", (1,))
            return db.execute("SELECT sum(n) FROM t").fetchone()

    writer = alone(insert)
    assert warm.wait(PATIENCE)
    with connect(check_same_thread=False) as holder:
        holder.execute("BEGIN IMMEDIATE")
        compensated.clear()
        locked.set()
        until(lambda: compensated)
        alone(holder.commit).result(PATIENCE)
    assert writer.result(PATIENCE) == (1,)


def test_a_block_commits_in_place_and_rolls_back_if_that_fails(alone, connect, compensated):
    def insert(db, parent):
        with db:
            db.execute("INSERT INTO child VALUES (?)", (parent,))

    def run():
        with connect() as db:
            db.executescript(
                "PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF;"
                "CREATE TABLE parent (n PRIMARY KEY); INSERT INTO parent VALUES (1);"
                "CREATE TABLE child (n REFERENCES parent DEFERRABLE INITIALLY DEFERRED)"
            )
            until_in_place(compensated, insert, db, 1)
            with pytest.raises(sqlite3.IntegrityError):
                insert(db, 2)
            return db.in_transaction, db.execute("SELECT DISTINCT n FROM child").fetchall()

    assert alone(run).result(PATIENCE) == (False, [(1,)])


def test_hundreds_wait_for_a_lock_and_its_holder_still_commits(capped, connect):
    def count():
        with connect() as db:
            return db.execute("SELECT count(*) FROM t").fetchone()

    with connect(check_same_thread=False) as holder:
        holder.executescript("BEGIN EXCLUSIVE; INSERT INTO t VALUES (1)")
        readers = [capped(count) for _ in range(200)]
        until_parked(*readers)
        capped(holder.commit).result(PATIENCE)
        assert results(readers) == [(1,)] * 200


def test_the_timeout_still_runs_out(alone, connect):
    def blocked():
        with connect(timeout=0.01) as db, connect() as holder:
            holder.execute("BEGIN IMMEDIATE")
            for _ in range(3):
                with pytest.raises(sqlite3.OperationalError, match="locked"):
                    db.execute("BEGIN IMMEDIATE")

    alone(blocked).result(PATIENCE)


@pytest.mark.parametrize("was_quick", [False, True])
def test_a_sibling_can_interrupt_an_endless_query(alone, connect, compensated, was_quick):
    sql = f"{COUNT} -- {was_quick}"

    def query():
        with connect() as db:
            if was_quick:
                until_in_place(compensated, db.execute, sql, (1,))
            alone(lambda: until(lambda: db.interrupt() or ended))
            try:
                db.execute(sql, (1 << 60,))
            finally:
                ended.append(db)
                alone(int).join()

    ended = []
    with pytest.raises(sqlite3.OperationalError, match="interrupted"):
        alone(query).result(PATIENCE)


def test_check_same_thread_is_about_virtual_threads(alone, connect):
    def own():
        with connect() as db:
            cursor = db.execute("SELECT 1")
            calls = [db.cursor, db.commit, db.close, cursor.fetchone, cursor.fetchall, cursor.close]
            calls += [lambda: db.execute("SELECT 1"), lambda: db.create_function("f", 0, int)]
            for call in calls:
                with pytest.raises(sqlite3.ProgrammingError, match=f"id {threading.get_ident()} "):
                    alone(call).result(PATIENCE)
            return cursor.fetchall()

    assert alone(own).result(PATIENCE) == [(1,)]
    assert own() == [(1,)]


def test_threads_share_a_connection(start, connect):
    def work(number):
        for _ in range(40):
            db.execute("INSERT INTO t VALUES (?)", (number,))
            assert db.execute(COUNT, (number + 1,)).fetchall() == [(number + 1,)]
            db.commit()

    with connect(check_same_thread=False) as db:
        threads = [start(work, number) for number in range(6)]
        work(6)
        results(threads)
        assert db.execute("SELECT count(*), sum(n) FROM t").fetchone() == (280, 40 * 21)


@pytest.mark.parametrize("make", ["db.cursor()", "sqlite3.Cursor(db)", "db.execute('SELECT 1')"])
def test_threads_make_cursors_on_one_connection_at_once(make):
    """Without the GIL, C's list of a connection's cursors is unguarded, and OS threads crash."""

    def main():
        import sqlite3
        import sys

        import vthreads

        vthreads.patch_all()
        db = sqlite3.connect(":memory:", check_same_thread=False)
        make = eval(f"lambda: {sys.argv[1]}")
        kept = [db.cursor() for _ in range(2000)]  # so that C takes long to tidy the list

        def work():
            for _ in range(3000):
                make()
                db.cursor()

        kinds = [vthreads.Thread.of_virtual(), vthreads.Thread.of_platform()] * 2
        for thread in [kind.start(work) for kind in kinds]:
            thread.result()
        assert all(cursor.execute("SELECT 2").fetchall() == [(2,)] for cursor in kept[:10])

    program(main, make)


def test_a_cursor_can_be_made_while_another_thread_queries(alone, connect):
    with connect(check_same_thread=False) as db:
        db.create_function("ask", 0, lambda: alone(db.cursor).result(PATIENCE).arraysize)
        assert alone(lambda: db.execute("SELECT ask()").fetchall()).result(PATIENCE) == [(1,)]


def test_executemany_can_wait_for_rows_from_a_thread_on_its_connection(alone, connect):
    rows = queue.Queue()
    with connect(check_same_thread=False) as db:
        writer = alone(db.executemany, "INSERT INTO t VALUES (?)", iter(rows.get, None))
        until_parked(writer)
        alone(lambda: [rows.put(db.execute("SELECT 7").fetchone()), rows.put(None)])
        assert writer.result(PATIENCE).rowcount == 1


def test_a_function_may_wait_for_a_sibling_and_is_called_once_a_row(alone, connect):
    calls = []

    def ask(number):
        calls.append(threading.get_ident())
        return alone(abs, number).result(PATIENCE)

    def run():
        with connect() as db:
            db.create_function("ask", 1, ask)
            assert [db.execute("SELECT ask(-2)").fetchone() for _ in range(5)] == [(2,)] * 5
            assert calls == [threading.get_ident()] * 5

    alone(run).result(PATIENCE)


@pytest.mark.parametrize("query", ["hidden(n)", "hidden_total(n)", "min(n || '' COLLATE hidden)"])
def test_a_callback_that_a_view_hides_may_wait_and_query(alone, connect, compensated, query):
    on_carrier = []

    def run():
        def ask(*args):
            on_carrier.append(current_host().is_carrier)
            alone(int).result(PATIENCE)
            return db.execute(f"SELECT 0 AS new_{len(on_carrier)}").fetchone()[0]

        class Total:
            step, finalize = ask, int

        with connect() as db:
            db.create_function("hidden", 1, ask)
            db.create_aggregate("hidden_total", 1, Total)
            db.create_collation("hidden", ask)
            db.execute(f"CREATE TEMP VIEW v AS SELECT {query} FROM t GROUP BY n > 0")
            until_in_place(compensated, db.execute, statement := f"SELECT * FROM v AS {alias}")
            db.execute("INSERT INTO t VALUES (1), (2)")
            db.execute(statement).fetchall()
            assert on_carrier[0]
            on_carrier.clear()
            for _ in range(30):
                db.execute(statement)
            assert on_carrier and not any(on_carrier)

    alias = "_".join(re.findall(r"\w+", query)) + "_"  # What is learnt of a statement is shared.
    alone(run).result(PATIENCE)


def test_a_function_may_query_from_inside_a_gated_librarys_callback():
    @program
    def _():
        import ctypes
        import sqlite3

        import vthreads

        vthreads.patch_all()

        def run():
            db = sqlite3.connect(":memory:")
            through_c = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: db.execute("SELECT 7").fetchone()[0])
            db.create_function("ask", 0, lambda: through_c())
            return db.execute("SELECT ask()").fetchone()

        assert vthreads.Thread.of_virtual().daemon(True).start(run).result(10) == (7,)


def test_hooks_see_only_the_users_statements(alone, connect, compensated):
    def run():
        traced = []
        with connect() as db:
            until_in_place(compensated, db.execute, "SELECT 1")
            db.set_trace_callback(traced.append)
            db.execute("SELECT 1")
            db.execute("SELECT 1")
            db.set_progress_handler(lambda: True, 100)
            with pytest.raises(sqlite3.OperationalError, match="interrupted"):
                db.execute(COUNT, (1 << 60,))
        return traced[:-1]

    assert alone(run).result(PATIENCE) == ["SELECT 1"] * 2


def test_transactions_blobs_backups_and_subclasses(alone, connect):
    class Mine(sqlite3.Connection):
        pass

    def run():
        with connect(factory=Mine) as db, contextlib.closing(sqlite3.connect(":memory:")) as copy:
            with db:
                db.execute("INSERT INTO t VALUES (zeroblob(4))")
            with contextlib.suppress(KeyError), db:
                db.execute("DELETE FROM t")
                raise KeyError
            with db.blobopen("t", "n", 1) as blob:
                blob.write(b"ab")
                blob[3] = 100
            db.backup(copy)
            return copy.execute("SELECT n FROM t").fetchmany(size=5)

    assert alone(run).result(PATIENCE) == [(b"ab\0d",)]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_dropped_connection_is_forgotten(alone):
    key = alone(lambda: id(sqlite3.connect(":memory:"))).result(PATIENCE)
    until(lambda: gc.collect() >= 0 and key not in sqlite_state.states)


def test_a_connection_from_before_patching_is_compensated():
    def main():
        import sqlite3

        import vthreads
        from tests.support import os_thread

        db = sqlite3.connect(":memory:", check_same_thread=False)
        db.create_function("os_thread", 0, lambda: str(os_thread()))
        vthreads.patch_all()

        def moved():
            return db.execute("SELECT os_thread()").fetchone()[0] != str(os_thread())

        assert all(vthreads.run(moved) for _ in range(5))

    program(main)


def run_in_place(connection):
    until(lambda: connection.execute("select 1") and sqlite_state.state_of(connection).in_place)


def test_an_interrupted_connection_with_an_open_cursor_can_be_closed(alone):
    def work():
        connection = sqlite3.connect(":memory:")
        rows = connection.execute("values (1), (2), (3)")
        run_in_place(connection)
        connection.interrupt()
        connection.close()
        with pytest.raises(sqlite3.ProgrammingError, match="closed database"):
            rows.fetchall()

    alone(work).result(PATIENCE)


def test_the_busy_timeout_comes_back_after_an_interrupt(alone):
    def work():
        connection = sqlite3.connect(":memory:", timeout=7)
        rows = connection.execute("values (1), (2), (3)")
        run_in_place(connection)
        connection.interrupt()
        with pytest.raises(sqlite3.OperationalError, match="interrupted"):
            connection.execute("pragma user_version")
        rows.close()
        return connection.execute("pragma busy_timeout").fetchone()

    assert alone(work).result(PATIENCE) == (7000,)


def test_a_limit_on_the_length_of_sql_applies_only_to_the_users(alone):
    def work():
        connection = sqlite3.connect(":memory:")
        run_in_place(connection)
        connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, 10)
        return [connection.execute("select 1").fetchone() for _ in range(3)]

    assert alone(work).result(PATIENCE) == [(1,)] * 3


@pytest.mark.parametrize(("method", "rows"), [("execute", ()), ("executemany", [()])])
def test_an_error_that_is_kept_does_not_keep_its_cursor(alone, method, rows):
    """A cursor's statement would keep the database's locks after the connection is closed."""
    cursors = []

    def make_cursor(connection):
        cursors.append(weakref.ref(cursor := connection.cursor()))
        return cursor

    def work():
        connection = sqlite3.connect(":memory:")
        with pytest.raises(sqlite3.OperationalError, match="no such table") as kept:
            getattr(make_cursor(connection), method)("delete from missing", rows)
        until(lambda: cursors[0]() is None)
        return kept

    alone(work).result(2 * PATIENCE)
