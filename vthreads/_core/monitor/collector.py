"""Garbage collection runs where CPython runs it: on the thread whose allocation set it off.

So a finalizer has that thread's ident, locals, locks and C thread-locals, and it may wait. Three
things are arranged for that, from a `gc` callback that programs do not see.

- The runtime's own code must run no finalizer. A collection that begins there is *put off*: it
  finds nothing, and the next allocation starts another. That cannot be done without the GIL, where
  `pacing.py` keeps collections from beginning there instead.
- The collector's list heads leave the C stack while the thread is unmounted (see `gc_heads.py`).
- The thread is shielded, because a finalizer would swallow an interrupt.

The interpreter makes one collection at a time, and that guards this module's variables.
"""

import operator
import sys
from collections.abc import Callable
from functools import partial
from opcode import opmap
from types import FrameType

import greenlet

from vthreads._config import FREE_THREADED, PACKAGE
from vthreads._core import lifecycle, notices
from vthreads._core.cancellation import Shield
from vthreads._core.current import current_host, host_if_known
from vthreads._core.task import SLEEP, Host, Task
from vthreads._core.waiter import Waiter
from vthreads._cpython import deferred_references, gc_heads, gc_state, sections
from vthreads._cpython.gc_state import users_callbacks
from vthreads._cpython.patching import original
from vthreads._cpython.sections import atomic, atomic_step
from vthreads._os.unpatched import gc, get_ident, monotonic

# After a collection has been put off, this many of the next allocations try again to start it.
_RETRIES = 4
# No collection can begin while another is preempted, so its thread's turn may last this long.
_LONGEST_TURN = 0.1
# A thread waits for another's collection in naps, and gives up after so many, because a finalizer
# may be waiting for it. A time limit would not do, because a large collection stops every thread.
_NAP, _MOST_NAPS = 0.001, 1000

_RESUME = opmap["RESUME"]
_getframe = original(sys._getframe)
_callbacks: list[object] = []  # The interpreter calls these in place of `gc.callbacks`.
_own_callbacks = 0  # The first so many are the runtime's. Any others are the user's.
unseen = gc_state.unseen  # The compiled part replaces it with one that also has room to recurse.
_prepare: Callable[[int], object] = int
_asking: dict[int, int] = {}  # By OS thread: the generation that `collect` is about to collect.
_kept_out_by: int | None = None  # This OS thread holds collections off, for a fork or the exit.
_retries_left = _rounds = 0

# These say who is collecting. An OS thread that has never waited has no task.
_ident: int | None = None
_task: Task | None = None
_greenlet: object = None
_shield = Shield()


@atomic_step
def _on_collection(phase: str, info: dict[str, int]) -> None:
    del _callbacks[_own_callbacks:]
    if phase == "start":
        _start(info["generation"], _getframe().f_back, sections.is_atomic_at(None))
    elif users_callbacks and not gc_state.is_aside():
        _append_users_callbacks()
    else:
        _finish()


@atomic_step
def _after_users_callbacks(phase: str, info: object) -> None:
    if phase == "stop":
        _finish()


@atomic
def _append_users_callbacks() -> None:
    """The interpreter goes on to call these, outside any section."""
    _callbacks.extend([*users_callbacks, *unseen(_after_users_callbacks)])


@atomic
def _start(generation: int, interrupted: FrameType | None, in_section: bool) -> None:
    global _ident, _task, _greenlet, _rounds, _retries_left
    if _ident is not None:  # The last collection's "stop" callback failed, as for lack of memory.
        _finish()
    ident = _ident = get_ident()
    host = host_if_known()
    if _asking.get(ident) == generation:
        del _asking[ident]
    elif not FREE_THREADED and (in_section or is_unfit(host, interrupted)):
        return gc_state.set_aside(generation)
    _rounds = _retries_left = 0
    if host is not None:
        _task = host.task
        _shield.__enter__()
        _greenlet = greenlet.getcurrent() if host.is_carrier else None
    if users_callbacks:
        _append_users_callbacks()
    _prepare(generation)


def is_unfit(host: Host | None, frame: FrameType | None) -> bool:
    """Whether a thread that was stopped in `frame`, outside any section, must run no finalizer."""
    if frame is None:
        return True
    code = frame.f_code
    if host is None:
        return code.co_filename.startswith(PACKAGE)  # It is one of the runtime's helpers.
    if sections.is_marked(code):
        # From 3.12 a collection begins at the first check after the allocation. That is often the
        # entry of a runtime function, and a loop could starve if that counted as inside it.
        return code.co_code[frame.f_lasti] != _RESUME or is_unfit(host, frame.f_back)
    carrier = host.task.carrier
    if host.is_carrier or not host.task.virtual or carrier is None or not carrier.is_carrier:
        return False
    # A finalizer could not wait for a sibling while `Pinned` holds their carrier.
    return bool(carrier.idle_task.ident == _ident)  # type: ignore[attr-defined]


