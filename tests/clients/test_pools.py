"""Deadlines that fall anywhere leave a connection pool whole, and fail nobody else's request."""

import contextlib
import random
import sqlite3
import time
from types import SimpleNamespace

import pytest

import vthreads
from tests.clients.stand_in_servers import Http, Mongo, serving
from tests.support import PATIENCE, program, quiet, results, until, until_parked

SIZE = 3
LONGEST_DELAY = 0.004

# Each fixture gives `ask(token, delay)`, which echoes, and `hold()`, which takes a connection.


@pytest.fixture
def database(postgres_port):
    return f"postgres@127.0.0.1:{postgres_port}/postgres"


@pytest.fixture(params=["block", "checked", "by hand"])
def psycopg_pool(request, package, database):
    kind = package("psycopg_pool").ConnectionPool
    check = kind.check_connection if request.param == "checked" else None
    options = {"min_size": 1, "max_size": SIZE, "timeout": PATIENCE, "check": check}

    @contextlib.contextmanager
    def by_hand():
        connection = pool.getconn()
        try:
            yield connection
        finally:
            pool.putconn(connection)

    def ask(token, delay):
        with by_hand() if request.param == "by hand" else pool.connection() as connection:
            return connection.execute("SELECT %s, pg_sleep(%s)", [token, delay]).fetchone()[0]

    with kind(f"postgresql://{database}", **options) as pool:
        yield SimpleNamespace(ask=ask, hold=pool.connection, pool=pool)


@pytest.fixture(params=["psycopg", "psycopg2"])
def sqlalchemy(request, package, database):
    library = package("sqlalchemy")
    package(request.param)
    options = {"pool_size": SIZE - 1, "max_overflow": 1, "pool_timeout": PATIENCE}
    url = f"postgresql+{request.param}://{database}"
    engine = library.create_engine(url, pool_pre_ping=True, **options)

    def ask(token, delay):
        with engine.connect() as connection:
            query = library.text("SELECT :token, pg_sleep(:delay)")
            return connection.scalar(query, {"token": token, "delay": delay})

    yield SimpleNamespace(ask=ask, hold=engine.connect)
    engine.dispose()


@pytest.fixture
def urllib3(package):
    @contextlib.contextmanager
    def hold():
        response = pool.request("GET", "/held/0", preload_content=False, pool_timeout=PATIENCE)
        yield
        response.read()

    def ask(token, delay):
        return pool.request("GET", f"/{token}/{delay}", pool_timeout=PATIENCE).data.decode()

    kind = package("urllib3").HTTPConnectionPool
    with serving(Http) as port, kind("127.0.0.1", port, maxsize=SIZE, block=True) as pool:
        pool.retries = False
        yield SimpleNamespace(ask=ask, hold=hold)


@pytest.fixture
def httpx(package):
    library = package("httpx")
    options = {"limits": library.Limits(max_connections=SIZE), "timeout": PATIENCE}
    with serving(Http) as port, library.Client(trust_env=False, verify=False, **options) as client:
        client.base_url = f"http://127.0.0.1:{port}"
        yield SimpleNamespace(
            ask=lambda token, delay: client.get(f"/{token}/{delay}").text,
            hold=lambda: client.stream("GET", "/held/0"),
        )


@pytest.fixture
def redis(package, redis_port):
    library = package("redis")
    options = {"host": "127.0.0.1", "port": redis_port, "timeout": PATIENCE}
    pool = library.BlockingConnectionPool(max_connections=SIZE, **options)
    client = library.Redis(connection_pool=pool)

    def ask(token, delay):
        if delay < LONGEST_DELAY / 2:
            return client.echo(token).decode()
        return client.pipeline().ping().echo(token).execute()[1].decode()

    yield SimpleNamespace(ask=ask, hold=client.client)
    pool.disconnect()


@pytest.fixture
def pymongo(package):
    library = package("pymongo")
    options = {"maxPoolSize": SIZE, "waitQueueTimeoutMS": 1000 * PATIENCE, "directConnection": True}
    with (
        serving(Mongo, bson=package("bson")) as port,
        library.MongoClient("127.0.0.1", port, **options) as client,
    ):
        client.admin.command("ping")
        (server,) = client._topology._servers.values()
        yield SimpleNamespace(
            ask=lambda token, delay: client.admin.command("echo", token, delay=delay)["token"],
            hold=server.pool.checkout,
        )


def hold_all(pool):
    stack = contextlib.ExitStack()
    with vthreads.timeout(PATIENCE / 2):
        for _ in range(SIZE):
            stack.enter_context(pool.hold())
    return stack


def assert_whole(pool):
    """It has every one of its connections, and no more."""
    with hold_all(pool), pytest.raises(TimeoutError), vthreads.timeout(0.05), pool.hold():
        pass
    assert pool.ask("last", 0) == "last"


