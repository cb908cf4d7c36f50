"""One run of a function and its threads, as the director of a stepped carrier.

    RUNNING ──a failure, or the last non-daemon thread ends──► UNWINDING

The hub gives one thread a turn after another. When none can run it tries, in this order: ready
descriptors, threads in `settle`, the outside world, the next deadline; and then it is a deadlock.
"""

import contextvars
import enum
import gc
import math
import threading
from collections import deque
from collections.abc import Callable
from types import CodeType, FrameType

from vthreads._concurrent import selection
from vthreads._core import (
    SLEEP,
    SteppedPool,
    Task,
    Wait,
    Waiter,
    atomic,
    current_director,
    current_task,
    next_ident,
)
from vthreads._cpython import interpreter
from vthreads._cpython.async_exceptions import Error
from vthreads._errors import Interrupted
from vthreads._os import unpatched
from vthreads._simulation import limits, report
from vthreads._simulation.clock import Clock, real_monotonic
from vthreads._simulation.errors import Deadlock, LimitError, Unwind
from vthreads._simulation.outside import Outside, is_call
from vthreads._simulation.schedule import QUANTUM, Schedule, SimulatedThread
from vthreads._simulation.strategies import Position, Strategy
from vthreads._threads.spawning import prepare

__tracebackhide__ = True  # pytest leaves this module's frames out of a failure.

_RECHECK = 0.005  # The hub asks this often whether the outside is still worth waiting for.
_QUICK_CALL = 0.25  # A call on another OS thread that ends this soon is part of its caller's turn.
_DOZE = 60.0
_ROUNDS, _TURNS_TO_UNWIND = 20, 100
_STEPS_KEPT = 20_000


class State(enum.Enum):
    RUNNING = "running"
    UNWINDING = "unwinding"


RUNNING, UNWINDING = State
Begin = Callable[[], object]


