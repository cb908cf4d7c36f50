"""The soak's workloads for calls into C, with gates or without. They need NumPy and lxml."""

import contextlib
import ctypes
import gc
import io
import os
import signal
import subprocess
import sys
import threading
import time

import greenlet
import numpy
from lxml import etree

import vthreads
from tests.soak.rounds import brief, dawdle, expect, expect_once_each, results, start, workload

_libc = ctypes.CDLL(None)
_libc.pthread_getspecific.restype = ctypes.c_size_t
_libc.pthread_setspecific.argtypes = (ctypes.c_uint, ctypes.c_size_t)
_Comparison = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.POINTER(ctypes.c_int)] * 2)
_ERROR_CHECKING = 2  # a mutex of this type refuses to be unlocked by any thread but its owner

_key = ctypes.c_uint()
_libc.pthread_key_create(ctypes.byref(_key), None)
_usual_settings = signal.pthread_sigmask(signal.SIG_BLOCK, ()), os.getpriority(os.PRIO_PROCESS, 0)
_signals_handled = []
signal.signal(signal.SIGUSR1, lambda number, frame: _signals_handled.append(number))
# Another workload's finalizers take locks, which a thread that a fork leaves behind may hold.
os.register_at_fork(after_in_child=gc.disable)


def _sleep_in_c(rng):
    """Sometimes too briefly for a hand-off, sometimes just about long enough, sometimes long."""
    _libc.usleep(rng.randrange(rng.choice([50, 1500, 8000])))


def _sort_in_c(rng, in_callback):
    numbers = (ctypes.c_int * 5)(*rng.sample(range(5), 5))
    _libc.qsort(numbers, 5, 4, _Comparison(lambda a, b: (in_callback(), a[0] - b[0])[1]))
    expect(list(numbers), list(range(5)), "what qsort sorted")


# Without the GIL NumPy never frees a ufunc, so there is only this one.
_double = numpy.frompyfunc(lambda number, in_callback: (in_callback(), 2 * number)[1], 2, 1)


def _map_in_numpy(rng, in_callback):
    expect(_double(numpy.arange(4), in_callback).tolist(), [0, 2, 4, 6], "what a ufunc gave")


def _parse_in_lxml(rng, in_callback):
    text = b"<list>%s</list>" % (b"<n>%d</n>" % rng.getrandbits(30) * 600)

    class Stream:
        content = io.BytesIO(text)

        def read(self, size):
            in_callback()
            return self.content.read(size)

    expect(etree.tostring(etree.parse(Stream())) == text, True, "a document equal to its source")


def _compute_in_numpy(rng):
    ones = numpy.ones(rng.choice([4, 400, 1500]), dtype=numpy.int64)
    expect(int(numpy.convolve(ones, ones + ones).max()), 2 * len(ones), "a convolution")


_WITH_CALLBACKS = [_sort_in_c, _map_in_numpy, _parse_in_lxml]


def _any_call(rng, callers=_WITH_CALLBACKS, depth=2):
    """A call into C, perhaps with callbacks that wait, compute or make further calls."""

    def in_callback():
        dawdle(rng)
        if rng.random() < 0.15:
            _any_call(rng, [each for each in callers if each is not _parse_in_lxml], depth - 1)

    if depth and rng.random() < 0.4:
        rng.choice(callers)(rng, in_callback)
    else:
        rng.choice([_sleep_in_c, _compute_in_numpy])(rng)


@workload
def c_thread_locals(rng):
    """Each thread starts with empty C thread-locals, and keeps its own through any call."""

    def keep(rng):
        expect(_libc.pthread_getspecific(_key), 0, "a new thread's value")
        _libc.pthread_setspecific(_key, mine := rng.getrandbits(40) + 1)
        for _ in range(5):
            _any_call(rng)
            dawdle(rng)
            expect(_libc.pthread_getspecific(_key), mine, "a thread's own value")

    results([start(rng, keep) for _ in range(rng.randint(2, 8))])


@workload
def c_mutexes(rng):
    """A C mutex is held over waits and other calls, while siblings block on it in C."""
    attributes, mutex = (ctypes.c_long * 8)(), (ctypes.c_long * 16)()
    _libc.pthread_mutexattr_settype(attributes, _ERROR_CHECKING)
    _libc.pthread_mutex_init(mutex, attributes)
    total = 0

    def add(rng):
        nonlocal total
        for _ in range(4):
            expect(_libc.pthread_mutex_lock(mutex), 0, "locking")
            seen = total
            rng.choice([dawdle, _any_call])(rng)
            total = seen + 1
            expect(_libc.pthread_mutex_unlock(mutex), 0, "unlocking")

    results([start(rng, add) for _ in range(4)])
    expect(total, 16, "increments under a C mutex")


@workload
def c_convoys(rng):
    """Callbacks share a lock over calls that are nearly always brief, beside calls that last."""
    lock, total = threading.Lock(), 0
    numbers = (ctypes.c_int * 2)()
    compare = _Comparison(lambda a, b: (dawdle(rng), 0)[1])

    def add(rng):
        nonlocal total
        with lock:
            seen = total
            _libc.usleep(3000 if rng.random() < 0.01 else 0)
            _libc.qsort(numbers, 2 if rng.random() < 0.01 else 1, 4, compare)  # one has no callback
            total = seen + 1

    def call(rng):
        for _ in range(5):
            _map_in_numpy(rng, lambda: add(rng))
            _sleep_in_c(rng)

    results([start(rng, call) for _ in range(6)])
    expect(total, 120, "increments under a lock in callbacks")


