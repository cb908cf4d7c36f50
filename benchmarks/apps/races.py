"""Small programs with known concurrency bugs. The one subclass of each is its correction.

A program is its state, some workers that each get a thread, and a check for when they have ended.
It uses only the stdlib, so that any tool can run it.
"""

import queue
import threading
import time
from concurrent.futures import Future


class Program:
    def workers(self):
        raise NotImplementedError

    def holds(self):
        return True

    @classmethod
    def main(cls):
        program = cls()
        threads = [threading.Thread(target=worker) for worker in program.workers()]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert program.holds()


class LostUpdate(Program):
    def __init__(self):
        self.count = 0
        self.lock = threading.Lock()

    def add(self):
        count = self.count
        self.count = count + 1

    def workers(self):
        return [self.add, self.add]

    def holds(self):
        return self.count == 2


class LostUpdateFixed(LostUpdate):
    def add(self):
        with self.lock:
            super().add()


class CheckThenAct(Program):
    def __init__(self):
        self.balance = 100
        self.lock = threading.Lock()

    def withdraw(self):
        if self.balance >= 70:
            with self.lock:
                self.balance -= 70

    def workers(self):
        return [self.withdraw, self.withdraw]

    def holds(self):
        return self.balance == 30


class CheckThenActFixed(CheckThenAct):
    def withdraw(self):
        with self.lock:
            if self.balance >= 70:
                self.balance -= 70


class LockOrder(Program):
    def __init__(self):
        self.first, self.second = threading.Lock(), threading.Lock()

    def forward(self):
        with self.first, self.second:
            pass

    def backward(self):
        with self.second, self.first:
            pass

    def workers(self):
        return [self.forward, self.backward]


class LockOrderFixed(LockOrder):
    def backward(self):
        self.forward()


class Philosophers(Program):
    def __init__(self):
        self.forks = [threading.Lock() for _ in range(4)]

    def reach(self, seat):
        return seat, (seat + 1) % 4

    def eat(self, seat):
        left, right = self.reach(seat)
        with self.forks[left], self.forks[right]:
            pass

    def workers(self):
        return [lambda seat=seat: self.eat(seat) for seat in range(4)]


class PhilosophersFixed(Philosophers):
    def reach(self, seat):
        return sorted(super().reach(seat))


class MissedNotify(Program):
    def __init__(self):
        self.ready = False
        self.changed = threading.Condition()

    def wait(self):
        if not self.ready:
            with self.changed:
                self.changed.wait()

    def announce(self):
        with self.changed:
            self.ready = True
            self.changed.notify()

    def workers(self):
        return [self.wait, self.announce]


class MissedNotifyFixed(MissedNotify):
    def wait(self):
        with self.changed:
            while not self.ready:
                self.changed.wait()


class IfForWhile(Program):
    def __init__(self):
        self.items = []
        self.changed = threading.Condition()

    def take(self):
        with self.changed:
            if not self.items:
                self.changed.wait()
            self.items.pop()

    def give(self):
        with self.changed:
            self.items.append(1)
            self.changed.notify()

    def workers(self):
        return [self.take, self.give, self.give, self.take]


class IfForWhileFixed(IfForWhile):
    def take(self):
        with self.changed:
            while not self.items:
                self.changed.wait()
            self.items.pop()


class NotifyOneOfTwo(Program):
    def __init__(self):
        self.is_open = False
        self.changed = threading.Condition()

    def enter(self):
        with self.changed:
            while not self.is_open:
                self.changed.wait()

    def open(self):
        with self.changed:
            self.is_open = True
            self.changed.notify()

    def workers(self):
        return [self.open, self.enter, self.enter]


class NotifyOneOfTwoFixed(NotifyOneOfTwo):
    def open(self):
        with self.changed:
            self.is_open = True
            self.changed.notify_all()


class DoubleClose(Program):
    def __init__(self):
        self.closed = False
        self.releases = []
        self.lock = threading.Lock()

    def close(self):
        if not self.closed:
            self.releases.append("handle")
            self.closed = True

    def workers(self):
        return [self.close, self.close]

    def holds(self):
        return len(self.releases) == 1


class DoubleCloseFixed(DoubleClose):
    def close(self):
        with self.lock:
            super().close()


class UseAfterClose(Program):
    def __init__(self):
        self.buffer = []

    def write(self):
        if self.buffer is not None:
            self.buffer.append("line")

    def close(self):
        self.buffer = None

    def workers(self):
        return [self.write, self.close]


class UseAfterCloseFixed(UseAfterClose):
    def write(self):
        buffer = self.buffer
        if buffer is not None:
            buffer.append("line")


