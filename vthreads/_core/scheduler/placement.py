"""Which of a pool's carriers gets a new task. It matters only where there are several.

A started task cannot move, so it must begin in the right place:

- Siblings that are alive together go to different carriers. They tend to be busy together, as the
  workers of an executor are, and a pool of two would otherwise have half its speed.
- An only child stays with its parent, who is probably about to wait for it. Moving it would make
  a start and join five times as slow.
- While a carrier's tasks are brief, it keeps all of their children, because moving one to another
  core costs more than running it. That makes a burst of brief tasks over twice as fast.
- An idle carrier steals unstarted tasks from one that has a backlog or is in a long turn.

Any thread may call these functions, inside an atomic section. A race costs only balance.
"""

from collections.abc import Sequence

from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.task import Host, Task
from vthreads._os.unpatched import monotonic

_LONG_TURN = 0.001
_LONG_SPAWNING = 0.01  # A parent of brief tasks may take this long before they are stolen.


def choose(task: Task, host: Host, carriers: Sequence[Carrier], next_in_turn: Carrier) -> Carrier:
    """Choose a carrier for a child of `host`'s current task."""
    parent, own = host.task, host if isinstance(host, Carrier) and host in carriers else None
    if own is not None and own.keeps_children:
        return own
    sibling, previous = parent.last_child or (0, None)
    if isinstance(previous, Carrier) and previous in carriers and sibling in previous.registry:
        chosen = carriers[(carriers.index(previous) + 1) % len(carriers)]
    elif own is not None and len(own.registry) <= len(next_in_turn.registry) + 1:
        chosen = own
    else:
        chosen = next_in_turn
    parent.last_child = task.ident, chosen
    return chosen


def steal(thief: Carrier, carriers: Sequence[Carrier]) -> list[Task]:
    """Take the newer half of the longest queue of unstarted tasks, if that is worth doing."""
    victim = max((c for c in carriers if c is not thief), key=lambda c: len(c.queues.unstarted))
    backlog = len(victim.queues.unstarted)
    turn = 0 if victim.is_idle else monotonic() - victim.mounted_at
    if victim.keeps_children:
        is_worthwhile = turn >= _LONG_SPAWNING
    else:  # The first carrier to wake must not take what was placed elsewhere on purpose.
        is_worthwhile = turn >= _LONG_TURN or (backlog > 1 and thief.started <= victim.started)
    return victim.queues.take_unstarted((backlog + 1) // 2) if is_worthwhile else []
