"""Programs about threads that are bound from birth. Each needs a process of its own."""

import ctypes
import logging
import logging.handlers
import os
import queue
import resource
import socket
import sys
import threading
import time
import warnings

import psutil
import pytest

import vthreads
from tests.support import (
    PATIENCE,
    lasting_descriptors,
    litter_until,
    quiet,
    results,
    until,
    until_parked,
)

PROGRAMS = {}


def in_own_process(function):
    PROGRAMS[function.__name__] = function


def run(name):
    vthreads.patch_all()
    PROGRAMS[name]()


def load_library():
    return ctypes.CDLL(None)


def os_threads_of(count):
    """How many OS threads so many virtual ones are on, while all of them are alive."""
    everyone = threading.Barrier(count)

    def meet():
        everyone.wait(PATIENCE)
        return threading.get_native_id()

    return len(set(results([vthreads.spawn(meet) for _ in range(count)])))


def spin():
    while True:
        pass


@in_own_process
def each_thread_has_its_own_c_thread_locals_and_may_wait_in_c():
    libc, key, everyone = load_library(), ctypes.c_uint(), ctypes.create_string_buffer(64)
    libc.pthread_key_create(ctypes.byref(key), None)
    libc.pthread_barrier_init(everyone, None, 30)

    def keep(number):
        libc.pthread_setspecific(key, ctypes.c_void_p(number))
        libc.pthread_barrier_wait(everyone)
        time.sleep(0.001)
        return libc.pthread_getspecific(key), vthreads.blocking(libc.pthread_getspecific, key)

    numbers = range(1, 31)
    assert results([vthreads.spawn(keep, n) for n in numbers]) == [(n, n) for n in numbers]


@in_own_process
def a_bound_thread_is_virtual_to_the_api():
    load_library()
    local, finalized = threading.local(), []

    class Value:
        def __del__(self):
            time.sleep(0.01)
            finalized.append(threading.current_thread())

    def wait_here():
        local.value = Value()
        vthreads.park()
        return vthreads.is_virtual(), threading.get_ident(), threading.get_native_id()

    thread = vthreads.Thread.of_virtual().name("named").start(wait_here)
    until_parked(thread)
    assert thread in threading.enumerate() and vthreads.stats().waiting == 1
    assert "named" in vthreads.dump() and "wait_here" in vthreads.dump()
    assert sys._current_frames()[thread.ident].f_code.co_name == "wait_here"
    vthreads.unpark(thread)
    assert thread.result(PATIENCE) == (True, thread.ident, thread.native_id)
    assert finalized == [thread] and vthreads.stats().threads == 0
    with pytest.raises(ZeroDivisionError):
        quiet().start(divmod, 1, 0).result(PATIENCE)


@in_own_process
def interrupts_end_a_bound_threads_waits_and_only_its_own():
    load_library()
    pairs = [socket.socketpair() for _ in range(5)]
    readers = [quiet().start(near.recv, 1) for near, _ in pairs]
    sleeper = quiet().start(time.sleep, 3600)
    until_parked(sleeper, *readers)
    for thread in (sleeper, readers[0]):
        thread.interrupt()
        with pytest.raises(vthreads.Interrupted):
            thread.result(PATIENCE)
    for _, far in pairs:
        far.send(b"x")
    assert results(readers[1:]) == [b"x"] * 4


@in_own_process
def force_stops_a_bound_threads_computation():
    load_library()

    def spin_until_the_deadline():
        with vthreads.move_on_after(0.01, force=True):
            spin()

    def spin_in_a_scope():
        with pytest.raises(TimeoutError), vthreads.TaskScope(timeout=0.01, force=True) as scope:
            scope.fork(spin)

    results([vthreads.spawn(spin_until_the_deadline), vthreads.spawn(spin_in_a_scope)])
    forced, excepted = quiet().start(spin), quiet().start(spin)
    forced.interrupt(force=True)
    arguments = ctypes.c_ulong(excepted.ident), ctypes.py_object(KeyError)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(*arguments)
    for thread, error in [(forced, vthreads.Interrupted), (excepted, KeyError)]:
        with pytest.raises(error):
            thread.result(PATIENCE)


@in_own_process
def a_bound_thread_collects_its_own_garbage():
    load_library()
    idents = []
    thread = vthreads.spawn(
        litter_until, lambda: idents, lambda: idents.append(threading.get_ident())
    )
    thread.result(PATIENCE)
    assert idents[0] == thread.ident


@in_own_process
def waiting_for_sockets_takes_few_descriptors_and_gives_them_back():
    load_library()
    vthreads.run(int)
    pairs, count = [socket.socketpair() for _ in range(100)], lasting_descriptors
    before = count()
    readers = [vthreads.spawn(near.recv, 1) for near, _ in pairs]
    until_parked(*readers)
    until(lambda: count() - before < 10)
    for _, far in pairs:
        far.send(b"x")
    assert results(readers) == [b"x"] * 100 and count() == before


def _fill_up_and_recover(cause):
    release, threads = threading.Event(), []
    with pytest.raises(RuntimeError, match=f"ctypes keeps state.*{cause}.*max_shadows=0"):
        while len(threads) < 1000:
            threads.append(vthreads.spawn(release.wait))
    assert vthreads.stats().threads == vthreads.stats().started == len(threads)
    release.set()
    results(threads)
    return len(threads)


@in_own_process
def past_max_shadows_a_start_is_refused():
    load_library()
    vthreads.configure(max_shadows=5)
    assert _fill_up_and_recover("max_shadows is 5") == 5
    assert os_threads_of(5) == 5


@in_own_process
def past_the_systems_limit_a_start_is_refused():
    load_library()
    vthreads.Scheduler(1)
    threading.stack_size(256 << 20)
    size = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (size + (1400 << 20), resource.RLIM_INFINITY))
    _fill_up_and_recover("the system allows no more")
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert os_threads_of(5) == 5


@in_own_process
def threads_that_are_queued_are_bound_and_the_importer_alone_is_no_cause_to_warn():
    def start_and_load():
        everyone = threading.Barrier(5)
        with vthreads.no_preemption():
            meet = lambda: (everyone.wait(PATIENCE), threading.get_native_id())[1]  # noqa: E731
            threads = [vthreads.spawn(meet) for _ in range(5)]
            load_library()
        return len({threading.get_native_id(), *results(threads)})

    assert vthreads.run(start_and_load) == 6


@in_own_process
def threads_that_had_started_are_reported_once():
    records = queue.SimpleQueue()
    logging.getLogger("vthreads").addHandler(logging.handlers.QueueHandler(records))
    threads = [quiet().start(vthreads.park) for _ in range(3)]
    until_parked(*threads)
    load_library(), load_library()
    message = records.get(timeout=PATIENCE).getMessage()
    assert "ctypes keeps state" in message and "3 threads share one" in message
    assert "gates are off because" in message and records.empty()


@in_own_process
def a_bound_thread_can_fork_and_its_child_binds_threads_too():
    load_library()
    warnings.simplefilter("ignore")

    def fork():
        if not (child := os.fork()):
            os._exit(os_threads_of(3))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert vthreads.run(fork) == 3


@in_own_process
def a_simulation_still_runs_its_threads_in_turns():
    load_library()
    from vthreads.testing import simulate

    assert simulate(lambda: vthreads.spawn(time.sleep, 3600).result()) is None
