"""A Celery pool with a virtual thread for each task.

    CELERY_CUSTOM_WORKER_POOL=vthreads.celery:TaskPool celery worker --pool custom -c 1000

Celery's event loop keeps the main thread. Its records of active requests have no lock, so, as in
the prefork pool, tasks start and are reported on that loop. The loop stalls while it reconnects
and during a soft shutdown. A supervisor then makes the reports; it also keeps the time limits,
and is an OS thread so that no task can hold it up.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from typing import Protocol

from billiard.pool import SIG_SOFT_TIMEOUT
from celery.concurrency import prefork
from celery.concurrency.base import BasePool, logger

from vthreads._servers import process
from vthreads._servers.doorbell import Doorbell
from vthreads._servers.job import Job, guard
from vthreads._threads.thread import Thread

__all__ = ["TaskPool"]

_TICK = 0.05  # The supervisor makes a round after so many seconds.
_STALLED = 0.25  # Reports wait so long for the event loop, and then the supervisor makes them.
_GRACE = 1.0  # A killed task has so long to unwind. Then it loses its slot, and is killed again.
# Celery has this from 5.7. Without it, acknowledgements wait for the end of a warm shutdown.
_send_acknowledgements = getattr(prefork, "_run_ready_callbacks", lambda loop: None)


class _EventLoop(Protocol):
    def add_reader(self, file: Doorbell, callback: Callable[[], None]) -> None: ...

    def fire_timers(self) -> object: ...


class TaskPool(BasePool):  # type: ignore[misc]
    """Runs up to `--concurrency` tasks at once, each on a virtual thread. It patches the worker."""

    signal_safe = False
    body_can_be_buffer = True
    task_join_will_block = False  # A task may wait for another's result, as in the gevent pool.
    limit: int

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        process.prepare()
        self._loop: _EventLoop | None = None  # If the broker has none, any thread does its work.
        self._bell = Doorbell(*os.pipe())
        self._reports: deque[Callable[[], object]] = deque()
        self._heard_at = monotonic()  # The loop was last known to be up to date then.
        self._turn = threading.RLock()  # It is held to start or report, also in signal handlers.
        self._waiting: deque[Job] = deque()
        self._running: dict[int, Job] = {}  # These hold a slot. The key is the job's number.
        self._killed: set[Job] = set()  # They stay here until their threads end.
        self._backends: list[object] = []

    # Celery calls these.

    def on_start(self) -> None:
        for task in self.app.tasks.values():
            guard(task)
        Thread.of_platform().name("vthreads-celery-supervisor").daemon().start(self._supervise)

    def register_with_event_loop(self, loop: _EventLoop) -> None:
        self._loop = loop
        loop.add_reader(self._bell, self._on_bell)

    def on_apply(
        self,
        target: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        **options: object,
    ) -> Job:
        for limit in ("timeout", "soft_timeout"):
            options[limit] = options.get(limit) or self.options.get(limit)
        job = Job(functools.partial(target, *args, **kwargs), options, self._work)
        self._waiting.append(job)
        self._fill_slots()
        return job

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        job = self._running.get(pid)
        if job is not None and signal == SIG_SOFT_TIMEOUT:
            job.raise_soft_limit()
        elif job is not None:
            self._kill(job)

    def grow(self, n: int = 1) -> None:
        self.limit += n
        self._fill_slots()

    def shrink(self, n: int = 1) -> None:
        """Running tasks go on; fewer start."""
        if n > self.limit:
            raise ValueError(f"Cannot shrink a pool of {self.limit} by {n}.")
        self.limit -= n

    def flush(self) -> None:
        """Forget tasks that have not started. They are unacknowledged, so the broker has them."""
        with self._turn:
            self._waiting.clear()

    def on_stop(self) -> None:
        """Wait for the running tasks, in the event loop's place."""
        self.close()
        while self._running:
            sleep(_TICK)
            self._report()
            if self._loop is not None:
                self._loop.fire_timers()  # These send the broker's heartbeats.
                _send_acknowledgements(self._loop)
        self._report()

    def on_terminate(self) -> None:
        jobs = list(self._running.copy().values())
        for job in jobs:
            self._kill(job)
        deadline = monotonic() + _GRACE
        for job in jobs:
            if job.is_alive():
                job.join(deadline - monotonic())
        self._report()

    def _get_info(self) -> dict[str, object]:
        info: dict[str, object] = super()._get_info()
        return {**info, "threads": len(self._running), "waiting": len(self._waiting)}

    # These run on the event loop.

    def _on_bell(self) -> None:
        self._bell.silence()
        self._report()
        self._fill_slots()

    def _fill_slots(self) -> None:
        with self._turn:
            while self._waiting and len(self._running) < self.limit and self.active:
                job = self._waiting.popleft()
                try:
                    if not job.is_revoked():
                        self._running[job.number] = job
                        job.accept()
                        job.start()
                except Exception as error:
                    self._end(job, job.failure(error))

    def _report(self) -> None:
        with self._turn:
            while True:
                try:
                    report = self._reports.popleft()
                except IndexError:
                    return
                self._heard_at = monotonic()
                try:
                    report()
                except Exception:
                    logger.exception("A pool callback raised an exception")

    # Any thread calls these.

    def _kill(self, job: Job) -> bool:
        if not job.kill():
            return False
        process.abandon(job)
        self._killed.add(job)
        return True

    def _warn_if_late(self, job: Job, now: float) -> None:
        if job.is_past("soft_timeout", now) and next(job.warnings) == 0:
            self._post(lambda: job.tell("timeout_callback", True, job.options["soft_timeout"]))

    def _post(self, report: Callable[[], object]) -> None:
        self._reports.append(report)
        if self._loop is None:
            self._report()
            self._fill_slots()
        else:
            self._bell.ring()

    def _end(self, job: Job, report: Callable[[], object] | None = None) -> None:
        def free_slot() -> None:
            self._running.pop(job.number, None)
            if report is not None:
                report()

        self._post(free_slot)

    # These run on a job's thread.

    def _work(self, job: Job) -> None:
        with self._borrowed_backend(job):
            report = job.perform()
        self._warn_if_late(job, monotonic())  # The supervisor may not have seen it since.
        self._end(job, report)

    @contextlib.contextmanager
    def _borrowed_backend(self, job: Job) -> Iterator[None]:
        """Celery makes a result backend for each thread, which would mean a connection per task."""
        with contextlib.suppress(IndexError):
            self.app._backend = self._backends.pop()
        yield
        backend = self.app._backend
        if backend is not None and not backend.thread_safe and job.killed_at is None:
            self._backends.append(backend)

    # These run on the supervisor.

    def _supervise(self) -> None:
        while self._state != self.TERMINATE:
            sleep(_TICK)
            now = monotonic()
            for job in self._running.copy().values():
                self._check_limits(job, now)
            for job in self._killed.copy():
                self._check_killed(job, now)
            if not self._reports:
                self._heard_at = now
            elif now > self._heard_at + _STALLED and self._turn.acquire(blocking=False):
                try:
                    self._report()
                finally:
                    self._turn.release()

    def _check_limits(self, job: Job, now: float) -> None:
        self._warn_if_late(job, now)
        if job.is_past("timeout", now) and self._kill(job):
            self._post(lambda: job.tell("timeout_callback", False, job.options["timeout"]))

    def _check_killed(self, job: Job, now: float) -> None:
        assert job.killed_at is not None
        if now > job.killed_at + _GRACE:
            job.kill_again()
            if job.number in self._running:
                logger.warning("%s was interrupted but has not ended; its slot is freed", job.name)
                self._end(job)
            if not job.is_alive():
                self._killed.remove(job)
