"""Virtual time: who follows it, and who does not."""

import asyncio
import dataclasses
import datetime
import http.server
import multiprocessing
import os
import queue
import sched
import select
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import requests
import urllib3

import vthreads
from tests.support import PATIENCE, program
from vthreads.testing import settle, simulate

HOUR = 3600


@dataclasses.dataclass
class Stamped:
    at: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)


def elapsed(fn):
    """The virtual seconds that `fn` takes."""

    def timed():
        began = time.monotonic()
        fn()
        return time.monotonic() - began

    return simulate(timed)


CLOCKS = {
    "time": time.time,
    "monotonic": time.monotonic,
    "perf_counter": time.perf_counter,
    "time_ns": lambda: time.time_ns() / 10**9,
    "monotonic_ns": lambda: time.monotonic_ns() / 10**9,
    "perf_counter_ns": lambda: time.perf_counter_ns() / 10**9,
    "clock_gettime": lambda: time.clock_gettime(time.CLOCK_MONOTONIC),
    "localtime": lambda: time.mktime(time.localtime()),
    "strftime": lambda: int(time.strftime("%s")),
    "now": lambda: datetime.datetime.now().timestamp(),
    "now in a zone": lambda: datetime.datetime.now(tz=datetime.UTC).timestamp(),
    "today": lambda: datetime.datetime.today().timestamp(),
    "now, bound earlier": lambda: Stamped().at.timestamp(),
}


@pytest.mark.parametrize("clock", CLOCKS.values(), ids=CLOCKS)
def test_a_clock_follows_the_simulation_and_is_real_afterwards(clock):
    def main():
        began = clock()
        time.sleep(HOUR)
        return clock() - began

    before = clock()
    assert simulate(main) == HOUR
    assert 0 <= clock() - before < PATIENCE


def test_the_date_follows():
    def main():
        first = datetime.date.today()
        time.sleep(10 * 24 * HOUR)
        return (datetime.date.today() - first).days

    assert simulate(main) in (9, 10, 11)  # Summer time may begin or end.


def expires(error, fn, *args, **kwargs):
    with pytest.raises(error):
        fn(*args, **kwargs)


def held_lock():
    lock = threading.Lock()
    lock.acquire()
    assert not lock.acquire(timeout=HOUR)


def timer():
    fired = threading.Event()
    threading.Timer(HOUR, fired.set).start()
    fired.wait()


def scheduler():
    events = sched.scheduler()
    events.enter(HOUR, 0, int)
    events.run()


def socket_pair():
    near, far = socket.socketpair()
    with near, far:
        near.settimeout(HOUR)
        expires(TimeoutError, near.recv, 1)


def connection():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), HOUR / 2) as client,
    ):
        expires(TimeoutError, client.recv, 1)
        with listener.accept()[0]:
            expires(TimeoutError, client.recv, 1)


def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(HOUR)
        expires(TimeoutError, server.accept)


def datagram():
    with socket.socket(type=socket.SOCK_DGRAM) as near, socket.socket(type=near.type) as far:
        far.bind(("127.0.0.1", 0))
        near.sendto(b"?", far.getsockname())
        near.settimeout(HOUR)
        expires(TimeoutError, near.recv, 1)


def pipe():
    reader, writer = os.pipe()
    assert select.select([reader], [], [], HOUR) == ([], [], [])
    os.close(reader)
    os.close(writer)


def scope():
    with pytest.raises(TimeoutError), vthreads.TaskScope(timeout=HOUR) as children:
        children.fork(time.sleep, 2 * HOUR)


def timeout_block():
    with pytest.raises(TimeoutError), vthreads.timeout(HOUR):
        threading.Event().wait()


def executor():
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(time.sleep, [HOUR / 2] * 6))


def event_loop():
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), HOUR / 2)
        await asyncio.to_thread(time.sleep, HOUR / 2)

    asyncio.run(main())


