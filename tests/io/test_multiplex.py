"""`select`, `selectors`, and so `asyncio`."""

import asyncio
import select
import selectors
import socket
import threading

import pytest

import vthreads
from tests.io.net.support import clog, outcome, parked, read_exactly
from tests.support import PATIENCE, results

KINDS = [
    getattr(selectors, f"{name}Selector")
    for name in ("Select", "Poll", "Epoll", "Kqueue")
    if hasattr(selectors, f"{name}Selector")
]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.__name__)
def selector(request, keep):
    return keep(request.param())


def test_a_selector_parks_until_one_socket_is_ready(run, selector, keep, timeout):
    pairs = [tuple(map(keep, socket.socketpair())) for _ in range(3)]
    keys = [selector.register(near, selectors.EVENT_READ) for near, _ in pairs]
    waiter = parked(run(selector.select, timeout))
    run(pairs[1][1].send, b"x")
    assert waiter.result(PATIENCE) == [(keys[1], selectors.EVENT_READ)]


@pytest.mark.parametrize("event", [selectors.EVENT_READ, selectors.EVENT_WRITE])
def test_one_socket_is_watched_for_two_events(run, selector, pair, event):
    near, far = pair
    backlog = clog(near)
    key = selector.register(near, selectors.EVENT_READ | selectors.EVENT_WRITE)
    waiter = parked(run(selector.select))
    if event == selectors.EVENT_READ:
        far.send(b"x")
    else:
        read_exactly(far, backlog)
    assert waiter.result(PATIENCE) == [(key, event)]


def test_a_selector_times_out_and_is_interrupted(run, selector, pair):
    selector.register(pair[0], selectors.EVENT_READ)
    waiter = parked(run(selector.select))
    waiter.interrupt()
    assert isinstance(outcome(waiter), vthreads.Interrupted)
    assert run(selector.select, 0.002).result(PATIENCE) == []


def test_urgent_data_ends_select(run, listener, keep):
    client = keep(socket.create_connection(listener.getsockname()))
    served = keep(listener.accept()[0])
    waiter = parked(run(select.select, [served], [], [served]))
    client.send(b"!", socket.MSG_OOB)
    client.send(b"x")  # the portable poller cannot watch for urgent data alone
    assert waiter.result(PATIENCE)[2] == [served]
    assert run(served.recv, 1, socket.MSG_OOB).result(PATIENCE) == b"!"


def test_a_regular_file_does_not_disturb_select(run, pair, keep):
    near, far = pair
    waiter = parked(run(select.select, [near], [], [keep(open(__file__))]))  # noqa: SIM115
    far.send(b"x")
    assert waiter.result(PATIENCE)[0] == [near]


def test_a_call_in_progress_ignores_changes_to_its_arguments(run, pair):
    near, far = pair
    watched, poller = [near], select.poll()
    poller.register(near, select.POLLIN)
    waiters = [parked(run(select.select, watched, [], [])), parked(run(poller.poll))]
    watched.clear()
    poller.unregister(near)
    far.send(b"x")
    assert results(waiters) == [([near], [], []), [(near.fileno(), select.POLLIN)]]


def test_a_poll_object_refuses_a_second_thread(run):
    poller = select.poll()
    waiter = parked(run(poller.poll))
    assert str(outcome(run(poller.poll, 0))) == "concurrent poll() invocation"
    waiter.interrupt()
    waiter.join(PATIENCE)
    assert poller.poll(0) == []


@pytest.mark.skipif(not hasattr(select, "epoll"), reason="needs epoll")
def test_epoll_sees_what_is_registered_while_it_waits(run, pair, keep):
    poller = keep(select.epoll())
    waiter = parked(run(poller.poll))
    poller.register(pair[0], select.EPOLLOUT | select.EPOLLET)
    assert waiter.result(PATIENCE) == [(pair[0].fileno(), select.EPOLLOUT)]


def test_selecting_and_receiving_share_a_socket(start, pair):
    near, far = pair
    selecting = [parked(start(select.select, [near], [], [])) for _ in range(4)]
    reader = parked(start(near.recv, 1))
    far.send(b"ab")
    assert results([*selecting, reader]) == [([near], [], [])] * 4 + [b"a"]


def test_event_loops_share_a_carrier(alone, listener):
    together = threading.Barrier(4)

    def serve():
        with listener.accept()[0] as sock:
            together.wait(PATIENCE)
            sock.sendall(sock.recv(1))

    async def ask(number):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(bytes([number]))
        answer = await reader.read()
        writer.close()
        return answer[0]

    servers = [alone(serve) for _ in range(4)]
    assert results([alone(asyncio.run, ask(number)) for number in range(4)]) == [0, 1, 2, 3]
    results(servers)
