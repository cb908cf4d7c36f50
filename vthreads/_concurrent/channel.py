"""`Channel`: a queue between threads that can be closed, and selected on.

An item changes hands in the one atomic step that ends the other side's wait. Timeouts, interrupts
and `close` compete for that same step, so an item is delivered once or its sender is told.

The lock guards the buffer, and makes looking for a partner and queueing one step. `close` takes no
lock, so that a signal handler may call it. Whoever queues therefore looks at `_closed` afterwards.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, Final, Generic, Self, TypeVar

from vthreads._concurrent.slots import check_count
from vthreads._core import Waiter, WaiterShare, atomic, atomic_step, current_host
from vthreads._sync.condition import discard_waiter
from vthreads._sync.lock import Lock
from vthreads._sync.waits import deadline_after

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# A wait ends with `CLOSED`, or with a parcel: a tuple that holds the item received.
CLOSED: Final = object()
_SENT = (None,)


class ChannelClosed(Exception):  # noqa: N818 (the end of a stream is no error)
    """A send on a closed channel, or a receive on one that is closed and empty.

    `channel` is that channel. From `select`, `index` is the position of the case.
    """

    __module__ = "vthreads"

    channel: "Channel[Any] | None" = None
    index: int | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args


class _Sender(Waiter):
    __slots__ = ("item",)

    item: Any  # It has the channel's type of item, or is None once the wait has ended.


class Branch(WaiterShare):
    """One case of a `select`, in a channel's queue. All the cases share one waiter."""

    __slots__ = ("_index", "item")

    def __init__(self, waiter: Waiter, index: int, item: object) -> None:
        super().__init__(waiter)
        self._index = index
        self.item: Any = item

    def wake(self, parcel: object) -> bool:
        return self.waiter.wake((self._index, parcel))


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
    )

    def __init__(self, capacity: int | None = 0) -> None:
        check_count("capacity", capacity, least=0)
        self._capacity = capacity
        self._closed = False
        self._lock = Lock()
        self._buffer: deque[T] = deque()
        self._receivers: deque[Waiter | Branch] = deque()
        self._senders: deque[_Sender | Branch] = deque()

    @atomic
    def send(self, item: T, timeout: float | None = None) -> None:
        """Wait until `item` is received or buffered. If this raises, it was neither."""
        deadline = None if timeout is None else deadline_after(timeout)
        with self._lock:
            parcel = self._offer(item)
            if parcel is None:
                sender = _Sender(current_host(), self)
                sender.item = item
                self._senders.append(sender)
        if parcel is None:
            try:
                parcel = self._wait(self._senders, sender, deadline)
            finally:
                sender.item = None
        if parcel is not _SENT:
            raise self._refusal(True) if parcel is CLOSED else self._timeout(True, timeout)

    @atomic
    def receive(self, timeout: float | None = None) -> T:
        """Wait for the next item. Raise `ChannelClosed` if none will come."""
        deadline = None if timeout is None else deadline_after(timeout)
        while True:
            with self._lock:
                parcel = self._poll()
                if parcel is CLOSED:
                    raise self._refusal(False)
                if parcel is None:
                    waiter = Waiter(current_host(), self)
                    self._receivers.append(waiter)
            parcel = parcel or self._wait(self._receivers, waiter, deadline)
            if parcel is None:
                raise self._timeout(False, timeout)
            if parcel is not CLOSED:  # Otherwise look again, since a send may have come first.
                return parcel[0]  # type: ignore[index, no-any-return]

    def _wait(self, queue: object, waiter: Waiter, deadline: float | None) -> object:
        parcel = None
        try:
            if self._closed:
                waiter.wake(CLOSED)
            parcel = waiter.wait(deadline)
            return parcel
        finally:
            if parcel is None:
                discard_waiter(queue, waiter)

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

    def _timeout(self, sending: bool, timeout: float | None) -> TimeoutError:
        failure = "did not take the item" if sending else "gave no item"
        return TimeoutError(f"the channel {failure} in {timeout} s")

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
