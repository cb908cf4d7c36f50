"""`Channel`: a queue between threads that can be closed, and selected on.

An item changes hands in the one atomic step that ends the other side's wait. Timeouts, interrupts
and `close` compete for that same step, so an item is delivered once or its sender is told.

The lock guards the buffer, and makes looking for a partner and queueing one step. A direct
hand-over is a third faster without it, so these do without:

- Serving a queued partner while the buffer has no part to play.
- Queueing when there seems to be no partner. The thread then looks again, and if the lock is held
  or anything has changed, it withdraws and takes the lock. Of two that race, one sees the other.
- `close`, so that a signal handler may call it. Whoever queues looks at `_closed` afterwards.
"""

from collections import deque
from collections.abc import Iterator, Sized
from typing import Any, Final, Generic, Self, TypeVar

from vthreads._core import Waiter, atomic, atomic_step, current_host
from vthreads._sync.lock import Lock
from vthreads._sync.waits import deadline_after

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# A wait ends with `CLOSED`, or with a parcel: a tuple that holds the item received.
CLOSED: Final = object()
_SENT = (None,)
_SMALLEST_SWEEP = 64


class ChannelClosed(Exception):  # noqa: N818 (the end of a stream is no error)
    """A send on a closed channel, or a receive on one that is closed and empty.

    `channel` is that channel. From `select`, `index` is the position of the case.
    """

    __module__ = "vthreads"

    channel: "Channel[Any] | None" = None
    index: int | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args


def _no_item(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"the channel gave no item in {timeout} s")


class _Sender(Waiter):
    __slots__ = ("item",)

    item: Any  # It has the channel's type of item, or is None once the wait has ended.


class Branch:
    """Stands in a channel's queue for one case of a `select`. All of them share one waiter."""

    __slots__ = ("_index", "_waiter", "item", "ticket")

    def __init__(self, waiter: Waiter, index: int, item: object) -> None:
        self._waiter = waiter
        self._index = index
        self.item: Any = item
        self.ticket = waiter.ticket

    def wake(self, parcel: object) -> bool:
        return self._waiter.wake((self._index, parcel))


class Case(Generic[T_co]):
    """A send or a receive for `select` to try. It can be used again and again."""

    __slots__ = ("_channel", "_item", "_sends")

    def __init__(self, channel: "Channel[Any]", sends: bool, item: object) -> None:
        self._channel = channel
        self._sends = sends
        self._item = item

    def __repr__(self) -> str:
        return f"<{'sending to' if self._sends else 'receiving from'} {self._channel!r}>"


