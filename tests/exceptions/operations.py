"""The public operations, each with what must hold whether it was done, undone or cut short."""

import concurrent.futures
import contextlib
import io
import os
import queue
import socket
import tempfile
import threading
import time
from functools import partial

import vthreads
from tests.support import PATIENCE, quiet
from vthreads._os import unpatched

OPERATIONS = {}


def operation(generator=None, **variants):
    """Register an operation, once for each of `variants`, which are its second argument."""
    if generator is None:
        return partial(operation, **variants)
    for name, value in variants.items():
        OPERATIONS[f"{generator.__name__}-{name}"] = lambda trial, v=value: generator(trial, v)
    if not variants:
        OPERATIONS[generator.__name__] = generator
    return generator


def visit(lock):
    with lock:
        pass


# Locks

LOCKS = {
    "lock": lambda: threading.Lock(),
    "rlock": lambda: threading.RLock(),
    "adopted": unpatched.allocate_lock,
    "adopted_rlock": unpatched.RLockType,
    "condition": threading.Condition,
}


def _check_lock(trial, lock):
    trial.assert_free(lock if hasattr(lock, "_is_owned") else threading.Condition(lock))


@operation(**LOCKS)
def with_a_free_lock(trial, make):
    lock = make()
    yield partial(visit, lock)
    _check_lock(trial, lock)


@operation(**LOCKS)
def with_a_held_lock(trial, make):
    lock = make()
    holder = trial.partner(lock.release, lock.acquire)
    yield partial(visit, lock)
    holder.result()
    _check_lock(trial, lock)


@operation(**LOCKS)
def release_to_a_waiter(trial, make):
    lock, released = make(), []
    lock.acquire()
    waiter = trial.waiting(visit, lock)
    yield lambda: released.append(lock.release())
    waiter.join(0 if released else 0.01)
    if not released and waiter.is_alive() and not trial.is_free(lock):
        lock.release()
    waiter.result()


@operation(lock=LOCKS["lock"], rlock=LOCKS["rlock"])
def wait_on_a_condition(trial, make):
    condition, notified = threading.Condition(make()), []

    def notify():
        with condition:
            notified.append(True)
            condition.notify()

    def wait():
        with condition:
            while not notified:
                condition.wait()

    notifier = trial.partner(notify)
    yield wait
    trial.assert_free(condition)
    notifier.result()
    assert not condition._waiters


@operation
def set_an_event(trial):
    event = threading.Event()
    waiters = [trial.waiting(event.wait) for _ in range(2)]
    yield event.set
    if not event.is_set():
        event.set()
    assert all(waiter.result() for waiter in waiters)


@operation
def wait_for_an_event(trial):
    event = threading.Event()
    setter = trial.partner(event.set)
    yield event.wait
    setter.result()
    assert trial.elsewhere(event.wait)


@operation
def release_a_semaphore(trial):
    semaphore, taken = threading.Semaphore(0), []
    waiter = trial.waiting(lambda: taken.append(semaphore.acquire()))
    yield semaphore.release
    with semaphore._cond:
        if not taken and not semaphore._value and semaphore._cond._waiters:
            semaphore._value += 1
            semaphore._cond.notify()
    waiter.result()


@operation
def acquire_a_semaphore(trial):
    semaphore, taken = threading.Semaphore(0), []
    releaser = trial.partner(semaphore.release)
    yield lambda: taken.append(semaphore.acquire())
    releaser.result()
    assert trial.elsewhere(semaphore.acquire, False) != bool(taken) or trial.from_a_hook


@operation
def count_down(trial):
    latch = vthreads.CountDownLatch(1)
    waiter = trial.waiting(latch.wait)
    yield latch.count_down
    if latch.count:
        latch.count_down()
    assert waiter.result()


# Queues and channels


QUEUES = {"queue": queue.Queue, "priority": queue.PriorityQueue, "simple": queue.SimpleQueue}


