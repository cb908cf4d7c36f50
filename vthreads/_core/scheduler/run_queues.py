"""One carrier's runnable tasks, and the policy for which of them runs next.

Work that has begun goes before new work, and short turns before long ones. No queue starves,
because each is owed a share of the time:

- Woken tasks go first, in the order of their waking. `timers.py` lets a few sleepers pass them.
- Unstarted tasks run when none is woken, and otherwise get half of the short turns' time.
- Preempted tasks get half of all the time, or four fifths if they are more than eight, a *crowd*.

Equal shares would leave every task of a crowd nearly done and none finished. So a crowd finishes in
the order in which it began to compute. The others still get slices, in rotation, because the oldest
may be spinning on something that one of them has to do. In an overloaded server, this order
finishes heavy requests many times as fast as equal shares do. The holder of a lock that another
thread wants goes first, or that thread could wait for seconds.

An entry in any queue but `unstarted` is only a hint: its task may have moved on or ended. The
policy reads no clock, and is told the time.
"""

import enum
import math
from collections import OrderedDict, deque

from vthreads._core.task import Task

ROUND = 0.0005  # This is the longest that short turns can keep timers and descriptors waiting.
FEW = 8  # Up to this many preempted tasks share their time equally. More are a crowd.
ROTATION = 10  # In a crowd, one slice in this many goes to the task that has waited longest.
STINT = 100  # The oldest task of a crowd goes to the back after this many slices.
_CROWD_TO_OTHERS = 4  # A crowd gets this many times as much time as the other queues.


class Turn(enum.Enum):
    """Which queue goes next."""

    READY = "ready"
    UNSTARTED = "unstarted"
    PREEMPTED = "preempted"


READY, UNSTARTED, PREEMPTED = Turn


class Preempted(OrderedDict[Task, None]):
    """The tasks that wait for another slice, longest wait first. Only the carrier changes it."""

    def __init__(self) -> None:
        super().__init__()
        self._by_age: OrderedDict[Task, int] = OrderedDict()  # With the slices had as the oldest.
        self.awaited: set[Task] = set()  # Every thread may add to this.
        self._slices = 0

    def append(self, task: Task) -> None:
        self[task] = None
        self._by_age.setdefault(task, 0)

    def boost(self, task: Task) -> None:
        """From any thread: give `task` the next slice, as another thread awaits what it holds."""
        if task in self:
            self.awaited.add(task)

    def take(self) -> Task:
        """Remove the task that gets the next slice. Call `after_slice` once it has had it."""
        self._slices += 1
        task = self._first_of_crowd() if self._slices % ROTATION else None
        task = task or next(iter(self))
        del self[task]
        self.awaited.discard(task)
        return task

    def _first_of_crowd(self) -> Task | None:
        if len(self) <= FEW:
            return None
        while self.awaited:
            task = self.awaited.pop()
            if task in self:
                return task
        task, slices = next(iter(self._by_age.items()))
        self._by_age[task] = (slices + 1) % STINT
        if slices + 1 == STINT:
            self._by_age.move_to_end(task)
        return task if task in self else None

    def after_slice(self, task: Task) -> None:
        """A task that was not preempted again has waited or ended, and gives up its place."""
        if task not in self:
            self._by_age.pop(task, None)


class RunQueues:
    __slots__ = (
        "_preempted_due",
        "_unstarted_due",
        "_unstarted_since",
        "preempted",
        "ready",
        "round",
        "unstarted",
        "yielded",
    )

    def __init__(self) -> None:
        # Every thread may add to these. Thieves take from the right of `unstarted`.
        self.ready: deque[Task] = deque()
        self.unstarted: deque[Task] = deque()
        # The carrier owns the rest.
        self.preempted = Preempted()
        self.yielded: deque[Task] = deque()  # These are ready after the next poll.
        self.round = ROUND  # For so long tasks switch among themselves, without `next_turn`.
        self._unstarted_due = self._preempted_due = 0.0
        self._unstarted_since: float | None = None  # Their present round began then.

    def __len__(self) -> int:
        return len(self.ready) + len(self.unstarted) + len(self.preempted) + len(self.yielded)

    def next_turn(self, now: float, time_slice: float) -> Turn | None:
        """Return None if only tasks that have yielded are left."""
        since = self._unstarted_since
        if since is not None and now - since >= ROUND:
            # The limit is there because the carrier may have been idle or pinned meanwhile.
            took = min(now - since, max(time_slice, ROUND))
            self._unstarted_since, self._unstarted_due = None, now + took
        if self.preempted and now >= self._preempted_due:
            return PREEMPTED
        if self.unstarted and (now >= self._unstarted_due or not self.ready):
            if self._unstarted_since is None:
                self._unstarted_since = now
            return UNSTARTED
        if self.ready:
            return READY
        return PREEMPTED if self.preempted else None

    def end_of_woken_share(self) -> float:
        """When woken tasks must stop switching among themselves, as another queue's turn is due."""
        unstarted = self._unstarted_due if self.unstarted else math.inf
        return min(unstarted, self._preempted_due) if self.preempted else unstarted

    def after_slice(self, task: Task, began: float, ended: float, time_slice: float) -> None:
        """A preempted task has had its turn. The other queues get their share before the next."""
        self.preempted.after_slice(task)
        share = min(ended - began, 2 * time_slice)
        if len(self.preempted) > FEW:
            share /= _CROWD_TO_OTHERS
        self._preempted_due = ended + max(share, ROUND)
        if self._unstarted_due > began:
            self._unstarted_due += ended - began  # The woken tasks have had none of that time.

    def take_unstarted(self, count: int) -> list[Task]:
        """From any thread: remove up to `count` of the newest, and return them oldest first."""
        taken = []
        try:
            for _ in range(count):
                taken.append(self.unstarted.pop())
        except IndexError:
            pass
        return taken[::-1]
