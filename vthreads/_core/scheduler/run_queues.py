"""One carrier's runnable tasks, and the policy for which of them runs next.

Tasks that have been woken go first. Unstarted and preempted tasks are each owed a share of the
time. An entry in `ready` is only a hint: a task may be there twice, or have moved on or ended.
"""

import enum
from collections import deque

from vthreads._core.task import Task

ROUND = 0.0005  # This is the longest that short turns can keep timers and descriptors waiting.


class Turn(enum.Enum):
    """Which queue goes next."""

    READY = "ready"
    UNSTARTED = "unstarted"
    PREEMPTED = "preempted"


READY, UNSTARTED, PREEMPTED = Turn


class RunQueues:
    __slots__ = (
        "_preempted_due",
        "_unstarted_due",
        "_unstarted_until",
        "preempted",
        "ready",
        "unstarted",
        "yielded",
    )

    def __init__(self) -> None:
        # Any thread adds to these. Thieves take from the right of `unstarted`.
        self.ready: deque[Task] = deque()
        self.unstarted: deque[Task] = deque()
        # The carrier owns the rest.
        self.preempted: deque[Task] = deque()
        self.yielded: deque[Task] = deque()  # These are ready after the next poll.
        self._unstarted_due = self._unstarted_until = self._preempted_due = 0.0

    def __len__(self) -> int:
        return len(self.ready) + len(self.unstarted) + len(self.preempted) + len(self.yielded)

    def next_turn(self, now: float) -> Turn | None:
        """Return None if only tasks that have yielded are left."""
        ready, preempted = self.ready, self.preempted
        if preempted and now >= self._preempted_due:
            return PREEMPTED
        if self.unstarted:
            if now >= self._unstarted_due:
                self._unstarted_until, self._unstarted_due = now + ROUND, now + 2 * ROUND
            if not ready or now < self._unstarted_until:
                return UNSTARTED
        if ready:
            return READY
        return PREEMPTED if preempted else None

    def after_preempted_turn(self, began: float, ended: float, time_slice: float) -> None:
        """The other queues get as long as that turn took, before the next such one."""
        self._preempted_due = ended + min(max(ended - began, ROUND), time_slice)

    def take_unstarted(self, count: int) -> list[Task]:
        """From any thread: remove up to `count` of the newest, and return them oldest first."""
        taken = []
        try:
            for _ in range(count):
                taken.append(self.unstarted.pop())
        except IndexError:
            pass
        return taken[::-1]
