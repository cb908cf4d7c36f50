"""mix.py plain|shared|virtual SEED THREADS: print what each thread of a random program has seen.

A thread touches only its own rows and locks, so what it sees does not depend on the schedule. Plain
Django gives each a connection of its own. With the app they all share three.
"""

import contextlib
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from django.core.signals import request_finished
from django.db import Error, connection, transaction

import vthreads
from tests.clients.django_app import connect, new_database, run, set_up
from tests.support import until

MODE, SEED, THREADS, POOL = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), 3
SCHEMA = """
    CREATE FUNCTION remember(value text) RETURNS text STABLE LANGUAGE sql
        AS $$ SELECT set_config('app.value', value, false) $$;
    CREATE SEQUENCE ticket
"""


class UndoError(Exception):
    pass


class Actor:
    """One thread's script. Each public method is a step, and returns what it has seen."""

    def __init__(self, name, depth):
        self._name, self._depth, self._seen = name, depth, []
        self._random = random.Random(f"{SEED}-{name}")
        self._notes = Note.objects.filter(owner=name).order_by("value")
        self._last_id = None

    def _steps(self, count):
        for _ in range(count):
            is_stateful = self._random.random() < 0.06
            step = self._random.choice(STATEFUL if is_stateful else STATELESS)
            self._seen.append((step, getattr(self, step)()))
            time.sleep(self._random.choice([0, 0, 0.001]))

    def _perform(self):
        self._steps(25)
        self._seen.append(self.look())
        if MODE == "plain":
            connection.close()
        return self._seen

    def _number(self):
        return self._random.randrange(1000)

    def _attempt(self, sql):
        block = transaction.atomic() if connection.in_atomic_block else contextlib.nullcontext()
        try:
            with block:
                return run(sql)
        except Error as error:
            return type(error.__cause__).__name__

    def insert(self):
        self._last_id = Note.objects.create(owner=self._name, value=self._number()).id

    def update(self):
        return self._notes.filter(value__gt=self._number()).update(value=self._number())

    def look(self):
        state = """SELECT current_setting('app.value', true), current_setting('work_mem'),
            to_regclass('pg_temp.scratch') IS NULL, ARRAY(SELECT name FROM pg_prepared_statements),
            (SELECT count(*) FROM pg_cursors WHERE is_holdable)"""
        return run(state), list(self._notes.values_list("value"))

    def fail(self):
        return self._attempt("SELECT 1 / 0")

    def atomic(self):
        if len(connection.atomic_blocks) < 3:
            with contextlib.suppress(UndoError), transaction.atomic():
                transaction.on_commit(lambda: self._seen.append(self._notes.count()))
                self._steps(3)
                if self._number() % 2:
                    raise UndoError

    def without_autocommit(self):
        if connection.get_autocommit():
            transaction.set_autocommit(False)
            self.insert()
            self._random.choice([transaction.commit, transaction.rollback])()
            transaction.set_autocommit(True)

    def iterate(self):
        values = []
        for note in self._notes.iterator(chunk_size=2):
            values.append(note.value)
            if self._number() < 100:
                values.append(self.children())
        return values

    def cursor(self):
        with connection.cursor() as cursor:
            cursor.execute("SELECT ARRAY[n] AS one FROM generate_series(1, 3) n")
            seen = [cursor.fetchone(), self.look(), list(cursor), cursor.description[0].name]
            cursor.execute("UPDATE note SET value = value + 1 WHERE owner = %s", [self._name])
            return seen, cursor.rowcount

    def children(self):
        if self._depth == 2 or not connection.get_autocommit() or self._number() < 750:
            return None
        name = f"{self._name}.{self._number()}.{len(self._seen)}"
        return together([Actor(f"{name}.{n}", self._depth + 1) for n in range(2)])

    def deadline(self):
        seconds = self._random.choice([0, 0.002, 0.01])
        block = transaction.atomic() if connection.in_atomic_block else contextlib.nullcontext()
        with contextlib.suppress(TimeoutError), block:
            if MODE != "virtual":
                raise TimeoutError
            with vthreads.timeout(seconds):
                return run("SELECT pg_sleep(30)")

    def end_request(self):
        if not connection.in_atomic_block:
            request_finished.send(None)
            self._last_id = None

    def set(self):
        value = self._number() + 100
        return run(
            self._random.choice(
                [
                    f"SET work_mem = {value}",
                    f"SET LOCAL app.value = {value}",
                    f"SELECT set_config('app.value', '{value}', false)",
                    f"SELECT remember('{value}')",
                    f"SELECT 1; SET app.value = {value}",
                ]
            )
        )

    def temporary_table(self):
        return self._attempt("SELECT 1 INTO TEMP scratch"), self._attempt("TABLE scratch")

    def prepare(self):
        return self._attempt("PREPARE one AS SELECT 1"), self._attempt("EXECUTE one")

    def lock(self):
        function = self._random.choice(["pg_try_advisory_lock", "pg_advisory_unlock"])
        return run(f"SELECT {function}(hashtextextended(%s, 0))", [self._name])

    def listen(self):
        return run(f"LISTEN c{self._number()}"), run("SELECT pg_listening_channels()")

    def raw(self):
        connection.ensure_connection()
        connection.connection.pgconn.exec_(b"SET work_mem = 77")

    def sequence(self):
        found = self._attempt("SELECT lastval(), currval('note_id_seq')")
        return found if self._last_id is None else found == [(self._last_id, self._last_id)]


STATELESS = ["insert", "update", "look", "fail", "atomic", "without_autocommit", "iterate"]
STATELESS += ["cursor", "children", "deadline", "end_request"]
STATEFUL = ["set", "set", "temporary_table", "prepare", "lock", "listen", "raw", "sequence"]


def together(actors):
    if MODE == "virtual":
        with vthreads.TaskScope() as scope:
            forks = [scope.fork(actor._perform) for actor in actors]
        return [fork.result() for fork in forks]
    with contextlib.ExitStack() as stack:
        executors = {actor: stack.enter_context(ThreadPoolExecutor(1)) for actor in actors}
        futures = [executor.submit(actor._perform) for actor, executor in executors.items()]
        for executor in executors.values():  # Each thread ends as soon as its actor has.
            executor.shutdown(wait=False)
    return [future.result() for future in futures]


def check_that_the_pool_is_whole():
    pool = connection.pool
    until(lambda: pool.get_stats()["pool_available"] == pool.get_stats()["pool_size"])
    assert pool.max_size == POOL and not pool.get_stats()["requests_waiting"]
    fresh = connect(database["NAME"])
    state = "SELECT current_setting('app.value', true), current_setting('work_mem'),"
    state += " pg_my_temp_schema(), ARRAY(SELECT pg_listening_channels()),"
    state += " ARRAY(SELECT name FROM pg_cursors), (SELECT count(*) FROM pg_locks"
    state += " WHERE locktype = 'advisory' AND pid = pg_backend_pid())"
    for each in [pool.getconn() for _ in range(POOL)]:
        assert each.execute(state).fetchall() == fresh.execute(state).fetchall()


if MODE == "virtual":
    vthreads.patch_all()
database = new_database(SCHEMA)
if MODE != "plain":
    database["OPTIONS"] = {"pool": {"min_size": 1, "max_size": POOL}}
Note = set_up([] if MODE == "plain" else ["vthreads.django"], default=database)
print(json.dumps(together([Actor(str(n), 0) for n in range(THREADS)])))
if MODE != "plain":
    check_that_the_pool_is_whole()