class Channel(Generic[T]):
    """Passes items between threads, in order.

    It buffers up to `capacity` items. With 0, a send waits for a receive; None is unbounded.
    As a context manager, it closes at the end of the block.
    """

    __module__ = "vthreads"
    __slots__ = (
        "__weakref__",
        "_buffer",
        "_capacity",
        "_closed",
        "_lock",
        "_receivers",
        "_senders",
        "_sweep_at",
    )

    def __init__(self, capacity: int | None = 0) -> None:
        if capacity is not None:
            message = f"capacity is {capacity!r}; give a whole number from 0 up, or None."
            if not isinstance(capacity, int) or isinstance(capacity, bool):
                raise TypeError(message)
            if capacity < 0:
                raise ValueError(message)
        self._capacity = capacity
        self._closed = False
        self._lock = Lock()
        self._buffer: deque[T] = deque()
        # Waits that have ended stay in these until they are reached or swept out.
        self._receivers: deque[Waiter | Branch] = deque()
        self._senders: deque[_Sender | Branch] = deque()
        self._sweep_at = _SMALLEST_SWEEP

    @atomic
    def send(self, item: T, timeout: float | None = None) -> None:
        """Wait until `item` is received or buffered. If this raises, it was neither."""
        deadline = None if timeout is None else deadline_after(timeout)
        receivers = self._receivers
        if receivers:
            if not self._buffer and not self._closed:
                try:
                    if receivers.popleft().wake((item,)):
                        return
                except IndexError:
                    pass
        elif self._capacity == 0 and (not (senders := self._senders) or self._is_tidy(senders)):
            sender = _Sender(current_host(), self)
            sender.item = item
            senders.append(sender)
            if not (
                self._lock.locked()
                or self._receivers
                or self._closed
                or self._senders is not senders
            ) or (not sender.claim()):
                try:
                    parcel = sender.wait(deadline)
                finally:
                    sender.item = None
                if parcel is not _SENT:
                    raise self._not_sent(parcel, timeout)
                return
            sender.item = None
        self._send_locked(item, deadline, timeout)

    def _send_locked(self, item: T, deadline: float | None, timeout: float | None) -> None:
        with self._lock:
            parcel = self._offer(item)
            if parcel is None:
                sender = _Sender(current_host(), self)
                sender.item = item
                if not self._is_tidy(self._senders):
                    self._sweep()
                self._senders.append(sender)
        if parcel is None:
            try:
                if self._closed:
                    sender.wake(CLOSED)
                parcel = sender.wait(deadline)
            finally:
                sender.item = None
        if parcel is not _SENT:
            raise self._not_sent(parcel, timeout)

    def _not_sent(self, parcel: object, timeout: float | None) -> Exception:
        if parcel is CLOSED:
            return self._refusal(True)
        return TimeoutError(f"the channel did not take the item in {timeout} s")

    @atomic
    def receive(self, timeout: float | None = None) -> T:
        """Wait for the next item. Raise `ChannelClosed` if none will come."""
        deadline = None if timeout is None else deadline_after(timeout)
        senders = self._senders
        if senders:
            if self._capacity == 0 and not self._closed:
                try:
                    sender = senders.popleft()
                except IndexError:
                    pass
                else:
                    item: T = sender.item  # Read it first: a woken sender drops it.
                    if sender.wake(_SENT):
                        return item
        elif not self._buffer and (not (receivers := self._receivers) or self._is_tidy(receivers)):
            waiter = Waiter(current_host(), self)
            receivers.append(waiter)
            if not (
                self._lock.locked()
                or self._buffer
                or self._senders
                or self._closed
                or self._receivers is not receivers
            ) or (not waiter.claim()):
                parcel = waiter.wait(deadline)
                if parcel is None:
                    raise _no_item(timeout)
                if parcel is not CLOSED:
                    return parcel[0]  # type: ignore[index, no-any-return]
        return self._receive_locked(deadline, timeout)

    def _receive_locked(self, deadline: float | None, timeout: float | None) -> T:
        while True:
            with self._lock:
                parcel = self._poll()
                if parcel is CLOSED:
                    raise self._refusal(False)
                if parcel is not None:
                    return parcel[0]  # type: ignore[index, no-any-return]
                waiter = Waiter(current_host(), self)
                if not self._is_tidy(self._receivers):
                    self._sweep()
                self._receivers.append(waiter)
            if self._closed:
                waiter.wake(CLOSED)
            parcel = waiter.wait(deadline)
            if parcel is None:
                raise _no_item(timeout)
            if parcel is not CLOSED:  # Otherwise look again, since a send may have come first.
                return parcel[0]  # type: ignore[index, no-any-return]

    @atomic
    def close(self) -> None:
        """Refuse all sends, including those that wait now. Buffered items can still be received."""
        self._closed = True
        for queue in (self._senders, self._receivers):
            for waiter in queue.copy():
                waiter.wake(CLOSED)

    @property
    def closed(self) -> bool:
        return self._closed

    def sending(self, item: T) -> Case[None]:
        """A case for `select` that sends `item`."""
        return Case(self, True, item)

    def receiving(self) -> Case[T]:
        """A case for `select` that receives."""
        return Case(self, False, None)

    def __iter__(self) -> Iterator[T]:
        return self

    @atomic_step
    def __next__(self) -> T:
        try:
            return self.receive()
        except ChannelClosed:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    @atomic_step
    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"capacity {self._capacity}, {len(self._buffer)} buffered"
        return f"<Channel ({state}{', closed' if self._closed else ''}) at {id(self):#x}>"

    def _refusal(self, sending: bool, index: int | None = None) -> ChannelClosed:
        error = ChannelClosed(
            "cannot send on a closed channel" if sending else "the channel is closed and empty"
        )
        error.channel, error.index = self, index
        return error

    def _is_tidy(self, queue: Sized) -> bool:
        return len(queue) < self._sweep_at

    # These need the lock. The first two return a parcel, `CLOSED`, or None if one must wait.

    def _offer(self, item: T) -> object:
        if self._closed:
            return CLOSED
        receivers = self._receivers
        try:
            while receivers and not self._buffer:
                if receivers.popleft().wake((item,)):
                    return _SENT
        except IndexError:
            pass
        if self._capacity is None or len(self._buffer) < self._capacity:
            self._buffer.append(item)
            return _SENT
        return None

    def _poll(self) -> object:
        buffer, senders = self._buffer, self._senders
        while senders and not self._closed:
            try:
                sender = senders.popleft()
            except IndexError:
                break
            item = sender.item
            if sender.wake(_SENT):
                buffer.append(item)
                break
        if buffer:
            return (buffer.popleft(),)
        return CLOSED if self._closed else None

    def _sweep(self) -> None:
        # The queues are replaced, so a `close` in progress finds each waiter in the one it reads.
        self._senders = deque(sender for sender in self._senders.copy() if sender.ticket)
        self._receivers = deque(waiter for waiter in self._receivers.copy() if waiter.ticket)
        self._sweep_at = 2 * max(len(self._senders), len(self._receivers)) + _SMALLEST_SWEEP
