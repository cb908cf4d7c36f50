"""The tests of `vthreads.django` that share one process. `test_django.py` runs them."""

import contextlib
import gc
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from django.core.signals import request_finished, request_started
from django.db import OperationalError, connection, connections, transaction
from django.db.backends.signals import connection_created
from django.db.models import Count, F, Value, Window
from django.db.models.functions import Cast, Coalesce, Lower, Now, Random, RowNumber
from psycopg import sql

import vthreads
from tests.clients.django_app import connect, new_database, run, set_up
from tests.services import free_port
from tests.support import PATIENCE, quiet, results, until

SCHEMA = """
    CREATE EXTENSION hstore;
    CREATE ROLE {role};
    CREATE FUNCTION remember() RETURNS text STABLE LANGUAGE sql
        AS $$ SELECT set_config('app.value', 'x', false) $$;
    CREATE FUNCTION on_write() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM remember(); RETURN NULL; END $$;
    CREATE TABLE parent (id int PRIMARY KEY);
    CREATE TABLE watched (id int REFERENCES parent ON DELETE CASCADE);
    CREATE TRIGGER watch AFTER INSERT OR DELETE ON watched EXECUTE FUNCTION on_write();
    CREATE TABLE stamped (stamp text DEFAULT remember());
    CREATE TABLE counted (id serial, name text);
    CREATE VIEW inner_view AS SELECT set_config('app.value', 'x', false);
    CREATE VIEW outer_view AS TABLE inner_view;
    CREATE VIEW plain_view AS SELECT lower(owner) FROM note
"""
ROLE = f"r{os.getpid()}"
DATABASE = new_database(SCHEMA.format(role=ROLE))
Note = set_up(
    ["django.contrib.postgres", "vthreads.django"],
    default={**DATABASE, "OPTIONS": {"pool": {"min_size": 1, "max_size": 2}}},
    impatient={**DATABASE, "OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 0.3}}},
    unconfigured={**DATABASE, "CONN_MAX_AGE": 60, "OPTIONS": {"assume_role": ROLE}},
    unpooled={**DATABASE, "OPTIONS": {"pool": False}},
    unreachable={**DATABASE, "PORT": free_port()},
    sqlite={"ENGINE": "django.db.backends.sqlite3", "NAME": ""},
)


def lent(alias="default"):
    return len(connections[alias].pool._vthreads_lender._loans)


@pytest.fixture(autouse=True)
def whole_pool():
    yield
    connections.close_all()
    until(lambda: not lent())
    assert connection.pool.max_size == 2


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT 1;",
        "(SELECT 'set_config(' AS \"nextval(\") -- ; SET a = 1",
        "/* LISTEN a; */ WITH t(a) AS (VALUES (E'\\'')) SELECT count(*) FROM t WHERE a = ('b')",
        "SELECT pg_advisory_xact_lock(1), pg_sleep(0), random(), 'a=>b'::hstore -> 'a'",
        "INSERT INTO public.counted (name) VALUES ('a') ON CONFLICT DO NOTHING",
        "UPDATE note SET value = 1 WHERE false",
        "SELECT * FROM watched FOR UPDATE",
        "TABLE plain_view",
        "SHOW work_mem",
        "SET LOCAL work_mem = 100",
        "NOTIFY a",
        sql.SQL("SELECT {}").format(1),
    ],
)
def test_a_statement_without_state_gives_its_connection_back(statement):
    run(statement)
    assert not lent()


@pytest.mark.parametrize(
    "statement",
    [
        "set work_mem = 100",
        "SET LOCAL app.value = 1",
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
        "SELECT PG_CATALOG.\"set_config\" /* */ ('app.value', 'x', true)",
        "UPDATE pg_settings SET setting = '100' WHERE name = 'work_mem'",
        "CREATE TEMP TABLE a ()",
        "SELECT 1 INTO TEMP a",
        "EXPLAIN ANALYZE CREATE TEMP TABLE a AS SELECT 1",
        "SELECT pg_advisory_lock(1)",
        "SELECT pg_backend_pid()",
        "SELECT setseed(0)",
        "SELECT nextval('counted_id_seq')",
        "LISTEN a",
        "PREPARE a AS SELECT 1",
        "DECLARE a CURSOR WITH HOLD FOR SELECT 1",
        "DO $$ BEGIN END $$",
        "SELECT 1; LISTEN a",
        "SELECT '\\', pg_advisory_lock(1) --'",
        "SELECT /* /* */ ' */ pg_advisory_lock(1) --'",
        "SELECT $a$'$a$, pg_advisory_lock(1) --'",
        "SELECT remember()",
        "TABLE outer_view",
        "INSERT INTO watched VALUES (NULL)",
        "DELETE FROM parent",
        "INSERT INTO stamped DEFAULT VALUES",
        b"LISTEN a",
    ],
)
def test_a_statement_that_may_leave_state_keeps_its_connection_until_the_request_ends(statement):
    run(statement)
    assert lent() == 1
    kept = connection.connection.pgconn
    request_finished.send(None)
    assert not lent() and kept.status == psycopg.pq.ConnStatus.BAD
    assert run("SELECT current_setting('app.value', true), pg_try_advisory_xact_lock(1)") == [
        (None, True)
    ]


