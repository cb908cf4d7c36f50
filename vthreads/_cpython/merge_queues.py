"""Free-threaded Python only: keeping biased reference counting out of the runtime's code.

An object's count is biased towards its *owner*, the OS thread that made it. When another thread
drops what may be the last reference, CPython finds the owner's thread state in a hash table, by
thread id, and puts the object on its *merge queue*. It then interrupts the owner, between any two
instructions, to merge the counts and run the finalizer. In an atomic section that could deadlock.

So each thread that enters sections has a second queue, in a dummy thread state that comes first in
the table. The two ids in the table put the thread in one of three states:

| State | Matching ids | An object that another thread drops |
|---|---|---|
| plain | the real one | interrupts the owner, as usual |
| diverted | both | waits on the second queue, until the owner calls `drain` |
| idle | neither | is freed by that thread at once, as if its owner had ended |

A platform thread is diverted while it is in a section. A carrier is diverted whenever it is awake.
"""

import _thread
import ctypes
from array import array
from collections.abc import Callable

from vthreads._config import FREE_THREADED
from vthreads._cpython import capi, interpreter
from vthreads._cpython.capi import ALL_WORDS
from vthreads._cpython.patching import original

# These index the words of `_PyThreadStateImpl`. `_MERGING` has what a merge has taken off `_QUEUE`.
_INTERPRETER, _STATUS, _STATE, _QSBR, _ALLOCATIONS = 2, 4, 5, 112, 116
_NODE, _ID, _QUEUE, _MERGING, _SIZE = 1932, 1934, 1935, 1936, 1952
_IS_ENDING = 1 << 5  # This is a bit of the status.
_ATTACHED = 1 << 32  # From 3.14.8, other threads empty the queue of a state that is not attached.
_BUCKETS = 257  # An id that is greater by this matches no thread, and stays in the same bucket.
_BUCKET_SIZE = 3 * capi.WORD  # It has a mutex, and then the root of a doubly linked list.
_LOWEST_ID = 4096  # An id is an address.
# A thread asks whether to collect garbage only after so many allocations. Setting its count back
# therefore keeps a collection from beginning in a brief section, even while the monitor sleeps.
_ALLOCATIONS_BETWEEN_CHECKS = 512

_get_ident = original(_thread.get_ident)


def _find_table() -> int:
    """Follow this thread's node to the root of its bucket."""
    state = capi.words(capi.current_thread_state(), _SIZE)
    own_id, owned = state[_ID], object()
    if own_id != capi.words(id(owned), 1)[0]:  # An object begins with its owner's id.
        raise ImportError("this Python's thread states are not laid out as vthreads expects.")
    with interpreter.world_stopped():
        node = state[_NODE]
        while capi.words(node, 3)[2] >= _LOWEST_ID:  # A root has a mutex where a node has its id.
            node = capi.words(node, 1)[0]
    return node - capi.WORD - own_id % _BUCKETS * _BUCKET_SIZE


if FREE_THREADED:
    _TABLE = _find_table()
    _lock = capi.function("PyMutex_Lock", None, ctypes.c_void_p)
    _unlock = capi.function("PyMutex_Unlock", None, ctypes.c_void_p)
    _handle_pending = capi.function("_Py_HandlePending", ctypes.c_int, ctypes.c_void_p)


