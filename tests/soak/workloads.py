"""The soak's workloads, one for each kind of wait."""

import _thread
import contextlib
import ctypes
import hashlib
import itertools
import queue
import socket
import tempfile
import threading
import time
from pathlib import Path

import vthreads
from tests.soak.rounds import brief, dawdle, expect, expect_once_each, results, start, workload

# Made before patching, so these are C locks that the runtime has to adopt.
_ADOPTED = (_thread.allocate_lock(), _thread.RLock())
_usleep = ctypes.CDLL(None).usleep


@workload
def locks(rng):
    lock = rng.choice([threading.Lock(), threading.RLock(), threading.Semaphore(), *_ADOPTED])
    total = 0

    def add(rng):
        nonlocal total
        for _ in range(20):
            while not (lock.acquire() if rng.random() < 0.7 else lock.acquire(True, brief(rng))):
                pass
            seen = total
            dawdle(rng)
            total = seen + 1
            lock.release()

    count = rng.randint(2, 8)
    results([start(rng, add) for _ in range(count)])
    expect(total, 20 * count, "increments under a lock")


@workload
def queues(rng):
    kind = rng.choice([queue.Queue, queue.LifoQueue, queue.PriorityQueue, queue.SimpleQueue])
    items = kind() if kind is queue.SimpleQueue else kind(rng.randint(0, 3))
    taken = threading.Semaphore(0)

    def produce(rng, first):
        for item in range(first, first + 25):
            items.put(item)
            dawdle(rng)

    def consume(rng):
        got = []
        while True:
            with contextlib.suppress(queue.Empty):
                item = items.get(timeout=rng.choice([None, brief(rng)]))
                if item < 0:
                    return got
                got.append(item)
                taken.release()

    consumers = [start(rng, consume) for _ in range(rng.randint(1, 5))]
    results([start(rng, produce, first) for first in range(0, 100, 25)])
    for _ in range(100):
        taken.acquire()
    for _ in consumers:
        items.put(-1)
    expect_once_each(itertools.chain(*results(consumers)), range(100))


@workload
def barriers(rng):
    count = rng.randint(2, 6)
    barrier = threading.Barrier(count)

    def meet(rng):
        return [(lap, barrier.wait(), dawdle(rng))[:2] for lap in range(10)]

    places = results([start(rng, meet) for _ in range(count)])
    expect_once_each(itertools.chain(*places), itertools.product(range(10), range(count)))


@workload
def interrupts(rng):
    """Consumers under a hail of interrupts and timeouts lose no item."""
    items = rng.choice([queue.Queue, queue.SimpleQueue])()
    got, all_taken = [], threading.Event()

    def consume(rng):
        caught = 0
        while True:
            try:
                with vthreads.timeout(rng.choice([None, brief(rng)])):
                    item = items.get()
            except vthreads.Interrupted:
                caught += 1
            except TimeoutError:
                pass
            else:
                if item is None:
                    return caught
                got.append(item)
                if len(got) >= 50:
                    with vthreads.uninterruptible():
                        all_taken.set()

    consumers = [start(rng, consume) for _ in range(4)]
    for item in range(50):
        rng.choice(consumers).interrupt()
        items.put(item)
        dawdle(rng)
    all_taken.wait()
    for _ in consumers:
        items.put(None)
    expect(sum(results(consumers)) <= 50, True, "no more interrupts caught than sent")
    expect_once_each(got, range(50))


@workload
def interrupted_waits(rng):
    """One interrupt ends any endless wait, whenever it is sent."""
    held = threading.Lock()
    held.acquire()
    near, far = socket.socketpair()
    waits = [held.acquire, threading.Event().wait, vthreads.park, lambda: near.recv(1)]

    def wait(rng):
        try:
            rng.choice([*waits, lambda: time.sleep(3600)])()
        except vthreads.Interrupted:
            return "interrupted"

    with near, far:
        threads = [start(rng, wait) for _ in range(8)]
        for thread in threads:
            dawdle(rng)
            thread.interrupt()
        expect(results(threads), ["interrupted"] * 8, "outcomes")


@workload
def parking(rng):
    """A token goes round a ring of threads by park and unpark."""
    size, ring, ready = rng.randint(2, 5), [], threading.Event()
    turn = 0

    def relay(rng, seat):
        nonlocal turn
        ready.wait()
        for mine in range(seat, 20 * size, size):
            while turn != mine:
                vthreads.park(rng.choice([None, None, brief(rng)]))
            turn += 1
            vthreads.unpark(ring[(seat + 1) % size])

    ring.extend(start(rng, relay, seat) for seat in range(size))
    ready.set()
    results(ring)
    expect(turn, 20 * size, "turns")


@workload
def timers(rng):
    def nap(rng):
        length, began = rng.random() / 200, time.monotonic()
        style = rng.randrange(3)
        if style == 0:
            time.sleep(length)
        elif style == 1:
            expect(threading.Event().wait(length), False, "an event that nobody set")
        else:
            with contextlib.suppress(TimeoutError), vthreads.timeout(length):
                time.sleep(3600)
        expect(time.monotonic() >= began + length, True, "a timer that was not early")

    done = threading.Event()  # these leave distant timers behind, which must not pile up
    waiters = [start(rng, lambda rng: done.wait(3600)) for _ in range(10)]
    results([start(rng, nap) for _ in range(20)])
    done.set()
    expect(results(waiters), [True] * 10, "waits that were ended early")