def test_the_orm_holds_nothing_between_statements():
    note = Note.objects.create(owner="orm", value=1)
    Note.objects.bulk_create([Note(owner="orm", value=n) for n in range(3)])
    Note.objects.update_or_create(id=note.id, defaults={"value": F("value") + 1})
    notes = Note.objects.filter(owner__icontains="or", value__in=Note.objects.values("value"))
    assert notes.annotate(
        a=Coalesce(Lower("owner"), Cast(Value(1), Note._meta.get_field("owner"))),
        b=Window(RowNumber(), order_by="id"),
        c=Now(),
        d=Random(),
    )
    assert notes.aggregate(n=Count("id", distinct=True))["n"] == len(list(notes.iterator())) == 4
    assert list(Note.objects.raw("SELECT * FROM note")) and notes.delete()[0] == 4
    assert connection.ops.compose_sql("%s", ["a"]) == "'a'"
    assert run("SELECT 'a=>b'::hstore") == [({"a": "b"},)]
    assert not lent()


def test_a_transaction_holds_a_connection_from_its_first_statement_until_its_hooks():
    seen = []
    with transaction.atomic():
        assert not lent()
        transaction.on_commit(lambda: seen.append(lent()))
        assert run("SELECT txid_current()") == run("SELECT txid_current()")
    run("BEGIN")
    assert lent() == 1
    run("ROLLBACK")
    assert seen == [0] and not lent()


def test_a_cursor_holds_a_connection_until_its_rows_are_read_or_it_is_dropped():
    cursor = connection.cursor()
    assert cursor.rowcount == -1 and cursor.description is None and not lent()
    cursor.execute("SELECT generate_series(1, 2) AS n")
    assert cursor.fetchone() == (1,) and lent() == 1
    assert cursor.fetchone() == (2,) and not lent()
    cursor.scroll(-1)
    assert cursor.description[0].name == "n" and cursor.fetchall() == [(2,)]
    cursor.execute("SELECT 1")
    del cursor
    assert not lent()


def test_a_cursor_keeps_its_result_when_it_comes_to_need_a_connection():
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO counted (name) VALUES ('a'), ('b')")
        assert cursor.mogrify("%s", [1]) == "1" and cursor.rowcount == 2
        with cursor.copy("COPY (SELECT 1) TO STDOUT") as copy:
            assert list(copy.rows()) == [("1",)]


def test_a_server_side_cursor_that_is_left_open_reaches_no_other_session():
    cursor = connection.chunked_cursor()
    cursor.execute("SELECT 1")
    with contextlib.suppress(Exception), transaction.atomic(), cursor:
        run("SELECT 1 / 0")
    assert run("SELECT count(*) FROM pg_cursors WHERE is_holdable") == [(1,)] and lent() == 1


def test_the_raw_connection_is_kept_but_what_monitoring_agents_read_is_free():
    connection.ensure_connection()
    raw = connection.connection
    assert isinstance(raw, psycopg.Connection) and not hasattr(raw, "get_dsn_parameters")
    assert raw.info.dbname == DATABASE["NAME"] and not lent()
    raw.add_notice_handler(print)
    assert lent() == 1 and run("SELECT pg_backend_pid()") == [(raw.info.backend_pid,)]


def test_receivers_and_wrappers_run_as_often_as_in_plain_django():
    calls = []

    def on_connect(connection, **details):
        calls.append("connect")
        run("SET work_mem = 99")

    def wrapper(execute, statement, *args):
        calls.append(statement)
        return execute(statement, *args)

    run("SELECT 1")  # After this, contrib.postgres knows its types.
    connection.close()
    connection_created.connect(on_connect)
    try:
        with connection.execute_wrapper(wrapper):
            assert run("SHOW work_mem") == run("SHOW work_mem") == [("99kB",)]
    finally:
        connection_created.disconnect(on_connect)
    assert calls == ["connect", "SET work_mem = 99", "SHOW work_mem", "SHOW work_mem"]


def test_the_last_values_of_sequences_follow_their_thread():
    everyone = threading.Barrier(10)

    def insert_and_ask():
        ((counted,),) = run("INSERT INTO counted (name) VALUES ('a') RETURNING id")
        note = Note.objects.create(owner="sequences", value=1)
        everyone.wait(PATIENCE)
        ask = "SELECT pg_catalog.lastval(), currval(pg_get_serial_sequence(%s, 'id')), 'lastval()'"
        assert run(ask, ["counted"]) == [(note.id, counted, "lastval()")]
        run(f"DO $$ BEGIN ASSERT currval('counted_id_seq') = {counted}; END $$")
        assert run("SELECT nextval('counted_id_seq')") == run("SELECT lastval()")

    results([quiet().start(insert_and_ask) for _ in range(10)])
    with pytest.raises(OperationalError, match="not yet defined"):
        run("SELECT lastval()")