def storm(pool, seed=0, rounds=60):
    def hasty(number):
        chance, missed = random.Random(f"{seed} {number}"), 0
        for turn in range(rounds):
            token, delay = f"hasty{number}x{turn}", chance.uniform(0, LONGEST_DELAY)
            seconds = chance.choice([0, 0.001, 0.01, 0.05]) * chance.random()
            try:
                with vthreads.timeout(seconds, force=turn % 2):
                    assert pool.ask(token, delay) == token
            except TimeoutError:
                missed += 1
        return missed

    def patient(number):
        while any(thread.is_alive() for thread in threads):
            assert pool.ask(f"patient{number}", 0.001) == f"patient{number}"

    with vthreads.Scheduler(2) as scheduler:
        start = vthreads.Thread.of_virtual().daemon(True).scheduler(scheduler).start
        threads = [start(hasty, number) for number in range(8)]
        results([start(patient, number) for number in range(2)])
    assert sum(results(threads)) > 0
    assert_whole(pool)


@pytest.mark.slow
def test_psycopgs_pool(psycopg_pool):
    storm(psycopg_pool)


def test_an_interrupted_connect_leaves_its_slot_to_a_thread_that_waits(package):
    delays = [0, PATIENCE]
    pool = package("sqlalchemy").QueuePool(
        lambda: time.sleep(delays.pop()) or sqlite3.connect(":memory:", check_same_thread=False),
        pool_size=1,
        max_overflow=0,
        timeout=2 * PATIENCE,
    )
    until_parked(connecting := quiet().start(pool.connect))
    until_parked(waiting := quiet().start(pool.connect))
    connecting.interrupt()
    waiting.result(PATIENCE).close()
    assert (pool.checkedin(), pool.checkedout()) == (1, 0)


@pytest.mark.slow
def test_sqlalchemys_pool(sqlalchemy, no_collection):
    storm(sqlalchemy)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["urllib3", "httpx", "redis", "pymongo"])
def test_the_pool_of(library, request):
    storm(request.getfixturevalue(library))


def test_a_client_that_has_left_psycopgs_queue_is_not_counted(psycopg_pool):
    psycopg_pool.pool.max_waiting = 1
    with hold_all(psycopg_pool):
        for _ in range(3):
            with pytest.raises(TimeoutError), vthreads.timeout(0.001):
                psycopg_pool.ask("late", 0)
    assert_whole(psycopg_pool)


def test_sqlalchemy_regains_a_connection_whose_rollback_on_return_is_interrupted(
    package, no_collection
):
    library = package("sqlalchemy")
    pool = library.QueuePool(lambda: SimpleNamespace(rollback=vthreads.park, close=int))
    connection = pool.connect()
    with pytest.raises(TimeoutError), vthreads.timeout(0):
        connection.close()
    assert pool.checkedout() == 0 and pool.checkedin() == 1


def test_httpx_regains_a_connection_that_it_gave_to_a_request_as_that_left(package, alone):
    with serving(Http) as port, package("httpcore").ConnectionPool(max_connections=1) as pool:
        url = f"http://127.0.0.1:{port}/token/0"

        def body():
            with pool.stream("GET", url):  # The unread connection is closed as the block ends.
                leaver = vthreads.spawn(pool.request, "GET", url)
                until_parked(leaver)
                with pool._optional_thread_lock:
                    leaver.interrupt()
                    until(lambda: leaver.state.name == "BLOCKED")
                    pool._connections.clear()
                    pool._assign_requests_to_connections()
                leaver.join()
            with vthreads.timeout(PATIENCE / 2):
                return pool.request("GET", url).content

        assert alone(body).result(PATIENCE) == b"token"


def test_a_pool_that_was_made_before_patching_is_adapted(package):
    def check():
        import inspect

        import urllib3

        import vthreads

        pool = urllib3.HTTPConnectionPool("127.0.0.1", 1, maxsize=1, block=True)
        pool._get_conn()
        vthreads.patch_all()
        with vthreads.move_on_after(0.01):
            pool.request("GET", "/")
        assert pool.pool.empty()
        assert "method" in inspect.signature(pool.urlopen).parameters

    package("urllib3")
    program(check)


def test_libraries_with_other_insides_are_left_alone():
    def check():
        import sys
        import types

        import vthreads

        class Pool:
            def getconn(self, *args, **kwargs):
                return args, kwargs

        for name in "httpcore._sync.connection_pool", "psycopg_pool.pool", "urllib3.connectionpool":
            module = sys.modules[name] = types.ModuleType(name)
            module.ConnectionPool = module.HTTPConnectionPool = Pool
            module.PoolTimeout = TimeoutError
        vthreads.patch_all()
        assert Pool().getconn(1, new=2) == ((1,), {"new": 2})
        assert not hasattr(Pool, "urlopen")

    program(check)


def test_a_forced_deadline_stops_a_callback_and_not_the_client_around_it(alone):
    client = {"__name__": "redis.client"}
    source = """def run(callback, done):
        import json, time
        end = time.monotonic() + 0.1
        while time.monotonic() < end:
            json.loads(json.dumps([1]))
        done.append(True)
        callback()"""
    exec(source, client)

    def spin():
        while True:
            pass

    def body():
        with vthreads.move_on_after(0, force=True):
            client["run"](spin, done)

    done = []
    alone(body).result(PATIENCE)
    assert done