@workload
def spawning(rng):
    """A tree of threads, whose bursts make carriers steal."""
    visits = []

    def visit(path):
        visits.append(path)
        children = range(4 if len(path) < 3 else 0)
        return 1 + sum(results([vthreads.spawn(visit, (*path, n)) for n in children]))

    expect(vthreads.spawn(visit, ()).result(), 85, "threads counted")
    paths = (itertools.product(range(4), repeat=depth) for depth in range(4))
    expect_once_each(visits, itertools.chain(*paths))


@workload
def sockets(rng):
    def echo(rng, connection):
        with connection:
            while data := connection.recv(rng.randint(1000, 70000)):
                connection.sendall(data)

    def send(rng, connection, payload):
        connection.sendall(payload)
        connection.shutdown(socket.SHUT_WR)

    def call(rng, address):
        payload = rng.randbytes(rng.choice([1, 5000, 400_000]))
        with socket.create_connection(address, rng.choice([None, 3600])) as connection:
            sender = start(rng, send, connection, payload)
            with connection.makefile("rb") as replies:
                expect(replies.read() == payload, True, "an echo equal to what was sent")
            sender.result()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        clients = [start(rng, call, listener.getsockname()) for _ in range(3)]
        results([start(rng, echo, listener.accept()[0]) for _ in clients] + clients)


@workload
def files(rng):
    """Writers share one buffered file, and then readers do."""
    lines = [f"{number} {'x' * rng.randrange(600)}\n".encode() for number in range(120)]

    def write(rng, file, share):
        for line in share:
            file.write(line)
            if rng.random() < 0.1:
                file.flush()
            dawdle(rng)

    def read(rng, file):
        return [(line, dawdle(rng))[0] for line in iter(file.readline, b"")]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lines")
        with path.open("wb") as file:
            results([start(rng, write, file, lines[n::4]) for n in range(4)])
        with path.open("rb") as file:
            shares = results([start(rng, read, file) for _ in range(4)])
    expect_once_each(itertools.chain(*shares), lines)


@workload
def compensation(rng):
    """Shipped calls keep their thread's identity, locals and locks."""
    local, lock = threading.local(), threading.RLock()

    def shipped():
        with lock:
            hashlib.sha256(bytes(5000)).digest()
            local.calls += 1
            return threading.current_thread()

    def call(rng):
        local.calls = 0
        for _ in range(3):
            with lock if rng.random() < 0.5 else contextlib.nullcontext():
                expect(vthreads.blocking(shipped), threading.current_thread(), "the caller")
            dawdle(rng)
        return local.calls

    expect(results([start(rng, call) for _ in range(4)]), [3] * 4, "calls counted in locals")


@workload
def spinners(rng):
    """Threads that never wait take turns, which on one carrier only preemption allows."""
    turn = 0

    def descend(depth):
        return depth and 1 + descend(depth - 1)

    def spin(rng, seat):
        nonlocal turn
        depth = rng.choice([0, 30])
        for mine in range(seat, 6, 3):
            while turn != mine:
                expect(descend(depth), depth, "a computation that was preempted")
            turn += 1

    results([start(rng, spin, seat) for seat in range(3)])
    expect(turn, 6, "turns")
    time.sleep(0.02)


@workload
def pins(rng):
    """A C call that the runtime does not know, so that spare carriers come and go."""
    time.sleep(0.1)
    if rng.random() < 0.1:  # seldom, since every other workload has to wait meanwhile
        threads = [start(rng, lambda rng: _usleep(rng.randrange(150_000))) for _ in range(2)]
        expect(results(threads), [0, 0], "what the calls returned")


@workload
def channels(rng):
    """Senders and receivers select over the same channels, with timeouts."""
    channels = [vthreads.Channel(rng.choice([0, 0, 2, None])) for _ in range(3)]

    def send(rng, first):
        for item in range(first, first + 20):
            while True:
                with contextlib.suppress(TimeoutError):
                    if rng.random() < 0.5:
                        rng.choice(channels).send(item, rng.choice([None, brief(rng)]))
                    else:
                        vthreads.select(*(c.sending(item) for c in channels), timeout=brief(rng))
                    break
            dawdle(rng)

    def receive(rng):
        got, still_open = [], list(channels)
        while still_open:
            try:
                with vthreads.timeout(rng.choice([None, brief(rng)])):
                    got.append(vthreads.select(*(c.receiving() for c in still_open))[1])
            except vthreads.ChannelClosed as closed:
                still_open.remove(closed.channel)
            except TimeoutError:
                pass
        return got

    receivers = [start(rng, receive) for _ in range(3)]
    results([start(rng, send, first) for first in range(0, 60, 20)])
    for channel in channels:
        channel.close()
    expect_once_each(itertools.chain(*results(receivers)), range(60))


@workload
def scopes(rng):
    """However nested scopes are stopped, no child outlives its block."""
    began, ended = [], []
    stop = rng.choice(["cancel", "failure", "timeout"])

    def wait(path):
        began.append(path)
        try:
            if len(path) == 1:
                with vthreads.TaskScope() as inner:
                    for number in range(3):
                        inner.fork(wait, (*path, number))
            vthreads.park()
        finally:
            ended.append(path)

    outcome = "cancel"
    try:
        with vthreads.TaskScope(brief(rng) if stop == "timeout" else None) as scope:
            for number in range(3):
                scope.fork(wait, (number,))
                dawdle(rng)
            if stop == "cancel":
                scope.cancel()
            elif stop == "failure":
                scope.fork(divmod, 1, 0)
    except* ZeroDivisionError:
        outcome = "failure"
    except* TimeoutError:
        outcome = "timeout"
    expect(outcome, stop, "how the scope ended")
    expect_once_each(ended, began)
