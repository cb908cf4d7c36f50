"""One run of a scenario: real OS threads, of which only the one with the baton moves.

Left alone, a thread keeps the baton until it blocks, and the clock moves only when all are blocked.
A schedule lists the departures from that: at which step the baton goes to which thread. Giving it
to a thread in a timed wait moves the clock to that wait's end.
"""

import contextlib
import os
import sys
import traceback
from typing import NamedTuple

from vthreads._os import unpatched

_Signal, _start_thread = unpatched.Signal, unpatched.start_thread  # the real ones
_MOST_STEPS = 50_000
_WATCHDOG = 40  # real seconds


class Choice(NamedTuple):
    step: int
    thread: int
    preempts: bool  # if not, the baton had to move anyway


class _Stop(BaseException):
    """Ends a background thread, once all others have ended."""


class _Thread:
    def __init__(self, number, name, body, background):
        self.number, self.name, self.body, self.background = number, name, body, background
        self.can_go = None  # while blocked, says whether it need no longer be
        self.deadline = None
        self.frame = None


class _Turn:
    """A pipe. Without the GIL, Python's own waits yield the core, which is slow if it is busy."""

    def __init__(self):
        self._from, self._to = os.pipe()

    def send(self):
        unpatched.os.write(self._to, b".")

    def wait(self):
        unpatched.os.read(self._from, 1)


class _Runner:
    """An OS thread, kept from run to run because starting one costs more than a run."""

    idle = []

    def __init__(self, prepare):
        self.turn = _Turn()
        _start_thread(self._serve, (prepare,))

    def _serve(self, prepare):
        prepare()
        while True:
            self.turn.wait()
            self.job()


class Run:
    """After a failure its threads stay blocked for good, so the process should end."""

    current = None

    def __init__(self, choose, prepare_thread):
        self._choose = choose  # given the step and the possible departures, returns one or None
        self._prepare_thread = prepare_thread
        self._threads = []
        self._holder = None
        self._started = 0
        self._over = _Signal()
        self._stopping = False
        self.exploring = False
        self.now = 1000.0
        self.stalled = 0.0  # how long every thread has been blocked at once
        self.steps = 0
        self.schedule = []
        self.story = []
        self.handlers = []  # of the signals that have come for the main thread
        self.failure = None

    def execute(self, main):
        Run.current = self
        self._holder = self.start(main, "main")
        self._holder.runner.turn.send()
        if not self._over.wait(_WATCHDOG):
            self.failure = "a thread is blocked in a call that the explorer does not replace"
        return self

    def start(self, body, name, background=False):
        thread = _Thread(self._started, name, body, background)
        self._started += 1
        thread.runner = _Runner.idle.pop() if _Runner.idle else _Runner(self._prepare_thread)
        thread.runner.job = lambda: self._live(thread)
        self._threads.append(thread)
        return thread

    def _live(self, thread):
        try:
            thread.body()
        except _Stop:
            pass
        except BaseException:
            self.fail(f"{thread.name} raised:\n{traceback.format_exc()}")
        thread.body = None
        self._threads.remove(thread)
        _Runner.idle.append(thread.runner)
        self._stopping = all(other.background for other in self._threads)
        if self._threads:
            self._holder = self._successor(thread, None)
            self._holder.runner.turn.send()
        else:
            self._over.send()

    def fail(self, reason):
        self.failure = reason
        self._over.send()
        _Signal().wait()

    def _others_are_blocked(self, me):
        return not any(self._is_free(thread) for thread in self._threads if thread is not me)

    def settle(self):
        """Let every other thread run until it blocks."""
        me = self._holder
        self.block(lambda: self._others_are_blocked(me))

    @contextlib.contextmanager
    def undisturbed(self):
        exploring, self.exploring = self.exploring, False
        yield
        self.exploring = exploring

    def point(self, frame):
        """Another thread may be given the baton here."""
        if self.exploring:
            me = self._holder
            departures = [
                (thread, True)
                for thread in self._threads
                if thread is not me and (thread.deadline is not None or self._is_free(thread))
            ]
            chosen = self._decide(departures)
            if chosen is not None:
                self._tell(me, "is preempted", frame, chosen)
                self._pass(me, chosen)

    def block(self, can_go, timeout=None):
        """Wait until `can_go()`, or for `timeout` seconds of the run's clock."""
        me = self._holder
        me.can_go, me.frame = can_go, sys._getframe(1)
        me.deadline = None if timeout is None else self.now + timeout
        if not self._is_free(me):
            self._pass(me, self._successor(me, me.frame))
        me.can_go = me.deadline = me.frame = None
        if self._stopping:
            raise _Stop

    def _is_free(self, thread):
        if thread.can_go is None or (thread.deadline or 1e99) <= self.now:
            return True
        exploring, self.exploring = self.exploring, False  # the condition may call traced code
        try:
            return thread.can_go()
        finally:
            self.exploring = exploring

    def _successor(self, me, frame):
        free = [thread for thread in self._threads if self._stopping or self._is_free(thread)]
        timed = [t for t in self._threads if t.deadline is not None and t not in free]
        if free:
            usual = free[0]
        elif timed:
            usual = min(timed, key=lambda thread: thread.deadline)
            self.stalled += usual.deadline - self.now
        else:
            self.fail(f"deadlock\n{self._stacks()}")
        departures = [(t, t not in free) for t in free + timed if t is not usual]
        chosen = self._decide(departures if self.exploring and free else []) or usual
        if self.exploring:
            self._tell(me, "blocks" if frame else "ends", frame, chosen)
        return chosen

    def _decide(self, departures):
        self.steps += 1
        if self.steps > _MOST_STEPS:
            self.fail(f"livelock: no end after {_MOST_STEPS} steps\n{self._stacks()}")
        if departures:
            options = {Choice(self.steps, t.number, preempts): t for t, preempts in departures}
            choice = self._choose(self.steps, options)
            if choice is not None:
                self.schedule.append(choice)
                return options[choice]
        return None

    def _pass(self, me, chosen):
        if not self._stopping and not self._is_free(chosen):
            self.now = chosen.deadline
        if chosen is not me:
            self._holder = chosen
            chosen.runner.turn.send()
            me.runner.turn.wait()

    def _tell(self, me, event, frame, chosen):
        while frame is not None and frame.f_code.co_filename.endswith("fake_os.py"):
            frame = frame.f_back
        self.story.append((me.name, event, frame and (frame.f_code, frame.f_lineno), chosen.name))

    def _stacks(self):
        return "".join(
            f"{thread.name} is at:\n{''.join(traceback.format_stack(thread.frame.f_back, 4))}"
            for thread in self._threads
            if thread.frame is not None
        )

    def told(self):
        """The last moves of the baton, in words."""
        lines = []
        for name, event, place, successor in self.story[-30:]:
            if place is not None:
                code, line = place
                event += f" in {code.co_qualname} ({os.path.basename(code.co_filename)}:{line})"
            lines.append(f"  {name} {event}; {successor} runs")
        return "\n".join(lines)
