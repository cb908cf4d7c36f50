"""When a callback that waits for a lock *stays*: it keeps its carrier, and is not handed off.

A lock that another call holds is usually free in a moment. If the carrier went on meanwhile, its
next threads would all queue for that lock, each with a hand-off, and the queue would never drain.
A stay is *in vain* if it ends in a hand-off after all. Gates need the GIL, which guards this state.
"""

from vthreads._core import lifecycle
from vthreads._core.task import Task
from vthreads._os.unpatched import monotonic

LONGEST = 0.001
# Stays in vain may take a fifth of the time, and twenty may come in a row.
_COST_IN_VAIN, _MOST_DEBT = 5 * LONGEST, 100 * LONGEST

away: set[Task] = set()  # These threads' calls have been handed off, and so need no carrier.
_paid_at = 0.0  # The stays in vain will have been paid for by then.


def is_worth_it(holder: Task) -> bool:
    return holder in away and _paid_at < monotonic() + _MOST_DEBT


def was_in_vain() -> None:
    global _paid_at
    _paid_at = max(_paid_at, monotonic()) + _COST_IN_VAIN


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, away.clear)
