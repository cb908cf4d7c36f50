"""Idents for virtual threads.

An OS thread's ident is a `pthread_t`, and libraries hand idents to libc, which follows them as
pointers. So each of ours is an address inside a zeroed mapping, which libc reads as a thread that
has ended. The pages cost no memory until libc writes to one.

A mapping is never freed. As the system's idents are, ours are used again once their threads have
ended, so that a server which starts threads for months does not run out of address space.
"""

import itertools
from collections.abc import Callable, Iterable
from mmap import MAP_PRIVATE, mmap

from vthreads._cpython import buffers
from vthreads._cpython.sections import atomic
from vthreads._os import unpatched

_BITS = 20  # A mapping holds about a million idents.
_STEP = 8
_MARGIN = 1 << 14  # This is more than libc's record of a thread takes.


def _next_value(count: "itertools.count[int]") -> int:
    """An `itertools.count` shows its next value only in its repr."""
    return int(repr(count).removeprefix("count(")[:-1])


class Idents:
    """Any thread may use it. `live` lists the idents of the threads that have not ended."""

    def __init__(self, live: Callable[[], Iterable[int]], bits: int = _BITS) -> None:
        self._live = live
        self._bits, self._mask = bits, (1 << bits) - 1
        self._count = itertools.count(1)
        self._unused = itertools.count(1)
        self._mappings: list[range] = []  # The idents in each mapping.
        self._batches: dict[int, range] = {}  # The mapping that each batch of threads draws from.
        self._mutex = unpatched.Mutex()  # It guards additions to both.

    def next(self) -> int:
        count = next(self._count)
        try:
            return self._batches[count >> self._bits][count & self._mask]
        except KeyError:
            return self.in_new_batch(count)

    def in_new_batch(self, count: int) -> int:
        return self._open_batch(count >> self._bits)[count & self._mask]

    def note_unused(self) -> None:
        """The thread that was given one has been refused or cancelled, and will never start."""
        next(self._unused)

    @property
    def used(self) -> int:
        """How many have gone to threads that were started."""
        unused = _next_value(self._unused)
        return _next_value(self._count) - unused

    def number_of(self, ident: int) -> int | None:
        """A short number for people to read, or None if `ident` is not a virtual thread's."""
        for index, mapping in enumerate(self._mappings):
            if ident in mapping:
                return (index << self._bits) + mapping.index(ident)
        return None

    def after_fork(self) -> None:
        self._mutex = unpatched.Mutex()

    @atomic
    def _open_batch(self, batch: int) -> range:
        with self._mutex:
            if batch not in self._batches:
                self._batches[batch] = self._unused_mapping(batch) or self._new_mapping()
            return self._batches[batch]

    def _unused_mapping(self, batch: int) -> range | None:
        # A thread of the last batch may have its ident and not be listed as live yet.
        older = [each for each in self._mappings if each is not self._batches.get(batch - 1)]
        live = list(self._live()) if older else []
        return next((each for each in older if not any(map(each.__contains__, live))), None)

    def _new_mapping(self) -> range:
        size = _STEP << self._bits
        try:
            memory = mmap(-1, size + 2 * _MARGIN, flags=MAP_PRIVATE)
        except OSError as error:
            raise RuntimeError(f"can't start new thread: {error.strerror}") from error
        start = buffers.hold_forever(memory) + _MARGIN
        self._mappings.append(range(start, start + size, _STEP))
        return self._mappings[-1]
