"""Scheduling delay: how long a carrier's tasks wait between becoming runnable and running.

A switch pays nothing for this. Now and then the hub picks the newest task of each run queue, and
looks on its later passes whether that task has run. Every turn begins within a round of such a
pass, so the end of a delay is known to within a round. Its start is exact for a timer or a
preemption, and otherwise is taken as the middle of the turn in which the task arrived.
"""

from collections import deque

from vthreads._core.scheduler.run_queues import PREEMPTED, READY, UNSTARTED, RunQueues, Turn
from vthreads._core.task import QUEUED, STARTED, Task

_INTERVAL = 0.02
WINDOW = 5.0  # A sample counts for this long.


class Delays:
    """The carrier writes, and any thread may call `recent`."""

    __slots__ = ("_samples", "due", "watched")

    def __init__(self) -> None:
        self.due = 0.0
        # This holds a task of each queue, with when it became runnable and when it was picked.
        self.watched: dict[Turn, tuple[Task, float, float]] = {}
        self._samples: deque[tuple[float, float]] = deque(
            maxlen=len(Turn) * int(WINDOW / _INTERVAL)
        )

    def pick(self, queues: RunQueues, last_pass: float, now: float) -> None:
        self.due = now + _INTERVAL
        arrived = (last_pass + now) / 2
        # The hub's own task is queued too, if a finalizer or an audit hook has waited there.
        if queues.ready and (task := queues.ready[-1]).state is STARTED and task.virtual:
            deadline = task.waiter and task.waiter.deadline
            since = max(deadline, task.since) if deadline and deadline <= now else arrived
            self.watched.setdefault(READY, (task, since, now))
        if queues.preempted:
            task = next(reversed(queues.preempted))
            self.watched.setdefault(PREEMPTED, (task, task.since, now))
        try:  # noqa: SIM105 (A thief may empty the queue at any moment.)
            self.watched.setdefault(UNSTARTED, (queues.unstarted[-1], arrived, now))
        except IndexError:
            pass

    def settle(self, queues: RunQueues, last_pass: float) -> None:
        """Record the delays of the watched tasks that have run since the hub's last pass."""
        for turn, (task, since, picked) in list(self.watched.items()):
            if turn is UNSTARTED:
                waits = task.state is QUEUED and len(queues.unstarted)
            else:
                waits = task.state is STARTED and task.since <= picked and len(queues)
            if not waits:
                del self.watched[turn]
                self._samples.append((last_pass, max(last_pass - since, 0.0)))

    def recent(self, now: float) -> list[float]:
        """The delays of the last few seconds, with those that have not ended yet."""
        ended = [delay for when, delay in self._samples.copy() if now - when <= WINDOW]
        return ended + [max(now - since, 0.0) for _, since, _ in self.watched.copy().values()]
