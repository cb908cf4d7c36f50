"""What a scenario is written against: a fresh runtime for each run, and threads of both kinds."""

import gc
import sys
import traceback
from collections.abc import Callable
from random import Random
from typing import NamedTuple

import vthreads
from tests.races import fake_os, faults
from tests.races.baton import Run
from vthreads._core import collector, current_host, notices, pacing, runtime
from vthreads._core.current import hosts
from vthreads._core.monitor.monitor import Monitor
from vthreads._core.monitor.standby import standby
from vthreads._cpython import signals
from vthreads._sync import waits

SCENARIOS = {}
_watch = Monitor.run
_generators = [  # the package's own sources of chance
    generator
    for name, module in sys.modules.items()
    if name.startswith("vthreads.")
    for value in vars(module).values()
    if isinstance(generator := getattr(value, "__self__", value), Random)
]


class Scenario(NamedTuple):
    play: Callable
    within: tuple[str, ...]
    quick: int | None

    def modules(self):
        names = [name if name in sys.modules else f"vthreads.{name}" for name in self.within]
        found = [
            module
            for name, module in list(sys.modules.items())
            if name in names or name.rpartition(".")[0] in names
        ]
        assert len(found) >= len(names), f"not all of {self.within} exist"
        return [*found, faults]


def scenario(*within, quick=1):
    """Register a scenario, with switch points in the modules or packages `within`.

    The test suite tries all its schedules of up to `quick` preemptions, and a sample of the rest.
    With None, for a scenario that has too many, it only samples.
    """

    def register(play):
        SCENARIOS[play.__name__] = Scenario(play, within, quick)
        return play

    return register


def take_over_process():
    vthreads.patch_all(files=False)
    fake_os.install()
    gc.callbacks.clear()
    collector.install = notices.once = lambda *args: None


class Actor:
    """A platform thread, with as much of `vthreads.Thread` as scenarios need."""

    def __init__(self, run, fn, args):
        self._run, self._outcome = run, []

        def live():
            host = current_host()
            self.task, host.cooperative = host.task, 1
            self._outcome.append(fn(*args))

        self.task = None
        run.start(live, fn.__name__)

    def _begun(self):
        self._run.block(lambda: self.task is not None)
        return self.task

    @property
    def is_waiting(self):
        return self.task is not None and self.task.waiter is not None

    def interrupt(self):
        self._begun().interrupt()

    def unpark(self):
        waits.unpark(self._begun())

    def result(self):
        self._run.block(lambda: bool(self._outcome))
        return self._outcome[0]


class Stage:
    def __init__(self, run: Run):
        self._run = run
        self.settle = run.settle

    def play(self, scenario):
        hosts.clear()
        runtime._reset()
        standby.reset()
        pacing._after_fork()
        signals.after_fork()  # This makes the scenario's thread the main one.
        Monitor.run = lambda monitor, begun: begun.send()
        for generator in _generators:
            generator.seed(0)
        current_host().cooperative = 1
        scenario.play(self)
        self._run.exploring = False
        for pool in runtime.pools:
            pool.close()  # and a carrier that does not end now is a deadlock

    def carriers(self, count, monitor=False, max_carriers=None):
        """Start the scheduler that `vthreads.spawn` uses. Without the monitor, none is pinned."""
        if monitor:
            Monitor.run = _watch
        scheduler = vthreads.Scheduler(count, max_carriers)
        runtime.default = scheduler._pool
        return scheduler

    def platform(self, fn, *args):
        return Actor(self._run, fn, args)

    def virtual(self, fn, *args):
        thread = self.unstarted(fn, *args)
        thread.start()
        return thread

    def unstarted(self, fn, *args):
        builder = vthreads.Thread.of_virtual().daemon(False)
        builder.uncaught_exception_handler(self._fail)
        return builder.unstarted(fn, *args)

    def _fail(self, thread, error):
        self._run.fail(f"a virtual thread raised:\n{traceback.format_exc()}")

    def race(self):
        """The set-up is over: let its threads block, and explore from here on."""
        self.settle()
        self.explore()

    def explore(self):
        self._run.steps, self._run.stalled, self._run.exploring = 0, 0.0, True

    def point(self):
        """A switch point in the scenario's own code."""
        self._run.point(sys._getframe(1))

    def signal(self, handler):
        """A signal comes at some moment from now on. Its handler runs on the scenario's thread."""
        return self.platform(self._run.handlers.append, lambda number, frame: handler())

    def handle_signals(self):
        """A point outside any section, at which a deferred or late handler runs."""
        signals.run_deferred()
        while self._run.handlers:
            self._run.handlers.pop()(0, None)

    def compute(self, seconds):
        """On a virtual thread: run Python code, at the end of which it may be preempted."""
        current_host().preemption_request.compute(seconds)

    def until(self, condition):
        self._run.block(condition)

    def pass_time(self, seconds):
        fake_os.sleep(seconds)

    @property
    def now(self):
        return self._run.now

    @property
    def stalled(self):
        """For how long all threads have been blocked at once, so that only a timer could help."""
        return self._run.stalled
