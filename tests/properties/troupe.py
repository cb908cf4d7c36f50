"""Threads that make calls on one object, a step at a time, and the history of what came of them."""

import queue
import threading
from time import monotonic
from typing import NamedTuple

import vthreads
from tests.properties.oracle import WITHDRAW
from tests.properties.subjects import BLOCKED, Call, perform
from tests.support import PATIENCE
from vthreads._os import unpatched

BRIEF, LONG = 0.0003, 3600


class Step(NamedTuple):
    actor: int  # if it is waiting, it is interrupted first
    call: Call
    hazard: str | None  # "timeout" for a brief `timeout()` block; "interrupt" for a pending one

    @property
    def may_block(self):
        return self.hazard is None and self.call.timeout in (None, LONG)


class _Actor:
    def __init__(self, start, subject):
        self.step = self.outcome = None
        self._subject = subject
        self.inbox = queue.SimpleQueue()
        self.thread = start(self._serve)

    def _serve(self):
        for step in iter(self.inbox.get, None):
            self.outcome = self._act(step)

    def _act(self, step):
        if step.hazard == "interrupt":
            threading.current_thread().interrupt()
        interrupts = 0
        try:
            with vthreads.timeout(BRIEF if step.hazard == "timeout" else None):
                outcome = perform(self._subject, step.call)
        except TimeoutError:
            outcome = BLOCKED
        except vthreads.Interrupted:
            outcome, interrupts = BLOCKED, 1
        try:
            vthreads.yield_now()
        except vthreads.Interrupted:
            interrupts += 1
        return outcome, interrupts

    def wait_in_progress(self):
        if not self.thread.is_alive():
            self.thread.result()
        waiter = self.thread._vthreads_task.waiter
        return waiter if waiter is not None and waiter.ticket and self.inbox.empty() else None


class Troupe:
    def __init__(self, starters, subject):
        self._actors = [_Actor(start, subject) for start in starters]
        self.history = []  # of actor, call and outcome

    def play(self, steps):
        try:
            for step in steps:
                self._interrupt(step.actor)
                actor = self._actors[step.actor]
                actor.step = step
                actor.inbox.put(step)
                self._settle(None if step.may_block else actor)
                self._record(step.actor, int(step.hazard == "interrupt"))
            for number in range(len(self._actors)):
                self._interrupt(number)
        finally:
            for actor in self._actors:
                actor.inbox.put(None)
        for actor in self._actors:
            actor.thread.result(PATIENCE)
        return self.history

    def _interrupt(self, number):
        actor = self._actors[number]
        if actor.step is not None:
            actor.thread.interrupt()
            self._settle(actor)
            self._record(number, 1)

    def _settle(self, finisher):
        """Wait until two looks find every thread in the same wait, so that none can be running."""
        deadline = monotonic() + PATIENCE
        while True:
            if finisher is None or finisher.outcome is not None:
                waits = [actor.wait_in_progress() for actor in self._actors]
                if all(waits) and waits == [actor.wait_in_progress() for actor in self._actors]:
                    return
            assert monotonic() < deadline, f"no end to the step after {self.history}"
            unpatched.sleep(1e-5)

    def _record(self, mover, interrupts_sent):
        """First the thread that moved, then those that it let go, then those that still wait."""
        busy = [(number, actor) for number, actor in enumerate(self._actors) if actor.step]
        busy.sort(key=lambda pair: (pair[0] != mover, pair[1].outcome is None))
        for number, actor in busy:
            outcome, interrupts = actor.outcome or (BLOCKED, None)
            self.history.append((number, actor.step.call, outcome))
            if actor.outcome is not None:
                sent = interrupts_sent if number == mover else 0
                assert interrupts == sent, "each interrupt is raised exactly once"
                if outcome == BLOCKED:
                    assert sent or not actor.step.may_block, "a wait gave up for no reason"
                    self.history.append((number, WITHDRAW, None))
                actor.step = actor.outcome = None