@operation(**QUEUES)
def put_for_a_consumer(trial, make):
    items = make()
    consumer = trial.waiting(items.get)
    yield partial(items.put, "item")
    consumer.join(0.002)
    if items.empty() and consumer.state.name == "WAITING":
        items.put("second")
    assert consumer.result()


@operation(**QUEUES)
def get_from_a_producer(trial, make):
    items, got = make(), []
    producer = trial.partner(partial(items.put, "item"))
    yield lambda: got.append(items.get())
    producer.result()
    _conserved(trial, got, partial(items.get, False), queue.Empty)


def _conserved(trial, got, take, empty):
    """A hook that raises as a call returns loses its result, whatever is called."""
    with contextlib.suppress(empty):
        got.append(trial.elsewhere(take))
    assert got == ["item"] or (not got and trial.from_a_hook)


@operation
def put_in_a_full_queue(trial):
    items = queue.Queue(1)
    items.put("first")
    consumer = trial.partner(items.get)
    yield partial(items.put, "second", timeout=PATIENCE)
    assert consumer.result() == "first"
    assert items.unfinished_tasks == 1 + trial.elsewhere(items.qsize)


@operation
def finish_a_queues_task(trial):
    items = queue.Queue()
    items.put(None)
    joiner = trial.waiting(items.join)
    yield items.task_done
    if items.unfinished_tasks:
        items.task_done()
    joiner.result()


def _select_receive(channel):
    return vthreads.select(channel.receiving(), vthreads.Channel().receiving())[1]


RECEIVES = {"receive": vthreads.Channel.receive, "select": _select_receive}


@operation(**RECEIVES)
def receive_from_a_channel(trial, receive):
    channel, got = vthreads.Channel(1), []
    sender = trial.partner(partial(channel.send, "item"))
    yield lambda: got.append(receive(channel))
    sender.result()
    _conserved(trial, got, partial(channel.receive, 0), TimeoutError)


@operation
def send_to_a_receiver(trial):
    channel = vthreads.Channel()
    receiver = trial.waiting(list, channel)
    yield partial(channel.send, "item")
    trial.elsewhere(channel.send, "last")
    channel.close()
    assert receiver.result() in (["last"], ["item", "last"])


@operation
def close_a_channel(trial):
    channel = vthreads.Channel()
    receivers = [trial.waiting(list, channel) for _ in range(2)]
    yield channel.close
    if not channel.closed:
        channel.close()
    assert [receiver.result() for receiver in receivers] == [[], []]


# Threads


THREADS = {
    "plain": lambda fn: threading.Thread(target=fn, daemon=True),
    "virtual": lambda fn: quiet().unstarted(fn),
    "platform": lambda fn: quiet(vthreads.Thread.of_platform()).unstarted(fn),
}


@operation(**THREADS)
def start_a_thread(trial, make):
    ran = threading.Semaphore(0)
    thread = make(ran.release)
    yield thread.start
    with contextlib.suppress(RuntimeError):  # It has been started.
        thread.start()
    ran.acquire()
    thread.join()
    assert not ran.acquire(False) and thread not in threading.enumerate()


@operation(spawn=vthreads.spawn, run=vthreads.run, blocking=vthreads.blocking)
def call_on_another_thread(trial, call):
    yield partial(call, vthreads.yield_now)
    for thread in threading.enumerate():
        if thread.name.startswith("VirtualThread") and thread is not threading.current_thread():
            thread.join()


@operation
def join_a_thread(trial):
    thread = quiet().start(vthreads.park)
    other = trial.waiting(thread.join)
    trial.partner(partial(vthreads.unpark, thread))
    yield thread.join
    other.join()
    assert not thread._vthreads_task.joiners


@operation(interrupt=vthreads.interrupt, unpark=vthreads.unpark)
def wake_a_parked_thread(trial, wake):
    thread = trial.waiting(vthreads.park)
    yield partial(wake, thread)
    task = thread._vthreads_task
    if thread.state.name == "WAITING" and not (task.permit or task.interruption):
        wake(thread)
    thread.join()


