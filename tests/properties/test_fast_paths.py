"""The C fast paths do what the Python does, and stand aside when they must."""

import contextvars
import functools
import gc
import inspect
import json
import queue
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import greenlet
import pytest

import vthreads
from tests.support import PATIENCE, ROOT, environment, program, quiet, results, until_parked
from vthreads._core import Pinned
from vthreads._speedups import fast_paths

with_the_extension = pytest.mark.skipif(not fast_paths.is_on(), reason="the fast paths are off")


def histories(native, carriers, time_slice, seeds):
    arguments = map(str, (carriers, time_slice, *seeds))
    command = [sys.executable, "-m", "tests.properties.histories", *arguments]
    output = subprocess.check_output(command, cwd=ROOT, env=environment(VTHREADS_NATIVE=native))
    is_on, was_preempted, events = json.loads(output)
    assert (is_on, was_preempted) == (native, time_slice > 0)
    return events


@with_the_extension
@pytest.mark.parametrize("seeds", [(0, 8), pytest.param((8, 48), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("carriers", "time_slice"), [(1, 0), (3, 0), (1, 0.001)])
def test_random_calls_have_the_same_outcomes_in_both_modes(carriers, time_slice, seeds):
    assert histories(1, carriers, time_slice, seeds) == histories(0, carriers, time_slice, seeds)


def test_configure_turns_them_off():
    def pure():
        import vthreads
        from vthreads._speedups import fast_paths

        vthreads.configure(native=False)
        vthreads.run(vthreads.patch_all)
        print(fast_paths.is_on())

    assert program(pure).stdout == "False\n"


WAITS = {
    "sleep": lambda: vthreads.sleep(3600),
    "queue": lambda: queue.Queue().get(),
    "receive": lambda: vthreads.Channel().receive(),
    "send": lambda: vthreads.Channel().send(1),
}


@with_the_extension
@pytest.mark.parametrize("name", WAITS)
def test_a_plain_wait_switches_in_c(name, no_collection):
    """The C would stand aside for a preemption request and, without the GIL, a collection."""
    with vthreads.Scheduler(1, time_slice=0) as scheduler:
        start = quiet().scheduler(scheduler).start
        thread = start(WAITS[name])
        until_parked(thread)
        start(int).join()
        parked_in = thread._vthreads_task.greenlet.gr_frame.f_back.f_code
        thread.interrupt()
        thread.join()
    assert parked_in is WAITS[name].__code__


@pytest.mark.parametrize("name", WAITS)
def test_an_exception_thrown_into_a_parked_greenlet_ends_its_wait(name, alone):
    def throw():
        parked = thread._vthreads_task.greenlet
        thrower = vthreads._core.current_task()
        thrower.greenlet = greenlet.getcurrent()
        thrower.carrier.ready.append(thrower)
        parked.throw(KeyError)
        thrower.carrier.task = thrower

    thread = alone(WAITS[name])
    until_parked(thread)
    alone(vthreads._core.atomic(throw)).result(PATIENCE)
    with pytest.raises(KeyError):
        thread.result(PATIENCE)


def test_a_pinned_thread_does_not_switch(alone):
    def sleep_pinned():
        time.sleep(0)
        other = vthreads.spawn(int)
        with Pinned():
            time.sleep(0)
            vthreads.sleep(0.001)
            return other.is_alive()

    assert alone(sleep_pinned).result(PATIENCE)


@pytest.mark.parametrize("hook", ["_put", "_get", "_qsize"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_queues_hooks_are_called(hook, on_class, alone):
    items = queue.Queue(5)
    owner = queue.Queue if on_class else items
    with mock.patch.object(owner, hook, autospec=True, side_effect=getattr(owner, hook)) as spy:
        assert alone(lambda: items.put(7) or items.get()).result(PATIENCE) == 7
    assert spy.called


def test_functions_keep_their_signatures():
    assert str(inspect.signature(queue.Queue.put)).startswith("(self")
    double = mock.create_autospec(queue.Queue, instance=True)
    double.put(1, timeout=2)
    with pytest.raises(TypeError):
        double.put()


def test_a_profiler_sees_a_queues_calls(alone):
    def profiled():
        seen, items = set(), queue.Queue()
        sys.setprofile(lambda frame, event, argument: seen.add(frame.f_code.co_name))
        items.put(1)
        items.get()
        sys.setprofile(None)
        return seen

    assert {"put", "get"} <= alone(profiled).result(PATIENCE)


@pytest.mark.parametrize("timeout", [None, PATIENCE])
def test_a_send_that_does_not_fit_is_finished(timeout, start):
    data = bytes(range(256)) * 800
    near, far = socket.socketpair()
    with near, far, far.makefile("rb") as stream:
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        near.settimeout(timeout)
        reader = start(stream.read)
        sent = start(lambda: near.sendall(data) or near.send(data)).result(PATIENCE)
        near.shutdown(socket.SHUT_WR)
        assert reader.result(PATIENCE) == data + data[:sent]
    assert timeout or sent == len(data)


def test_no_reference_is_kept_or_dropped(alone):
    item, local = type("Item", (), {})(), threading.local()
    items, channel, mutex = queue.Queue(), vthreads.Channel(), threading.RLock()

    def relay(given):
        local.value = given
        with mutex:
            time.sleep(0)
        channel.send(items.get())
        return given

    def one_round():
        first = vthreads.spawn(relay, item)
        second = threading.Thread(target=functools.partial(relay, item))
        second.start()
        for _ in range(2):
            time.sleep(0)
            items.put(item)
            assert channel.receive() is item
        second.join()
        results([first])

    def counts_after(rounds):
        for _ in range(rounds):
            one_round()
        gc.collect(1)
        task = vthreads._core.current_task()
        return [sys.getrefcount(each) for each in (item, items.not_empty, channel, task.carrier)]

    before, after = alone(lambda: [counts_after(5), counts_after(200)]).result(PATIENCE)
    assert all(abs(old - new) < 50 for old, new in zip(before, after, strict=True))


def test_threads_that_follow_each_other_share_nothing(alone):
    local, variable, finalized = threading.local(), contextvars.ContextVar("variable"), []

    class Argument:
        def __del__(self):
            time.sleep(0)
            local.value = "from a finalizer"
            finalized.append(threading.get_ident())

    def child(number, argument):
        inherited = number % 7 == 0 and dict(vars(local)), variable.get(None)
        variable.set(number)
        return inherited

    def parent():
        threads = [vthreads.spawn(child, n, n % 5 or Argument()) for n in range(100)]
        return results(threads), [thread.ident for thread in threads[::5]]

    inherited, idents = alone(parent).result(PATIENCE)
    assert not any(data or value for data, value in inherited)
    assert sorted(finalized) == sorted(idents)


@with_the_extension
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="CPython keeps a spare chunk by itself")
def test_a_call_across_the_end_of_a_chunk_of_frames_maps_no_memory():
    @program
    def _():
        import resource

        import vthreads

        vthreads.patch_all()

        def page_faults():
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

        def call_often_at(depth):
            if depth:
                return call_often_at(depth - 1)
            before = page_faults()
            for _ in range(500):
                leaf()
            return page_faults() - before

        def leaf(a=0, b=0, c=0, d=0, e=0, f=0, g=0, h=0, i=0, j=0, k=0, m=0):
            """Its frame is the larger, so at some depth it is the one that does not fit."""

        assert max(map(call_often_at, range(400))) < 250
