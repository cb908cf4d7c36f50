"""A job: one run of a Celery task on a virtual thread, with the alarms that limit it.

Killing a job interrupts its waits and its Python computation. It may catch the interrupt, or be in
a long C call, and still return. Celery would then store that result over the failure or
revocation, which `guard` prevents.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from billiard.einfo import ExceptionInfo
from celery import exceptions

from vthreads._core import Alarm
from vthreads._errors import Interrupted
from vthreads._os.unpatched import monotonic
from vthreads._threads.thread import Thread

_numbers = itertools.count(1 << 32)  # Celery shows these as pids. No real one is so high.


class SoftTimeLimitExceeded(exceptions.SoftTimeLimitExceeded, Interrupted):  # type: ignore[misc]
    """Celery's error to the task, and an interrupt to the locks and queues that it unwinds."""

    # Results name their error's class, and whoever reads them may not have vthreads.
    __module__ = exceptions.SoftTimeLimitExceeded.__module__

    def __reduce__(self) -> tuple[object, ...]:
        return exceptions.SoftTimeLimitExceeded, self.args


class _SoftLimit(Alarm):
    __slots__ = ()

    def make_error(self) -> Interrupted:
        return SoftTimeLimitExceeded()


class Job(Thread[None]):
    """The thread, and also the handle that Celery's request keeps."""

    def __init__(
        self, call: Callable[[], object], options: dict[str, Any], work: Callable[["Job"], None]
    ) -> None:
        # It is named for the task's id, by which Celery's logs and commands know it.
        name = f"task-{options.get('correlation_id')}"
        super().__init__(None, work, name, (self,), daemon=False)
        self.number = next(_numbers)
        self.options = options
        self._began = 0.0
        self.warnings = itertools.count()  # Whoever draws 0 tells Celery of the soft limit.
        self.killed_at: float | None = None
        self._call = call
        self._request: Any = getattr(options.get("accept_callback"), "__self__", None)
        self._outcome_ticket = [True]  # The thread takes this when it is done, unless `kill` has.
        self._in_body = False
        self._soft, self._hard = _SoftLimit(None, force=True), Alarm(None, force=True)

    def is_revoked(self) -> bool:
        """Whether it was revoked or expired while it waited. If so, Celery records that."""
        return self._request is not None and bool(self._request.revoked())

    def accept(self) -> None:
        self.tell("accept_callback", self.number, monotonic())

    def tell(self, callback: str, *args: object) -> None:
        if self.options.get(callback):
            self.options[callback](*args)

    def is_past(self, limit: str, now: float) -> bool:
        seconds = self.options.get(limit)
        return bool(seconds and self._began and now >= self._began + seconds)

    def perform(self) -> Callable[[], None] | None:
        """On the thread: run the task. Return the call that tells Celery, unless it was killed."""
        self._began = monotonic()
        if self.options.get("soft_timeout") and self._soft.deadline is None:
            self._soft.deadline = self._began + self.options["soft_timeout"]
        try:
            with self._hard, self._soft:
                self._stop_if_killed()
                report = functools.partial(self.tell, "callback", self._call())
        except BaseException as error:
            report = self.failure(error)
        return report if self._take_outcome_ticket() else None

    def failure(self, error: BaseException) -> "functools.partial[None]":
        if not isinstance(error, Exception):  # `SystemExit`, say, would end a prefork process.
            lost = exceptions.WorkerLostError(f"The task's thread ended with {error!r}.")
            error = lost.with_traceback(error.__traceback__)
        details = ExceptionInfo((type(error), error, error.__traceback__))
        return functools.partial(self.tell, "error_callback", details)

    def raise_soft_limit(self) -> None:
        self._soft.trigger()

    def kill(self) -> bool:
        """Interrupt the task and discard its outcome. Return False if it has one already."""
        if not self._take_outcome_ticket():
            return False
        self.kill_again()
        return True

    def kill_again(self) -> None:
        """For a task that has swallowed the interrupt."""
        self.killed_at = monotonic()
        self._hard.delivered = False
        self._hard.trigger()

    def terminate(self, signal: int | None = None) -> None:
        """Celery calls this after `TaskPool.terminate_job`, which has done the work."""

    def _take_outcome_ticket(self) -> bool:
        try:
            return self._outcome_ticket.pop()
        except IndexError:
            return False

    def _stop_if_killed(self) -> None:
        if not self._outcome_ticket:
            # This is the delivery, so Celery's clean-up after the task gets its full grace.
            self._hard.delivered, self.killed_at = True, monotonic()
            raise Interrupted

    def _is_about_to_run(self, task: object) -> bool:
        """False for a task that the job's own, or a signal's receiver, calls directly."""
        return not self._in_body and self._request is not None and self._request.task is task

    @contextlib.contextmanager
    def _body(self) -> Iterator[None]:
        self._in_body = True
        try:
            yield
        finally:
            self._soft.delivered = True  # From now on it would interrupt the storing of the result.
            self._stop_if_killed()


class _CeleryTask(Protocol):
    run: Callable[..., object]


def guard(task: _CeleryTask) -> None:
    """Wrap a task's `run`, as `autoretry_for` does: no hook lies between it and the result."""
    run = task.run

    @functools.wraps(run)
    def guarded(*args: object, **kwargs: object) -> object:
        job = threading.current_thread()
        if not (isinstance(job, Job) and job._is_about_to_run(task)):
            return run(*args, **kwargs)
        with job._body():
            return run(*args, **kwargs)

    task.run = guarded
