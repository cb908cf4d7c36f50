"""Correct programs on the stdlib's and vthreads' own tools pass under every schedule tried."""

import io
import logging
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

import vthreads
from vthreads.testing import explore


def pipeline():
    log = logging.Logger("pipeline")
    log.addHandler(logging.StreamHandler(text := io.StringIO()))
    channel, barrier = vthreads.Channel(1), threading.Barrier(2)

    def produce():
        barrier.wait()
        for number in range(3):
            channel.send(number)
            log.warning("sent")
        channel.close()

    def consume():
        barrier.wait()
        log.warning("ready")
        return list(channel)

    with vthreads.TaskScope() as scope:
        scope.fork(produce)
        consumer = scope.fork(consume)
    assert consumer.result() == [0, 1, 2]
    assert sorted(text.getvalue().split()) == ["ready", "sent", "sent", "sent"]


def executors():
    assert list(vthreads.parallel_map(lambda number: -number, range(3))) == [0, -1, -2]
    for kind in (ThreadPoolExecutor, vthreads.VirtualThreadExecutor):
        with kind() as pool:
            futures = [pool.submit(lambda number: -number, number) for number in range(3)]
            assert sorted(future.result() for future in as_completed(futures)) == [-2, -1, 0]


def a_send_that_races_with_a_timeout():
    channel, received = vthreads.Channel(), []

    def receive():
        with vthreads.move_on_after(5):
            received.append(channel.receive())

    receiver = vthreads.spawn(receive)
    vthreads.sleep(5)
    sent = []
    with vthreads.move_on_after(1):
        channel.send("item")
        sent.append("item")
    receiver.join()
    assert received == sent


@pytest.mark.parametrize("runs", [20, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fn", [pipeline, executors, a_send_that_races_with_a_timeout])
def test_no_schedule_fails(fn, runs):
    explore(fn, runs)
