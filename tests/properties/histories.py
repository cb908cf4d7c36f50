"""Prints what came of seeded random calls, to compare a run with the C and one without.

Each call is a new thread's, on one carrier. The next begins once every thread has ended or parked,
so a history does not depend on timing.
"""

import json
import queue
import random
import socket
import sys
import threading
import time

import vthreads
from vthreads._core import wait_fd
from vthreads._os.poller import WRITE
from vthreads._speedups import fast_paths
from vthreads._sync import lock

STEPS = 60
_WRITABLE, _PEER = socket.socketpair()
ODD_VALUES = (0, 1, -1, 2.5, None, True, "text", 1 << 70)


def _locks(dice):
    mutex = dice.choice([threading.Lock, threading.RLock])()

    def block(n):
        with mutex:
            time.sleep(0)
            return mutex.acquire(False) and mutex.release()

    def hold(n):
        with mutex:
            gate.get()

    gate = queue.SimpleQueue()
    return [
        block,
        hold,
        gate.put,
        lambda n: mutex.acquire() and mutex.release(),
        lambda n: mutex.acquire(ODD_VALUES[n % 2], ODD_VALUES[n % 3]) and mutex.release(),
        lambda n: mutex.__exit__(None, None, None) if n < 2 else None,
    ]


def _queues(dice):
    items = queue.Queue(dice.randrange(3))
    return [
        items.put,
        lambda n: items.put(ODD_VALUES[n], n % 2),
        lambda n: items.put(n, timeout=-1 if n % 2 else 0),
        lambda n: items.get(),
        lambda n: items.get(n % 2),
        lambda n: items.get(timeout=0),
        lambda n: items.task_done(),
        lambda n: (items.qsize(), items.unfinished_tasks),
        lambda n: vars(items).update(_get=items.queue.pop) if n == 0 else None,
        lambda n: items.shutdown() if n == 0 and hasattr(items, "shutdown") else None,
    ]


def _channels(dice):
    channel = vthreads.Channel(dice.choice([0, 0, 2, None]))
    return [
        channel.send,
        lambda n: channel.send((n,), None if n else 0),
        lambda n: channel.receive(),
        lambda n: channel.receive(None if n else 0),
        lambda n: vthreads.select(channel.sending(n) if n % 2 else channel.receiving()),
        lambda n: channel.close() if dice.random() < 0.1 else None,
    ]


def _sockets(dice):
    near, far = socket.socketpair()
    far.settimeout(dice.choice([None, None, 3600, 0]))

    def receive_into(n):
        buffer = bytearray(4)
        return far.recv_into(buffer if n else bytes(4), n - 2), buffer

    return [
        lambda n: near.sendall(bytes(range(n))),
        lambda n: near.send(memoryview(b"abcdefgh")[:: n % 2 + 1]),
        lambda n: near.send(ODD_VALUES[n]),
        lambda n: far.recv(n - 1),
        lambda n: far.recv(ODD_VALUES[n], socket.MSG_PEEK if n == 1 else 0),
        receive_into,
        lambda n: near.close() if dice.random() < 0.1 else None,
    ]


def _threads(dice):
    event, started = threading.Event(), [vthreads.spawn(int)]

    def start(n):
        thread = threading.Thread(target=event.wait, daemon=True)
        thread.start()
        started.append(thread)
        return thread.start() if n == 0 else thread.is_alive()

    return [
        start,
        lambda n: vthreads.spawn(divmod, 7, ODD_VALUES[n]).result(),
        lambda n: vthreads.spawn(dict, key=n).result(),
        lambda n: vthreads.spawn(ODD_VALUES[n]),
        lambda n: started[n % len(started)].join(),
        lambda n: event.set() if n % 2 else event.clear(),
        lambda n: time.sleep((0, 0.0, -1, None, 3600, 3600.0, float("nan"), 1 << 70)[n]),
    ]


SUBJECTS = _locks, _queues, _channels, _sockets, _threads


def _outcome(call, number):
    try:
        return repr(call(number))
    except (Exception, vthreads.Interrupted) as error:
        return f"{type(error).__name__}: {error}"


def _settle(threads):
    calm = 0
    while calm < 2:
        wait_fd(_WRITABLE.fileno(), WRITE, None, "a poll")  # That wakes the others' waits too.
        busy = any(each.state is vthreads.ThreadState.RUNNABLE for each in threads)
        calm = 0 if busy else calm + 1


def history(seed):
    dice = random.Random(seed)
    calls = SUBJECTS[seed % len(SUBJECTS)](dice)
    threads, events = {}, []
    for step in range(STEPS):
        if threads and dice.random() < 0.15:
            victim = dice.choice(list(threads.values()))
            victim.interrupt()
            victim.join()
        else:
            threads[step] = vthreads.spawn(_outcome, dice.choice(calls), dice.randrange(8))
        _settle(threads.values())
        for number in [number for number, each in threads.items() if not each.is_alive()]:
            events.append((seed, step, number, threads.pop(number).result()))
    return events


if __name__ == "__main__":
    vthreads.configure(parallelism=1, time_slice=0)
    vthreads.patch_all()
    threading.excepthook = lambda arguments: None  # Failures come out of `result`.
    lock._GRACE = 1e-4  # No holder here is about to release.
    lock._PATIENCE = 3600
    start = vthreads.Thread.of_virtual().daemon().start
    events = [start(history, seed).result() for seed in range(*map(int, sys.argv[1:]))]
    print(json.dumps([fast_paths.is_on(), events]))