class PublishedTooEarly(Program):
    def __init__(self):
        self.settings = None
        self.lock = threading.Lock()

    def load(self):
        self.settings = {}
        self.settings["port"] = 80

    def read(self):
        if self.settings is None:
            with self.lock:
                if self.settings is None:
                    self.load()
        assert self.settings["port"] == 80

    def workers(self):
        return [self.read, self.read]


class PublishedTooEarlyFixed(PublishedTooEarly):
    def load(self):
        self.settings = {"port": 80}


class SignalBeforeData(Program):
    def __init__(self):
        self.result = None
        self.done = threading.Event()

    def produce(self):
        self.done.set()
        self.result = 42

    def consume(self):
        self.done.wait()
        assert self.result == 42

    def workers(self):
        return [self.produce, self.consume]


class SignalBeforeDataFixed(SignalBeforeData):
    def produce(self):
        self.result = 42
        self.done.set()


class ClearedTooLate(Program):
    def __init__(self):
        self.jobs = []
        self.bell = threading.Event()

    def submit(self):
        self.jobs.append("job")
        self.bell.set()

    def serve(self):
        while not self.jobs:
            self.bell.clear()
            self.bell.wait()

    def workers(self):
        return [self.serve, self.submit]


class ClearedTooLateFixed(ClearedTooLate):
    def serve(self):
        while not self.jobs:
            self.bell.wait()
            self.bell.clear()


class EmptyThenGet(Program):
    def __init__(self):
        self.jobs = queue.Queue()
        for job in range(3):
            self.jobs.put(job)

    def drain(self):
        while not self.jobs.empty():
            self.jobs.get()

    def workers(self):
        return [self.drain, self.drain]

    def holds(self):
        return self.jobs.empty()


class EmptyThenGetFixed(EmptyThenGet):
    def drain(self):
        while True:
            try:
                self.jobs.get_nowait()
            except queue.Empty:
                return


class ChangedWhileIterating(Program):
    def __init__(self):
        self.sessions = {"a": 1, "b": 2}

    def total(self):
        total = 0
        for value in self.sessions.values():
            total += value

    def log_in(self):
        self.sessions["c"] = 3

    def workers(self):
        return [self.total, self.log_in]


class ChangedWhileIteratingFixed(ChangedWhileIterating):
    def total(self):
        total = 0
        for value in self.sessions.copy().values():
            total += value


class TornTransfer(Program):
    def __init__(self):
        self.here, self.there = 100, 0
        self.lock = threading.Lock()

    def transfer(self):
        with self.lock:
            self.here -= 10
        with self.lock:
            self.there += 10

    def audit(self):
        with self.lock:
            assert self.here + self.there == 100

    def workers(self):
        return [self.transfer, self.audit]


class TornTransferFixed(TornTransfer):
    def transfer(self):
        with self.lock:
            self.here -= 10
            self.there += 10


class CancelledMeanwhile(Program):
    def __init__(self):
        self.future = Future()

    def finish(self):
        if not self.future.cancelled():
            self.future.set_result(1)

    def cancel(self):
        self.future.cancel()

    def workers(self):
        return [self.finish, self.cancel]


class CancelledMeanwhileFixed(CancelledMeanwhile):
    def finish(self):
        if self.future.set_running_or_notify_cancel():
            self.future.set_result(1)


class ExpiredMeanwhile(Program):
    def __init__(self):
        self.cache = {"token": "secret"}

    def use(self):
        time.sleep(0.002)
        return self.cache["token"] if self.is_cached() else None

    def is_cached(self):
        found = "token" in self.cache
        return found

    def expire(self):
        time.sleep(0.002)
        del self.cache["token"]

    def workers(self):
        return [self.use, self.expire]


class ExpiredMeanwhileFixed(ExpiredMeanwhile):
    def use(self):
        time.sleep(0.002)
        return self.cache.get("token")


class StaleRead(Program):
    """It takes two switches: the reader must see a first write, and then miss the second."""

    def __init__(self):
        self.version = self.copy = 0
        self.lock = threading.Lock()

    def write(self):
        for version in (1, 2):
            self.version = version
            self.copy = version

    def read(self):
        if self.version == 1:
            seen = self.copy
            assert seen != 2

    def workers(self):
        return [self.write, self.read]


class StaleReadFixed(StaleRead):
    def write(self):
        with self.lock:
            super().write()

    def read(self):
        with self.lock:
            super().read()


BUGGY = Program.__subclasses__()
CORRECTED = [program.__subclasses__()[0] for program in BUGGY]