@operation
def sleep_in_blocks(trial):
    def sleep():
        with vthreads.timeout(PATIENCE), vthreads.uninterruptible(), vthreads.no_preemption():
            time.sleep(0.0001)

    yield sleep
    if trial.from_a_hook:  # A hook can skip any `__exit__` that is written in Python.
        task = vthreads._core.current_task()
        del task.scopes[:-1]
        task.no_preemption = 0


@operation
def fork_in_a_scope(trial):
    scope, alive = vthreads.TaskScope(limit=1), []

    def child():
        alive.append(True)
        try:
            vthreads.yield_now()
        finally:
            alive.pop()

    def fork_two():
        with scope:
            scope.fork(child)
            scope.fork(child)

    yield fork_two
    if trial.from_a_hook and scope._state == "open":
        scope.__exit__(None, None, None)
    assert not alive and scope._state in ("new", "ended")


@operation(unbounded=None, bounded=1)
def submit_to_an_executor(trial, limit):
    with vthreads.VirtualThreadExecutor(limit) as executor:
        yield lambda: executor.submit(int).result()
        if not trial.from_a_hook:
            assert executor.submit(int).result() == 0


@operation
def set_a_futures_result(trial):
    future = concurrent.futures.Future()
    waiter = trial.waiting(future.result)
    yield partial(future.set_result, "value")
    trial.assert_free(future._condition)
    if not future.done():
        future.set_result("value")
    elif trial.from_a_hook:  # The stdlib's method calls back, so hooks stay on inside it.
        with future._condition:
            future._condition.notify_all()
    assert waiter.result() == "value"


@operation
def map_in_parallel(trial):
    yield lambda: list(vthreads.parallel_map(abs, [1, 2]))


class Pair(vthreads.RecursiveTask):
    def compute(self):
        return 2


@operation
def join_a_fork_join_task(trial):
    task = Pair()
    yield task.join
    with contextlib.suppress(
        Exception, vthreads.Interrupted
    ):  # It keeps an exception that came inside it.
        assert quiet().start(task.join).result() == 2
    assert task.done()


# Files and sockets


@operation(text="w", binary="wb")
def write_to_a_file(trial, mode):
    data = "x" if mode == "w" else b"x"
    with tempfile.TemporaryFile(mode) as file:
        yield lambda: (file.write(data), file.flush())
        trial.elsewhere(lambda: (file.write(data), file.flush()))
        # A hook that raises as a raw write returns makes the buffer write that data again.
        assert os.fstat(file.fileno()).st_size in (1, 2, 3 * trial.from_a_hook)


def _waiting_in_the_runtime(call):
    """Outside a timeout block the main thread would wait in C, where no partner can see it."""
    with vthreads.timeout(PATIENCE):
        yield call


@operation
def read_a_line_from_a_pipe(trial):
    reader, writer = os.pipe()
    with open(reader, "rb") as source, io.FileIO(writer, "w") as sink:
        sender = trial.partner(partial(sink.write, b"first\n"))
        yield from _waiting_in_the_runtime(source.readline)
        sender.result()
        sink.write(b"second\n")
        assert trial.elsewhere(source.readline) in (b"first\n", b"second\n")


@operation(blocking=None, timeout=PATIENCE)
def receive_from_a_socket(trial, timeout):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(timeout)
        sender = trial.partner(partial(theirs.sendall, b"1"))
        yield from _waiting_in_the_runtime(partial(ours.recv, 1))
        sender.result()
        theirs.sendall(b"2")
        assert trial.elsewhere(ours.recv, 9) in (b"12", b"2")
        assert ours.gettimeout() == timeout


@operation
def close_a_socket_in_use(trial):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        receiver = trial.waiting(ours.recv, 1)
        yield ours.close
        theirs.sendall(b"1")
        assert receiver.result() == b"1"
