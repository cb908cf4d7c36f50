"""Prints what came of seeded random calls, to compare a run with the C and one without.

Each call is a new thread's. The next begins once every thread has ended or parked, so a history
does not depend on timing. The arguments are the number of carriers, the time slice, and the range
of seeds.
"""

import json
import math
import os
import queue
import random
import socket
import sys
import threading
import time

import vthreads
from vthreads._core import FileWaiter, runtime
from vthreads._io.readiness import is_ready
from vthreads._os.poller import READ
from vthreads._speedups import fast_paths
from vthreads._sync import lock

STEPS = 60
ODD_VALUES = (0, 1, -1, 2.5, None, True, "text", 1 << 70)
TIMEOUTS = (0, 0, 0.0, -1, None, 3600, 3600.0, "text")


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
        lambda n: mutex.acquire(timeout=TIMEOUTS[n]) and mutex.release(),
        lambda n: mutex.__exit__(None, None, None) if n < 2 else None,
    ]


def _conditions(dice):
    condition = threading.Condition(dice.choice([threading.Lock, threading.RLock])())
    semaphore = dice.choice([threading.Semaphore, threading.BoundedSemaphore])(dice.randrange(3))

    def holding(method, *args):
        with condition:
            return method(*args)

    return [
        lambda n: holding(condition.wait, TIMEOUTS[n]),
        lambda n: holding(condition.notify, ODD_VALUES[n]),
        lambda n: condition.notify() if n % 2 else condition.wait(),
        lambda n: semaphore.acquire(n > 0, TIMEOUTS[n]),
        lambda n: semaphore.acquire(bool(n % 2)),
        lambda n: semaphore.release(n if n < 3 else 1),
    ]


def _simple_queues(dice):
    items = queue.SimpleQueue()
    return [
        items.put,
        items.put_nowait,
        lambda n: items.get(),
        lambda n: items.get(block=bool(n % 2)),
        lambda n: items.get(timeout=TIMEOUTS[n]),
    ]


def _queues(dice):
    items = queue.Queue(dice.randrange(3))
    return [
        items.put,
        lambda n: items.put(ODD_VALUES[n], n % 2),
        lambda n: items.put(n, timeout=TIMEOUTS[n]),
        lambda n: items.get(),
        lambda n: items.get(n % 2),
        lambda n: items.get(timeout=TIMEOUTS[n]),
        lambda n: items.task_done(),
        lambda n: (items.qsize(), items.unfinished_tasks),
        lambda n: vars(items).update(_get=items.queue.pop) if n == 0 else None,
        lambda n: items.shutdown() if n == 0 and hasattr(items, "shutdown") else None,
    ]


def _channels(dice):
    channel = vthreads.Channel(dice.choice([0, 0, 2, None]))
    return [
        channel.send,
        lambda n: channel.send((n,), TIMEOUTS[n]),
        lambda n: channel.receive(),
        lambda n: channel.receive(TIMEOUTS[n]),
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


def _pipes(dice):
    reading, writing = os.pipe()
    os.set_blocking(reading, dice.random() < 0.8)
    return [
        lambda n: os.write(writing, bytes(range(n))),
        lambda n: os.write(writing, memoryview(b"abcdefgh")[:: n % 2 + 1]),
        lambda n: os.write(writing, ODD_VALUES[n]),
        lambda n: os.read(reading, n - 1),
        lambda n: os.read(writing if n else reading, ODD_VALUES[n]),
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


SUBJECTS = _locks, _conditions, _simple_queues, _queues, _channels, _sockets, _pipes, _threads


def _outcome(call, number, computation):
    end = time.monotonic() + computation
    while time.monotonic() < end:
        pass
    try:
        return repr(call(number))
    except (Exception, vthreads.Interrupted) as error:
        return f"{type(error).__name__}: {error}"


def _tasks():
    return {task for pool in runtime.pools for task in pool.tasks()}


def _lasting_wait(task):
    """The task's waiter, if only another thread can end its wait."""
    waiter = task.waiter
    if waiter is None or (on := waiter.on) is None or not waiter.is_pending:
        return None
    if isinstance(waiter, FileWaiter) and is_ready(on if type(on) is int else on.fileno(), READ):
        return None
    is_brief = (getattr(waiter, "deadline", None) or math.inf) < time.monotonic() + 60
    return None if is_brief else waiter


def _settle(earlier):
    """If two looks find every thread in the same wait, there was a moment when none could run."""
    before = None
    while True:
        waits = set(map(_lasting_wait, _tasks() - earlier))
        if None not in waits and waits == before:
            return
        before = waits
        time.sleep(0)


def history(seed, schedulers, time_slice):
    dice = random.Random(seed)
    subject = SUBJECTS[seed % len(SUBJECTS)]
    calls = subject(dice)
    threads, events, earlier = {}, [], _tasks()
    for step in range(STEPS):
        if threads and dice.random() < 0.15:
            victim = dice.choice(list(threads.values()))
            victim.interrupt()
            victim.join()
        else:
            call = dice.choice(calls)
            # Readers on different carriers would race for what is written.
            reads = subject in (_sockets, _pipes) and call not in calls[:3]
            reads |= subject is _simple_queues and call not in calls[:2]
            builder = vthreads.Thread.of_virtual().daemon()
            start = builder.scheduler(schedulers[0] if reads else dice.choice(schedulers)).start
            threads[step] = start(
                _outcome, call, dice.randrange(8), dice.uniform(0, 2 * time_slice)
            )
        _settle(earlier)
        for number in [number for number, each in threads.items() if not each.is_alive()]:
            events.append((seed, step, number, threads.pop(number).result()))
    return events


def main(carriers, time_slice, *seeds):
    vthreads.patch_all()
    sys.setswitchinterval(1e-4)
    threading.excepthook = lambda arguments: None  # Failures come out of `result`.
    lock._GRACE = 1e-4  # No holder here is about to release.
    lock._PATIENCE = 3600
    schedulers = [vthreads.Scheduler(1, time_slice=time_slice) for _ in range(carriers)]
    start = vthreads.Thread.of_virtual().daemon().scheduler(schedulers[0]).start
    events = [start(history, seed, schedulers, time_slice).result() for seed in range(*seeds)]
    preemptions = vthreads.stats().preemptions
    print(json.dumps([fast_paths.is_on(), preemptions > 0, events]), flush=True)
    os._exit(0)  # Some threads will wait for ever.


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