def test_a_trigger_that_the_program_adds_is_noticed_at_once():
    run("CREATE TABLE late (id int)")
    connection.close()
    run("INSERT INTO late VALUES (1)")
    assert not lent()
    run("CREATE TRIGGER watch AFTER INSERT ON late EXECUTE FUNCTION on_write()")
    connection.close()
    run("INSERT INTO late VALUES (1)")
    assert lent() == 1


def in_scope(hold, child):
    with vthreads.TaskScope() as scope:
        hold()
        scope.fork(child)


def in_scope_before_holding(hold, child):
    is_holding = threading.Event()
    with vthreads.TaskScope() as scope:
        scope.fork(lambda: is_holding.wait() and child())
        hold()
        is_holding.set()


def in_shared_executor(hold, child, executor=ThreadPoolExecutor(10)):  # noqa: B008
    hold()
    executor.submit(child).result()


def through_queue(hold, child):
    hold()
    answers = queue.Queue()
    threading.Thread(target=lambda: answers.put(child())).start()
    answers.get()


@pytest.mark.parametrize(
    "wait", [in_scope, in_scope_before_holding, in_shared_executor, through_queue]
)
def test_parents_with_session_state_do_not_deadlock_their_children(wait):
    sizes, both_hold = [], threading.Barrier(2)

    def hold():
        run("SET work_mem = 99")
        both_hold.wait(PATIENCE)

    def child():
        with transaction.atomic():
            assert run("SHOW work_mem") != [("99kB",)]
            sizes.append(lent())

    results([quiet().start(wait, hold, child) for _ in range(6)])
    assert len(sizes) == 6 and max(sizes) == 3


def test_a_parent_in_a_transaction_is_named_in_the_error():
    connections["impatient"].pool.open(wait=True)
    with transaction.atomic("impatient"):
        run("SELECT 1", using="impatient")
        with pytest.raises(OperationalError, match="parent holds a transaction"):
            quiet().start(run, "SELECT 1", using="impatient").result(PATIENCE)


def test_threads_that_are_not_children_wait_and_can_be_interrupted():
    release = threading.Event()
    holders = [quiet().start(lambda: run("LISTEN a") and release.wait()) for _ in range(2)]
    until(lambda: lent() == 2)
    waiter = quiet().start(run, "SELECT 1")
    until(lambda: connection.pool.get_stats()["requests_waiting"] == 1)
    with pytest.raises(TimeoutError), vthreads.timeout(0.6):
        run("SELECT 1")
    assert waiter.is_alive() and lent() == 2
    release.set()
    assert results([waiter, *holders])[0] == [(1,)]


@pytest.mark.parametrize("alias", ["default", "unpooled", "sqlite"])
@pytest.mark.parametrize("builder", [vthreads.Thread.of_virtual, vthreads.Thread.of_platform])
def test_a_threads_connection_is_closed_when_it_ends(alias, builder, tmp_path, no_collection):
    connections.settings["sqlite"]["NAME"] = tmp_path / "db"

    def leave_a_transaction_open():
        transaction.set_autocommit(False, alias)
        run("SELECT 1", using=alias)
        return connections[alias]

    database = builder().start(leave_a_transaction_open).result(PATIENCE)
    until(lambda: database.connection is None)


def test_a_dropped_copy_gives_its_connection_back():
    connection.copy().cursor().execute("LISTEN a")
    gc.collect()
    until(lambda: not lent())


def test_a_database_without_a_pool_gets_one():
    assert run("SELECT current_user::text", using="unconfigured") == [(ROLE,)]
    assert connections["unconfigured"].pool.max_size == 20 and not lent("unconfigured")
    assert connections["unpooled"].pool is None


def test_an_unreachable_server_gives_the_usual_error():
    with pytest.raises(OperationalError, match="Connection refused"):
        connections["unreachable"].ensure_connection()
    connections["unreachable"].close_pool()


def test_connections_that_the_server_has_ended_are_not_used():
    run("SELECT 1")
    until(lambda: (stats := connection.pool.get_stats())["pool_available"] == stats["pool_size"])
    with connect("postgres") as server:
        ending = "SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity WHERE datname = %s"
        assert server.execute(ending, [DATABASE["NAME"]]).rowcount
    assert run("SELECT 1") == [(1,)]


def test_a_copy_with_other_settings_does_not_use_the_pool():
    other = connection.copy()
    other.settings_dict["NAME"] = "template1"
    with contextlib.closing(other), other.cursor() as cursor:
        assert cursor.execute("SELECT current_database()::text").fetchall() == [("template1",)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_a_pool_of_its_own():
    request_started.send(None)
    ask = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    parents = run(ask)
    if not (child := os.fork()):
        status = 2
        try:
            status = run("SELECT pg_backend_pid()")[0] in parents
            connection.close()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and run("SELECT 1") == [(1,)]
