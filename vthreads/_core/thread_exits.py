"""Free-threaded Python only: no OS thread may be in the middle of ending at a fork or at exit.

CPython clears an ending thread's state, and may wait for a lock near the end of that. A forked
child, and the interpreter as it exits, clear every other thread's state, and crash on one that has
got so far. Bound threads can end by the hundred, and then queue for that lock.

So a fork or the exit waits for the threads that are ending, and holds back those that are about to.
Both waits are brief, since an ending thread may run a finalizer that needs the waiting one.
"""

from vthreads._config import FREE_THREADED, gil_enabled
from vthreads._core import lifecycle
from vthreads._cpython import interpreter, merge_queues, sections
from vthreads._os import unpatched

_holding_back: set[int] = set()  # These OS threads are forking, or exiting.


def begin() -> None:
    """An OS thread calls this when its work is done."""
    if FREE_THREADED:
        unpatched.sleep_until(_try_to_begin)


def _try_to_begin() -> bool:
    merge_queues.set_ending(True)  # This comes first, so that a fork which begins now sees it.
    if not _holding_back:
        return True
    merge_queues.set_ending(False)
    return False


def _is_no_other_ending() -> bool:
    own = sections.thread_state()
    with interpreter.world_stopped():
        if gil_enabled():
            return True  # An ending thread then meets no other at the lock.
        others = [state for state in interpreter.thread_states() if state != own]
        return not any(map(merge_queues.is_ending, others))


def _hold_back() -> None:
    _holding_back.add(sections.get_ident())
    unpatched.sleep_until(_is_no_other_ending)


def _let_go() -> None:
    _holding_back.discard(sections.get_ident())


if FREE_THREADED:
    lifecycle.last_before_fork.add(lifecycle.Stage.RUNTIME, _hold_back)
    lifecycle.first_after_fork_in_parent.add(lifecycle.Stage.INTERPRETER, _let_go)
    lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _holding_back.clear)
    lifecycle.last_step.add(lifecycle.Stage.INTERPRETER, _hold_back)