class Run:
    """All of it belongs to the carrier, until `direct` returns."""

    def __init__(
        self, fn: Callable[[], object], strategy: Strategy | None, begin: Begin, grace: float
    ) -> None:
        """Each thread calls `begin` first. `grace` is the real time that a deadlock must last."""
        self._fn, self._begin, self._grace = fn, begin, grace
        self.explores = strategy is not None
        self.schedule = Schedule(strategy)
        self.clock = Clock()
        self.state = RUNNING
        self.value: object = None
        self.failure: BaseException | None = None
        self._culprit: SimulatedThread | None = None  # It raised `failure`.
        self.steps: deque[report.Step] = deque(maxlen=_STEPS_KEPT)
        self.turns = self.points = 0
        self._threads: dict[Task, SimulatedThread] = {}  # These have not ended.
        self._started = self._non_daemons = 0
        self._successor: SimulatedThread | None = None  # It has been chosen at a switch point.
        self._settling: deque[Waiter] = deque()
        self._conclusion: tuple[type[Exception], str] | None = None
        self._sightings: list[report.Sighting] = []
        self._has_collected = False
        self._is_round_over = False  # A thread has gone on computing after `Unwind`.

    @property
    def has_failed(self) -> bool:
        return self.failure is not None or self._conclusion is not None

    @property
    def has_threads(self) -> bool:
        return bool(self._threads)

    def conclude(self, kind: type[Exception], headline: str) -> None:
        """From any thread: end the run with an error that shows each thread's stack."""
        if self.state is RUNNING and self._conclusion is None:
            self._conclusion = kind, headline

    def take_sightings(self, running: FrameType | None) -> None:
        self._sightings = self._sightings or report.sight(self._threads, running)

    # The caller's thread runs these once the run is over.

    def stuck_threads(self) -> str | None:
        return self._conclusion and report.stuck_threads(self._conclusion[1], self._sightings)

    def word_failure(self) -> None:
        if self.failure is None and self._conclusion is not None:
            self.failure = self._conclusion[0](self.stuck_threads())
        elif self.failure is not None and self._culprit is not None and self._culprit.number:
            self.failure.add_note(f"It was not caught in {report.label(self._culprit)}.")

    # Simulated threads run these.

    def _main(self) -> None:
        try:
            self.value = self._fn()
        except BaseException as error:
            self.fail(error)

    def _live(self, fn: Callable[..., object], *args: object) -> object:
        self._begin()
        try:
            return fn(*args)
        except (SystemExit, Interrupted):
            raise
        except BaseException as error:
            if isinstance(current_task().thread, threading.Thread):
                raise  # It comes to `fail` through `threading.excepthook`, unless it has a handler.
            self.fail(error)
            return None

    def fail(self, error: BaseException) -> None:
        if self.state is RUNNING and not self.has_failed:
            self.failure, self._culprit = error, self.current

    @atomic
    def settle(self) -> None:
        waiter = Waiter(self.carrier, "settle()")
        self._settling.append(waiter)
        waiter.wait()

    def block(self, waiter: Wait | None, deadline: float | None) -> None:
        thread = self.current
        is_away = is_call(waiter)  # It cannot be abandoned.
        if is_away and deadline is not None:  # The call's OS thread needs a moment of real time.
            return unpatched.sleep(max(deadline - self.clock.now, 0))
        if is_away or not thread.doomed:
            if waiter is None:
                self._collect()
                self.schedule.give_way(thread)
            else:
                thread.computation, thread.readings = None, 0
                if deadline is not None:
                    self.clock.add(deadline, waiter)
                if waiter.on is not SLEEP:
                    self.outside.add(thread.task, waiter)
                if deadline is not None and self._goes_on_alone(thread):
                    return None
            thread.waiter = waiter
            self.carrier.unmount()
            thread.waiter = None
        if thread.doomed and not is_away:
            thread.doomed = False
            raise Unwind

    def _goes_on_alone(self, thread: SimulatedThread) -> bool:
        """Jump the clock if the hub would, and say whether only `thread` is then runnable.

        A lone timer is most of a long simulation, and this saves two fifths of its time.
        """
        carrier, runnable = self.carrier, self.schedule.runnable
        if runnable or self._settling or self.turns >= limits.MOST_TURNS:
            return False
        if self.state is not RUNNING or self.has_failed or self.outside.patience(self._grace):
            return False
        if carrier.may_have_news or self.clock.next_deadline() is None:
            return False
        self._jump()
        if len(runnable) > 1 or not runnable.pop(thread.number, None):
            return False
        self.turns += 1
        return True

    def _jump(self) -> None:
        for task in self.clock.jump():
            thread = self._threads[task]
            self.schedule.runnable[thread.number] = thread

    def at_line(self, frame: FrameType, code: CodeType, line: int) -> None:
        thread = self.current
        thread.lines += 1
        thread.choices = 0
        self._at_point(frame, (code, line), "before")
        self.steps.append(report.Step(thread, code, line))

    @atomic
    def at_synchronisation(self, frame: FrameType) -> None:
        self._at_point(frame, (frame.f_code, frame.f_lineno), "in")

    def _at_point(self, frame: FrameType, site: tuple[CodeType, int], where: str) -> None:
        self.points += 1
        carrier = self.carrier
        if self.state is not RUNNING or self._conclusion or self.points > limits.MOST_POINTS:
            if self.points % QUANTUM == 0:
                self.exceed(frame, limits.TOO_MANY_POINTS)
            return
        if carrier.may_have_news:
            self._look_around()
        if self.schedule.runnable and (rival := self.schedule.rival_of(self.current, site)):
            self._preempt(frame, report.Step(self.current, *site, where), *rival)

    @atomic
    def _look_around(self) -> None:
        if self.carrier.awaits_descriptors:
            self.carrier.poll(0)
        self._collect()

    @atomic
    def _preempt(self, frame: FrameType, step: report.Step, at: Position, rival: int) -> None:
        if self.carrier.can_preempt(frame):
            self.steps.append(step)
            self._successor = self.schedule.preempt(self.current, at, rival)
            self.carrier.unmount()

    @atomic
    def exceed(self, frame: FrameType, headline: str) -> None:
        """The running thread has met a limit, or is still running after the end."""
        self.conclude(LimitError, headline)
        thread = self.current
        if not thread.doomed and self.carrier.can_preempt(frame):
            self._is_round_over = self.state is not RUNNING
            self.block(None, None)
        else:
            thread.doomed = False
            self.take_sightings(frame)
            raise Unwind

    def on_request(self, frame: FrameType) -> Error | None:
        if self.carrier.is_idle:
            return None
        computation = self.current.computation = self.current.computation or limits.Computation()
        computation.sample((self.turns, self.points))
        is_endless = computation.total >= limits.LONGEST_COMPUTATION
        try:
            if is_endless or self.state is not RUNNING or self._conclusion:
                self.exceed(frame, limits.TOO_LONG)
            elif computation.slice >= limits.SLICE and self.carrier.can_preempt(frame):
                self.block(None, None)
        except Unwind:
            return Unwind
        return None

    def _collect(self) -> None:
        """Take in the threads that have been started or woken."""
        threads, runnable = self._threads, self.schedule.runnable
        mounted = self.carrier.task
        for task in self.carrier.arrivals():
            thread = threads.get(task) or self._admit(task)
            if thread is not None and task is not mounted:
                runnable[thread.number] = thread

    def _admit(self, task: Task) -> SimulatedThread | None:
        if task.done or task.fn is None:
            return None
        thread = self._threads[task] = SimulatedThread(task, self._started)
        thread.doomed = self.state is not RUNNING
        self._started += 1
        self._non_daemons += not task.daemon
        task.fn, task.args = self._live, (task.fn, *task.args)
        return thread

    # The hub runs the rest.

    def direct(self, pool: SteppedPool, caller: Task, context: contextvars.Context) -> None:
        self._pool, self.carrier = pool, pool.carrier
        self.carrier.director = self
        self.outside = Outside(self.carrier, caller, self.clock)
        selection._shuffle.__self__.seed(0)  # type: ignore[attr-defined]
        _, main = prepare(self._main, (), None, context)
        main.daemon = False
        pool.submit(main, self.carrier)
        self._collect()
        self.current = self._threads[main]
        self._run()
        self._unwind()
        for task in self._threads:
            task.daemon = True

    def _run(self) -> None:
        runnable, carrier = self.schedule.runnable, self.carrier
        while self._non_daemons and self.failure is None and self._conclusion is None:
            if self.turns >= limits.MOST_TURNS:
                self.conclude(LimitError, limits.too_many_turns(self.clock.elapsed))
            elif self._successor is not None:
                thread, self._successor = self._successor, None
                self._give_turn(thread)
            else:
                if carrier.awaits_descriptors:
                    self._look_around()
                if runnable or self._idle():
                    self._give_turn(self.schedule.take_next(self.current))
        if self._conclusion is not None:
            self.take_sightings(None)

    def _give_turn(self, thread: SimulatedThread) -> None:
        carrier, task = self.carrier, thread.task
        self.current = thread
        self.turns += 1
        carrier.run_turn(task)
        while is_call(waiter := thread.waiter) and self._hold(thread):
            carrier.run_turn(task)
        if carrier.has_arrivals:
            self._collect()
            if waiter is not None and not task.is_cancellable:
                self._drop_stale_notification(thread, waiter)
        if task.done:
            self.schedule.runnable.pop(thread.number, None)
            self.outside.waits.pop(task, None)
            self._non_daemons -= not task.daemon
            del self._threads[task]

    def _drop_stale_notification(self, thread: SimulatedThread, waiter: Wait) -> None:
        """A call that ended before its caller could unmount has left one, by chance."""
        if waiter.is_pending and (waiter.deadline is None or waiter.deadline > self.clock.now):
            self.schedule.runnable.pop(thread.number, None)

    def _hold(self, thread: SimulatedThread) -> bool:
        """Let nothing else happen during a quick call, so that its timing cannot change the run."""
        deadline = real_monotonic() + _QUICK_CALL
        while True:
            self._collect()
            if self.schedule.runnable.pop(thread.number, None):
                return True
            left = deadline - real_monotonic()
            if left <= 0:
                self.outside.was_awaited = True
                return False
            self.carrier.poll(left)

    def _idle(self) -> bool:
        """Every thread waits. Return whether one can now run."""
        runnable, clock, carrier = self.schedule.runnable, self.clock, self.carrier
        waited = 0.0
        while self._conclusion is None:
            patience = self.outside.patience(self._grace) - waited
            # This comes second, since the outside may have done its last deed a moment ago.
            if carrier.may_have_news:
                self._look_around()
            if runnable:
                return True
            if self._settling:
                self._settling.popleft().wake()
                continue
            deadline = clock.next_deadline()
            if deadline is not None and (patience <= 0 or deadline <= clock.now):
                self._jump()
                if runnable:
                    return True
            elif patience > 0:
                waited += self._await_outside(min(patience, (deadline or math.inf) - clock.now))
            else:
                self._on_deadlock()
        return False

    def _await_outside(self, longest: float) -> float:
        began = real_monotonic()
        self.carrier.poll(min(longest, _RECHECK))
        seconds = real_monotonic() - began
        self.clock.advance(seconds)
        self.outside.spend(seconds)
        return seconds

    def _on_deadlock(self) -> None:
        if next(iter(self._threads.values())).number == 0:
            self.conclude(Deadlock, "Every thread waits, and no deadline is left.")
        elif self._has_collected:
            self.conclude(Deadlock, limits.LEFT_WAITING)
        else:  # The workers of an executor end when it is freed, and it may be in a cycle.
            self._has_collected = True
            collection = Task(None, gc.collect, (), gc.collect, False, next_ident())
            self._pool.submit(collection, self.carrier)

    def _unwind(self) -> None:
        """Raise `Unwind` in each thread, and again in any whose clean-up gets stuck or goes on."""
        self.state = UNWINDING
        self.schedule.stop_exploring()
        runnable = self.schedule.runnable
        for _ in range(_ROUNDS):
            self._collect()
            if not self._threads:
                return
            for thread in self._threads.values():
                thread.doomed = True
                if not is_call(thread.waiter):
                    runnable[thread.number] = thread
            last_turn = self.turns + _TURNS_TO_UNWIND * len(self._threads)
            self._is_round_over = False
            while self.turns < last_turn and not self._is_round_over:
                self._look_around()
                if runnable:
                    self._give_turn(self.schedule.take_next(self.current))
                elif self.clock.next_deadline() is None:
                    break
                else:
                    self._jump()

    def leave(self) -> None:
        """A call on another OS thread needs its carrier to come back to, however late."""
        while any(is_call(thread.waiter) for thread in self._threads.values()):
            self.carrier.poll(_DOZE)
            self._unwind()
        if self._threads:  # Freeing one that would not unwind would run the rest of its code.
            interpreter.keep_forever(self)


def current_run() -> Run | None:
    """The run that the current thread is simulated in."""
    return current_director()  # type: ignore[return-value]