@atomic
def _finish() -> None:
    global _ident, _task, _greenlet
    if gc_state.is_aside():
        gc_state.put_back()
        gc_state.set_due(_should_retry())
    elif _task is not None:
        _shield.__exit__()
    _ident = _task = _greenlet = None
    deferred_references.holds.clear()


def _should_retry() -> bool:
    """Whether the next allocation should try again to start a collection that was put off.

    A try costs as much as a hundred allocations, so each time that the threshold is reached there
    is only a short round of them. The program's own allocations might always fall between two
    rounds, so the 2nd, 4th and 8th round, and so on, have that many times as many tries.
    """
    global _rounds, _retries_left
    if _retries_left:
        _retries_left -= 1
    else:
        _rounds += 1
        _retries_left = _RETRIES * (_rounds if _rounds.bit_count() == 1 else 1)
    return _retries_left > 0


def keeps_carrier(task: Task, turn: float) -> bool:
    """Whether a task that has been mounted for `turn` seconds is to be spared a preemption."""
    return task is _task and turn < _LONGEST_TURN


def before_switch(task: Task, top_of_stack: int) -> Callable[[], None] | None:
    """A carrier calls this if a collection is in progress, and the result when `task` resumes.

    It raises OSError if the switch cannot be made safe.
    """
    if deferred_references.HIDDEN_WHEN_PARKED:
        deferred_references.hold_own()
    if FREE_THREADED or _ident not in (None, get_ident()) or _task not in (None, task):
        return None  # Without the GIL, no other thread touches the collector's lists.
    try:
        move_back = partial(gc_heads.move_back, gc_heads.move_off_stack(top_of_stack))
    except OSError as error:
        notices.once(
            "heads",
            f"A finalizer has to wait, and vthreads cannot make that safe: {error}. Its carrier"
            " waits with it. The program may have closed a descriptor that it did not open.",
        )
        raise
    if _greenlet in (None, greenlet.getcurrent()):
        return move_back
    return partial(_call_on_switch_to, _greenlet, move_back)


def _call_on_switch_to(awaited: object, call: Callable[[], None]) -> None:
    """A finalizer has waited on a greenlet of its own, and the collector's stack is still away."""

    @atomic
    def on_switch(event: str, greenlets: tuple[greenlet.greenlet, greenlet.greenlet]) -> None:
        if greenlets[1] is awaited:
            greenlet.settrace(earlier)
            call()
        if earlier is not None:
            earlier(event, greenlets)  # type: ignore[arg-type]

    earlier = greenlet.settrace(on_switch)


@atomic
def _nap() -> bool:
    """Give another thread's collection a moment. Return False if it is the caller's own."""
    host = current_host()
    if _task is host.task or (_task is None and _ident == get_ident()):
        return False
    with Shield():
        Waiter(host, SLEEP).wait(monotonic() + _NAP)
    return True


@atomic_step
def collect(generation: int = 2) -> int:
    """`gc.collect`, which the interpreter skips while another collection is in progress.

    Other threads can run during our callbacks, which makes that common. So this waits and retries.
    """
    ident = get_ident()
    for _ in range(_MOST_NAPS):
        try:
            _asking[ident] = operator.index(generation)
            freed = gc.collect(generation)
        finally:
            was_skipped = _asking.pop(ident, None) is not None
        if not (was_skipped and _callbacks and _nap()):
            break
    return freed


@atomic
def _keep_collections_out() -> None:
    """If a fork or the exit left a thread behind in a collection, no other could ever begin."""
    global _kept_out_by
    for _ in range(_MOST_NAPS if _callbacks else 0):
        if gc_state.keep_out():
            _kept_out_by = get_ident()
        if _kept_out_by == get_ident() or not _nap():
            return


@atomic
def _let_collections_in() -> None:
    global _kept_out_by
    if _kept_out_by == get_ident():
        _kept_out_by = None
        gc_state.let_in()


def install(prepare: Callable[[int], object]) -> None:
    """`prepare(generation)` is called inside a section before each collection that is made."""
    global _prepare, _own_callbacks
    _prepare = prepare
    if not _callbacks:
        _callbacks.extend(unseen(_on_collection))
        _own_callbacks = len(_callbacks)
        gc_state.use_callbacks(_callbacks)


def _uninstall() -> None:
    _keep_collections_out()
    gc_state.use_callbacks(users_callbacks)
    _let_collections_in()


lifecycle.last_before_fork.add(lifecycle.Stage.TOOLS, _keep_collections_out)
lifecycle.first_after_fork_in_parent.add(lifecycle.Stage.RUNTIME, _let_collections_in)
lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _let_collections_in)
lifecycle.last_step.add(lifecycle.Stage.INTERPRETER, _uninstall)