class MergeQueue:
    """The second queue of the OS thread that makes it. Only that thread may change its state."""

    def __init__(self) -> None:
        self._real = capi.words(capi.current_thread_state(), _SIZE)
        self._dummy = dummy = array("Q", bytes(_SIZE * capi.WORD))
        self._address = dummy.buffer_info()[0]
        self._id = self._real[_ID]
        self._other_id = dummy[_ID] = self._id + _BUCKETS
        dummy[_INTERPRETER], dummy[_STATE] = interpreter.ADDRESS, _ATTACHED
        dummy[_QSBR] = self._address + (_QSBR + 1) * capi.WORD  # Zeros mean that it has no work.
        self._bucket = _TABLE + self._id % _BUCKETS * _BUCKET_SIZE
        self._mutex = capi.memory(self._bucket, 1)
        self._fence: list[None] = []  # Changing a list takes its lock, which is a memory fence.
        self._allocations = self._real.cast("B").cast("q")[_ALLOCATIONS:]
        self._hidden_allocations = 0
        self._is_diverted = self._is_draining = self._is_closed = False
        self._link()

    def _link(self) -> None:
        """Make no call or loop while the mutex is held: a merge could begin there, and take it."""
        root, node = self._bucket + capi.WORD, self._address + _NODE * capi.WORD
        capi.incref(self)
        lock, unlock = map(_lock, [self._bucket]), map(_unlock, [self._bucket])
        [_] = lock
        first = ALL_WORDS[root // 8 - 1]
        ALL_WORDS[node // 8 - 1], ALL_WORDS[node // 8] = first, root
        ALL_WORDS[root // 8 - 1] = ALL_WORDS[first // 8] = node
        [_] = unlock

    def _unlink(self) -> None:
        lock, unlock = map(_lock, [self._bucket]), map(_unlock, [self._bucket])
        [_] = lock
        after, before = self._dummy[_NODE], self._dummy[_NODE + 1]
        ALL_WORDS[before // 8 - 1], ALL_WORDS[after // 8] = after, before
        [_] = unlock
        capi.decref(id(self))

    def _await_lookups(self) -> None:
        """Wait for a thread that may have read the ids before they changed."""
        self._fence.clear()
        while self._mutex[0] & 1:
            pass

    def has_objects(self) -> bool:
        return self._dummy[_QUEUE] != 0

    # These two inline `_await_lookups`, since every section of a platform thread pays for them.

    def divert(self) -> None:
        """From plain to diverted. Finalizers may still run in here, but not afterwards."""
        while True:  # A merge that is already due happens at this loop's jump, and may undivert.
            if self._is_diverted:
                break
            self._is_diverted, self._dummy[_ID] = True, self._id
            self._fence.clear()
            while self._mutex[0] & 1:
                pass
        if self._allocations[0] > _ALLOCATIONS_BETWEEN_CHECKS // 2:
            self._hidden_allocations += self._allocations[0]
            self._allocations[0] = 0

    def undivert(self) -> None:
        """From diverted to plain. It runs the finalizers that have waited."""
        if self._hidden_allocations:
            self._allocations[0] += self._hidden_allocations
            self._hidden_allocations = 0
        self._is_diverted, self._dummy[_ID] = False, self._other_id
        self._fence.clear()
        while self._mutex[0] & 1:
            pass
        if self._dummy[_QUEUE] and not self._is_draining:  # An audit hook could recurse here.
            try:
                self._is_draining = True
                while self._dummy[_QUEUE]:
                    _handle_pending(self._address)
            finally:
                self._is_draining = False

    def drain(self) -> None:
        """Run the finalizers that are waiting. If one of them parks, another call may begin."""
        _handle_pending(self._address)

    def idle(self, wait: Callable[[float | None], object], timeout: float | None) -> bool:
        """From diverted: call `wait(timeout)` in the idle state, or return False if objects wait.

        Other threads merge this one's objects meanwhile, so `wait` must use none that they drop.
        """
        self._allocations[0] = 0
        self._real[_ID] = self._other_id
        self._fence.clear()
        self._dummy[_ID] = self._other_id
        try:
            self._await_lookups()
            if self._dummy[_QUEUE]:
                return False
            wait(timeout)
            return True
        finally:
            self.end_idle()

    def end_idle(self) -> None:
        """From idle to diverted."""
        self._dummy[_ID] = self._id
        self._await_lookups()
        self._real[_ID] = self._other_id - _BUCKETS

    def hand_over(self) -> None:
        """Move what is queued to the real state, where a collection or the thread's end finds it.

        Another thread may call it with the world stopped. If the GIL has been turned on, that can
        pass to the owner at any call or loop.
        """
        for stack in _QUEUE, _MERGING:
            first, self._dummy[stack] = self._dummy[stack], 0
            last = first
            while last and (chunk := ALL_WORDS[last // 8 - 1]):
                last = chunk
            if first and not self._is_closed:
                ALL_WORDS[last // 8 - 1], self._real[_MERGING] = self._real[_MERGING], first

    def disable(self) -> None:
        """From any thread: never divert again."""
        self._id = self._dummy[_ID] = self._other_id

    def close(self) -> None:
        self.disable()
        self._unlink()
        self.hand_over()
        self._is_closed = True


_all: dict[int, MergeQueue] = {}  # These are by OS thread.
by_section: dict[int, MergeQueue] = {}  # Sections divert these. Carriers' queues are left out.


def is_ending(thread_state: int) -> bool:
    """Whether CPython has begun to clear this thread state, or is about to."""
    return bool(capi.words(thread_state, _STATUS + 1)[_STATUS] & _IS_ENDING)


def set_ending(ending: bool) -> None:
    """Mark the calling thread's state, as CPython does when it begins to clear one."""
    state = capi.words(capi.current_thread_state(), _STATUS + 1)
    state[_STATUS] = state[_STATUS] & ~_IS_ENDING | (_IS_ENDING if ending else 0)


def open_own() -> MergeQueue | None:
    """Give the calling thread a queue, in the plain state. It must call `close_own` as it ends."""
    if not FREE_THREADED:
        return None
    ident, state = _get_ident(), capi.current_thread_state()
    if ident not in _all and not is_ending(state):
        _all[ident] = by_section[ident] = MergeQueue()
    return _all.get(ident)


def close_own() -> None:
    by_section.pop(_get_ident(), None)
    if (queue := _all.pop(_get_ident(), None)) is not None:
        queue.close()


def hand_over_all() -> None:
    """Call it with the world stopped."""
    for queue in list(_all.values()):
        queue.hand_over()


def at_exit() -> None:
    """Stop diverting, so that CPython frees what is queued when it clears the other threads."""
    with interpreter.world_stopped():
        for queue in list(_all.values()):
            queue.disable()
        hand_over_all()


def after_fork() -> None:
    """In a child. The thread that forked is a platform thread now, whatever it was."""
    own = _all.pop(_get_ident(), None)
    for queue in _all.values():
        queue.disable()
    _all.clear()
    by_section.clear()
    if own is not None:
        _all[_get_ident()] = by_section[_get_ident()] = own
