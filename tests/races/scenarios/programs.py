"""Seeded programs with switch points in the whole runtime, for races that no scenario aims at."""

import queue
import threading
import time
from random import Random

import vthreads
from tests.races.stage import scenario

_PROGRAMS = 20
_EVERYWHERE = (
    "_core",
    "_core.scheduler",
    "_core.monitor",
    "_sync",
    "_threads",
    "_concurrent",
    "_patch.queues",
    "_patch.simple_queue",
)


class _Steps:
    """What a program's threads may do. A step that has a result checks it."""

    def __init__(self, stage):
        self._virtual = stage.virtual
        self._lock, self._rlock = threading.Lock(), threading.RLock()

    def yields(self):
        vthreads.yield_now()

    def sleeps(self):
        time.sleep(0.001)

    def locks(self):
        with self._lock:
            vthreads.yield_now()

    def tries_a_lock(self):
        if self._rlock.acquire(timeout=0.001):
            time.sleep(0.001)
            self._rlock.release()

    def ships(self):
        assert vthreads.blocking(abs, -1) == 1

    def joins(self):
        assert self._virtual(abs, -2).result() == 2

    def _pass_two(self, put, get):
        producer = self._virtual(lambda: (put(0), put(1)))
        assert (get(), get()) == (0, 1)
        producer.result()

    def uses_a_queue(self):
        items = queue.Queue(1)
        self._pass_two(items.put, items.get)

    def uses_a_simple_queue(self):
        items = queue.SimpleQueue()
        self._pass_two(items.put, items.get)

    def uses_a_channel(self):
        channel = vthreads.Channel()
        self._pass_two(channel.send, channel.receive)

    def interrupts(self):
        sleeper = self._virtual(vthreads.Channel().receive)
        sleeper.interrupt()
        sleeper.join()

    def waits_briefly(self):
        event = threading.Event()
        setter = self._virtual(event.set)
        event.wait(0.001)
        setter.result()
        assert event.wait()

    def forks(self):
        with vthreads.TaskScope() as scope:
            children = [scope.fork(abs, -n) for n in range(2)]
        assert [child.result() for child in children] == [0, 1]

    def submits(self):
        with vthreads.VirtualThreadExecutor(max_concurrency=1) as executor:
            assert list(executor.map(abs, [-1, -2])) == [1, 2]

    def maps(self):
        assert list(vthreads.parallel_map(abs, [-1, -2, -3])) == [1, 2, 3]


def _register(seed):
    def play(stage):
        rng = Random(seed)
        stage.carriers(rng.choice([1, 2, 2, 3]), monitor=rng.random() < 0.3)
        steps = _Steps(stage)
        names = [name for name in vars(_Steps) if not name.startswith("_")]

        def take(chosen):
            for name in chosen:
                getattr(steps, name)()

        rng.choice([stage.race, stage.explore])()  # the carriers are asleep, or still starting
        kinds = rng.choices([stage.virtual, stage.platform], [4, 1], k=rng.randint(2, 3))
        for thread in [start(take, rng.choices(names, k=rng.randint(1, 2))) for start in kinds]:
            thread.result()

    play.__name__ = f"seeded_program_{seed}"
    scenario(*_EVERYWHERE, quick=None)(play)


for _seed in range(_PROGRAMS):
    _register(_seed)
