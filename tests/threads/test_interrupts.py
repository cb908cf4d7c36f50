"""Interrupts and timeouts end any wait, and leave locks and queues sound."""

import concurrent.futures
import functools
import queue
import select
import socket
import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE, quiet, results, until, until_parked
from vthreads import Interrupted, Thread


def held_lock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


def full_queue():
    bounded = queue.Queue(1)
    bounded.put(1)
    bounded.put(2)


def silent_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.recv(1)


WAITS = {
    "sleep": lambda: time.sleep(100),
    "park": vthreads.park,
    "lock": held_lock,
    "event": lambda: threading.Event().wait(),
    "semaphore": lambda: threading.Semaphore(0).acquire(),
    "barrier": lambda: threading.Barrier(2).wait(),
    "get": lambda: queue.Queue().get(),
    "put": full_queue,
    "simple queue": lambda: queue.SimpleQueue().get(),
    "future": lambda: concurrent.futures.Future().result(),
    "join": lambda: threading.main_thread().join(),
    "socket": silent_socket,
    "select": lambda: select.select([], [], []),
}
waits = pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
kinds = pytest.mark.parametrize("builder", [Thread.of_virtual, Thread.of_platform])


@waits
@kinds
def test_an_interrupt_ends_a_wait_once(builder, wait):
    def body():
        with pytest.raises(Interrupted):
            wait()
        time.sleep(0.001)

    thread = quiet(builder()).start(body)
    until_parked(thread)
    thread.interrupt()
    thread.result(PATIENCE)


@waits
def test_a_timeout_ends_a_wait_on_any_thread(wait):
    def body():
        with pytest.raises(TimeoutError), vthreads.timeout(0.005):
            wait()

    plain = threading.Thread(target=body)
    plain.start()
    plain.join()
    if wait is not WAITS["join"]:
        body()


@kinds
def test_an_interrupt_before_the_start_is_kept(builder):
    thread = builder().unstarted(time.sleep, 100)
    thread.interrupt()
    thread.start()
    with pytest.raises(Interrupted):
        thread.result(PATIENCE)


def test_a_plain_thread_can_be_interrupted_and_unparked():
    steps = []
    thread = threading.Thread(target=lambda: (vthreads.park(), steps.append(1), time.sleep(100)))
    thread.start()
    vthreads.unpark(thread)
    until(lambda: steps)
    vthreads.interrupt(thread)
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_uninterruptible_puts_an_interrupt_off(start):
    def body():
        with vthreads.uninterruptible():
            threading.current_thread().interrupt()
            time.sleep(0.005)
            with pytest.raises(TimeoutError), vthreads.timeout(0.005):
                time.sleep(100)
        with pytest.raises(Interrupted):
            time.sleep(0)

    start(body).result(PATIENCE)


def test_timeouts_nest_and_pass_through_error_handlers(start):
    def body():
        with pytest.raises(TimeoutError, match="0.01 s"), vthreads.timeout(0.01):
            try:
                with vthreads.timeout(100):
                    time.sleep(100)
            except OSError:
                pytest.fail("the outer timeout was taken for the inner one")

    start(body).result(PATIENCE)


def test_an_undelivered_timeout_is_withdrawn(start):
    def body():
        with vthreads.timeout(0):
            total = sum(range(100))
        time.sleep(0.001)
        return total

    assert start(body).result(PATIENCE) == 4950


def test_an_interrupted_condition_retakes_its_lock(start):
    condition = threading.Condition()

    def body():
        with condition, condition:
            with pytest.raises(Interrupted):
                condition.wait()
            return condition._lock._recursion_count()

    thread = start(body)
    until_parked(thread)
    with condition:
        thread.interrupt()
        until(lambda: thread.state.name == "BLOCKED")
    assert thread.result(PATIENCE) == 2


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_an_item_is_delivered_or_goes_to_the_next_consumer(start, kind):
    def consume(items):
        try:
            return items.get()
        except Interrupted:
            return None

    for _ in range(20):
        items = kind()
        first = start(consume, items)
        until_parked(first)
        second = start(consume, items)
        until_parked(second)
        first.interrupt()
        items.put("item")
        if first.result(PATIENCE):
            items.put(None)
        assert [item for item in results([first, second]) if item] == ["item"]


def test_an_interrupt_spares_the_waits_of_threading_round_a_platform_threads_run(monkeypatch):
    def waiting_first(method):
        return lambda thread: (vthreads.sleep(0.001), method(thread))

    def work():
        with pytest.raises(vthreads.Interrupted):
            vthreads.sleep(PATIENCE)
        vthreads.interrupt(threading.current_thread())
        return "ran"

    thread = vthreads.Thread.of_platform().unstarted(work)
    for name in "_set_native_id", "_delete":
        method = waiting_first(getattr(threading.Thread, name))
        monkeypatch.setattr(thread, name, functools.partial(method, thread))
    thread.interrupt()
    thread.start()
    assert thread.result(PATIENCE) == "ran"
    until(lambda: thread not in threading.enumerate())
