"""`select`: wait on several channels, and do exactly one send or receive.

Every case queues a branch of one waiter, so the first partner to wake that excludes all others.
"""

from collections import deque
from random import Random
from typing import Any, TypeVar

from vthreads._concurrent.channel import CLOSED, Branch, Case
from vthreads._core import Waiter, atomic, atomic_step, current_host
from vthreads._sync.condition import discard_waiter
from vthreads._sync.lock import Lock
from vthreads._sync.waits import deadline_after

T = TypeVar("T")

_shuffle = Random(0).shuffle  # It is private, so a program's seeded sequence is left alone.


class _Selection(tuple[Case[object], ...]):
    """What a dump shows a thread in `select` to be waiting on."""

    def __repr__(self) -> str:
        return f"select({', '.join(map(repr, self))})"


@atomic_step
def select(*cases: Case[T], timeout: float | None = None) -> tuple[int, T]:
    """Wait until one case can go ahead, and do that one alone. Return its index and its value.

    Among cases that are ready, each is equally likely. A closed channel counts as ready, and its
    case raises `ChannelClosed`. After `timeout` seconds, which may be 0, raise `TimeoutError`.
    """
    deadline = deadline_after(timeout)
    if not cases:
        raise ValueError("select() needs at least one case")
    for case in cases:
        if not isinstance(case, Case):
            raise TypeError(
                f"select() takes channel.receiving() and channel.sending(item), not {case!r}"
            )
    order = list(range(len(cases)))
    _shuffle(order)
    while True:
        outcome = _select_once(cases, order, deadline)
        if outcome is None:
            raise TimeoutError(f"no case of select() was ready in {timeout} s")
        # `cast` is a call, in which a signal handler could raise and lose the item.
        taken: tuple[int, tuple[T]] = outcome  # type: ignore[assignment]
        index, parcel = taken
        if parcel is not CLOSED:  # Otherwise look again, since a send may have come first.
            return index, parcel[0]


@atomic
def _select_once(
    cases: tuple[Case[object], ...], order: list[int], deadline: float | None
) -> object:
    branches: list[tuple[deque[Any], Branch]] = []
    held: list[Lock] = []
    waiter = Waiter(current_host(), _Selection(cases))
    try:
        try:
            # With all the locks held, nobody can meet one case while another is being tried.
            for lock in sorted({case._channel._lock for case in cases}, key=id):
                lock.acquire()
                held.append(lock)
            for index in order:
                case = cases[index]
                channel = case._channel
                parcel = channel._offer(case._item) if case._sends else channel._poll()
                if parcel is CLOSED:
                    raise channel._refusal(case._sends, index)
                if parcel is not None:
                    return index, parcel
            for index in order:
                case = cases[index]
                channel = case._channel
                queue: deque[Any] = channel._senders if case._sends else channel._receivers
                branch = Branch(waiter, index, case._item)
                branches.append((queue, branch))
                queue.append(branch)
                if channel._closed:
                    branch.wake(CLOSED)
        finally:
            for lock in held:
                lock.release()
        return waiter.wait(deadline)
    finally:
        waiter.claim()
        for queue, branch in branches:
            branch.item = None
            discard_waiter(queue, branch)