WAITS = {
    "event": lambda: threading.Event().wait(HOUR),
    "semaphore": lambda: threading.Semaphore(0).acquire(timeout=HOUR),
    "queue": lambda: expires(queue.Empty, queue.Queue().get, timeout=HOUR),
    "simple_queue": lambda: expires(queue.Empty, queue.SimpleQueue().get, timeout=HOUR),
    "future": lambda: expires(TimeoutError, Future().result, HOUR),
    **{
        fn.__name__: fn
        for fn in (held_lock, timer, scheduler, scope, timeout_block, executor, event_loop)
        + (socket_pair, connection, listener, datagram, pipe)
    },
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_of_an_hour_takes_an_hour_of_virtual_time(wait):
    assert elapsed(wait) == pytest.approx(HOUR, abs=0.01)


def test_no_sleep_seems_shorter_than_it_was_asked_to_be():
    def main():
        for thousandths in range(1, 200):
            began = time.monotonic()
            time.sleep(thousandths / 1000)
            assert 0 <= time.monotonic() - began - thousandths / 1000 < 1e-6

    simulate(main)


def test_deadlines_that_differ_only_by_rounding_fire_in_the_order_of_their_setting():
    def main():
        order = []

        def sleep(name, *lengths):
            for length in lengths:
                time.sleep(length)
            order.append(name)

        plans = [("c", 0.1, 0.1, 0.1), ("b", 0.1, 0.2), ("a", 0.3)]
        for thread in [vthreads.spawn(sleep, *plan) for plan in plans]:
            thread.join()
        return order

    assert simulate(main) == ["a", "b", "c"]


def test_a_loop_that_must_get_past_its_deadline_ends():
    def main():
        near, far = multiprocessing.Pipe()
        with near, far:
            assert not near.poll(0) and not near.poll(HOUR)
        deadline = time.time()
        while time.time() <= deadline:
            pass

    assert elapsed(main) == pytest.approx(HOUR, abs=0.01)


def test_asyncio_can_sleep_for_years():
    years = 2 * 365 * 24 * HOUR
    assert elapsed(lambda: asyncio.run(asyncio.sleep(years))) == pytest.approx(years)


def test_the_clock_stands_still_while_data_is_on_its_way():
    """Two small writes in a row meet Nagle's algorithm and a delayed acknowledgement."""

    def serve(listener):
        with listener.accept()[0] as peer:
            while peer.recv(1):
                peer.send(b"a")
                time.sleep(1)
                peer.send(b"b")

    def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            vthreads.spawn(serve, listener)
            with socket.create_connection(listener.getsockname(), 2) as client:
                for _ in range(50):
                    client.send(b"?")
                    assert client.recv(1) + client.recv(1) == b"ab"

    assert elapsed(main) == pytest.approx(50, abs=0.1)


def test_requests_retries_with_back_off_against_a_server_in_the_simulation():
    arrivals = []

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            arrivals.append(time.monotonic())
            if len(arrivals) == 1:
                time.sleep(100)  # The client gives up after 30 s.
                return
            self.send_response(503 if len(arrivals) < 5 else 200)
            self.end_headers()

        def log_message(self, *args):
            pass

    def main():
        retry = urllib3.Retry(total=5, backoff_factor=10, status_forcelist=[503])
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky)
        with server, requests.Session() as session:
            threading.Thread(target=server.serve_forever).start()
            session.trust_env = False
            session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
            response = session.get(f"http://127.0.0.1:{server.server_port}", timeout=30)
            server.shutdown()
        return response.status_code

    assert simulate(main) == 200
    assert [round(at - arrivals[0]) for at in arrivals] == [0, 30, 50, 90, 170]


def test_a_thread_outside_keeps_real_time():
    asked, answers = queue.SimpleQueue(), queue.SimpleQueue()
    outsider = vthreads.spawn(lambda: answers.put((asked.get(), time.time())))

    def main():
        time.sleep(HOUR)
        asked.put(time.time())
        return answers.get()

    virtual, real = simulate(main)
    outsider.join()
    assert virtual - real > HOUR - PATIENCE


def test_settle_lets_the_others_reach_their_waits_and_takes_no_time():
    def main():
        log, jobs = [], queue.Queue()
        vthreads.spawn(lambda: jobs.put(log.append("first")))
        vthreads.spawn(lambda: (jobs.get(), log.append("second"), time.sleep(1), log.append("no")))
        began = time.monotonic()
        settle()
        return log.copy(), time.monotonic() - began

    assert simulate(main) == (["first", "second"], 0)


def test_nothing_stays_patched_but_datetime_and_nothing_is_loaded_unasked():
    def script():
        import socket
        import sys
        import threading
        import time

        import vthreads

        assert not [name for name in sys.modules if "simulation" in name]
        from vthreads import testing

        try:
            testing.simulate(int)
        except RuntimeError as error:
            assert "patch_all()" in str(error)
        else:
            raise AssertionError
        vthreads.patch_all()

        def state():
            hooks = threading.excepthook, sys.gettrace(), sys.settrace.__self__
            return time.monotonic.__self__, dict(vars(socket.socket)), threading.Lock.acquire, hooks

        before = state()
        testing.explore(lambda: time.sleep(1), 2)
        assert state() == before

    program(script)