@workload
def c_kernel_state(rng):
    """Each thread has its own id, mask and priority, and its children inherit the last two."""

    def settings():
        return signal.pthread_sigmask(signal.SIG_BLOCK, ()), os.getpriority(os.PRIO_PROCESS, 0)

    def keep(rng):
        blocked, native_id = signal.SIGRTMIN + rng.randrange(8), threading.get_native_id()
        signal.pthread_sigmask(signal.SIG_SETMASK, [blocked])
        own = {blocked}, os.nice(rng.randrange(2))
        for _ in range(3):
            rng.choice([dawdle, _any_call])(rng)
            expect(_libc.gettid(), native_id, "the id that C sees")
            expect(rng.choice([vthreads.run, vthreads.blocking])(settings), own, "its settings")
        signal.pthread_kill(threading.get_ident(), blocked)
        _any_call(rng)
        expect(signal.sigwait([blocked]), blocked, "a pending signal")

    def look_on(rng):
        for _ in range(3):
            _map_in_numpy(rng, lambda: dawdle(rng))
        expect(settings(), _usual_settings, "the settings of a thread that has changed none")

    results([start(rng, rng.choice([keep, look_on])) for _ in range(4)])


@workload
def c_destructors(rng):
    """A thread's C destructors have run by the time that it is joined."""
    semaphore, key = (ctypes.c_long * 8)(), ctypes.c_uint()
    _libc.sem_init(semaphore, 0, 0)
    _libc.pthread_key_create(ctypes.byref(key), _libc.sem_post)

    def leave_value(rng):
        _libc.pthread_setspecific(key, ctypes.addressof(semaphore))
        _any_call(rng)

    for thread in [start(rng, leave_value) for _ in range(3)]:
        thread.join()
        thread.result()
    # Before 3.13 a thread waits only so long for them, which a busy machine may use up.
    take = _libc.sem_trywait if sys.version_info >= (3, 13) else _libc.sem_wait
    expect([take(semaphore) for _ in range(3)], [0] * 3, "the destructors' posts")
    _libc.pthread_key_delete(key)


@workload
def c_callbacks(rng):
    """Callbacks switch to their thread's greenlets, and keep its carrier when they ask to."""

    def generate(rng):
        def produce():
            rng.choice(_WITH_CALLBACKS)(rng, lambda: consumer.switch("item"))
            return "end"

        consumer, producer = greenlet.getcurrent(), greenlet.greenlet(produce)
        while (item := producer.switch()) == "item":
            rng.choice([dawdle, _sleep_in_c])(rng)
        expect(item, "end", "what a greenlet returned")

    def hold(rng):
        def in_callback():
            dawdle(rng)
            with vthreads.no_preemption():
                _compute_in_numpy(rng)

        _map_in_numpy(rng, in_callback)

    results([start(rng, rng.choice([generate, hold])) for _ in range(4)])


@workload
def c_interrupts(rng):
    """An interrupt or a timeout ends a thread's calls, wherever in them it comes."""
    passing_errors = [_map_in_numpy, _parse_in_lxml]  # ctypes drops a callback's exception

    def call(rng):
        try:
            while True:
                with contextlib.suppress(TimeoutError), vthreads.timeout(3 * brief(rng)):
                    _any_call(rng, passing_errors)
                time.sleep(brief(rng))
        except vthreads.Interrupted:
            return "interrupted"

    threads = [start(rng, call) for _ in range(4)]
    for thread in threads:
        time.sleep(5 * brief(rng))
        thread.interrupt()
    expect(results(threads), ["interrupted"] * 4, "outcomes")


@workload
def c_signals(rng):
    """Signals for the process, and for a thread in a call, all reach the main thread's handler."""
    done = threading.Event()

    def call(rng):
        while not done.is_set():
            _any_call(rng)

    threads = [start(rng, call) for _ in range(3)]
    for _ in range(3):
        _signals_handled.clear()
        if rng.random() < 0.5:
            os.kill(os.getpid(), signal.SIGUSR1)
        else:
            signal.pthread_kill(rng.choice(threads).ident, signal.SIGUSR1)
        while not _signals_handled:
            time.sleep(0.005)
    done.set()
    results(threads)


@workload
def c_forks(rng):
    """A child goes on with its forking thread's C thread-locals, also from inside a callback."""
    parent, children = os.getpid(), []

    def fork():
        if os.getpid() == parent and not children:
            children.append(os.fork())

    def check_in_child(rng):
        expect(_libc.pthread_getspecific(_key), 17, "the forking thread's value")
        results([start(rng, _sleep_in_c) for _ in range(3)])
        _sleep_in_c(rng)

    def call(rng):
        _libc.pthread_setspecific(_key, 17)
        expect(subprocess.call(["true"]), 0, "a new program's status")
        if rng.random() < 0.5:
            fork()
        else:
            _sort_in_c(rng, lambda: (_sleep_in_c(rng), fork()))
        if os.getpid() != parent:
            check_in_child(rng)  # an error reaches the supervisor's hook, which ends the child
            os._exit(0)
        expect(os.waitpid(children[0], 0)[1], 0, "the child's status")

    start(rng, call).result()
    time.sleep(0.2)


@workload
def c_collections(rng):
    """Collections run during calls and in callbacks, and their finalizers make calls too."""
    finalized = []

    class Cycle:
        def __init__(self, number):
            self.numbers, self.cycle = numpy.full(3, number), self

        def __del__(self):
            _libc.usleep(100)
            finalized.append(int(self.numbers.max()))

    def litter(rng, first):
        for number in range(first, first + 5):
            rng.choice(_WITH_CALLBACKS)(rng, lambda: rng.random() < 0.02 and gc.collect(0))
            Cycle(number)

    results([start(rng, litter, first) for first in range(0, 15, 5)])
    while len(finalized) < 15:
        time.sleep(0.2)
        _map_in_numpy(rng, lambda: len(finalized) < 15 and gc.collect())
    expect_once_each(finalized, range(15))
