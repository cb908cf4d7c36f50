"""The heads of the garbage collector's lists, some of which lie on the C stack.

With the GIL, each tracked object is on a circular list, and freeing it writes to its neighbours.
A collection keeps its garbage on lists whose heads are local variables. greenlet gives those
addresses to other threads while a finalizer is parked, so a thread that freed a resurrected object
would write into a stranger's stack. The heads therefore wait on the heap for that long.

A link is two words, `next` and `previous`, whose low bits hold flags.
"""

import sys
from array import array
from functools import partial

from vthreads._cpython import capi, raw_memory
from vthreads._cpython.capi import ALL_WORDS

_FLAGS = 3
_ALIGNMENT = 8 | 4  # Objects are aligned to 16 bytes, so no link to one has either of these bits.
_LOWEST, _HIGHEST = 1 << 16, 1 << 56

_FASTCALL = 0x80
# Such a function is passed the address of its arguments, which `map` keeps on the C stack. This one
# takes that for an index into the range, and so returns it.
_address_of_arguments = capi.as_built_in("PySequence_GetItem", _FASTCALL, range(sys.maxsize))

Moved = list[tuple[int, "array[int]"]]  # Each head's own address, and the memory that it waits in.


def stack_pointer() -> int:
    """An address on the C stack, just beyond the frames of the caller."""
    [address] = map(_address_of_arguments, [None])
    return int(address)


def make_empty(head: int) -> int:
    ALL_WORDS[head // 8 - 1] = ALL_WORDS[head // 8] = head
    return head


def splice(source: int, target: int) -> None:
    """Move one list's objects to the front of another.

    There is no call or loop here, so the GIL cannot move.
    """
    words = ALL_WORDS
    first = words[source // 8 - 1] & ~_FLAGS
    if first != source:
        last, after = words[source // 8] & ~_FLAGS, words[target // 8 - 1] & ~_FLAGS
        words[target // 8 - 1] = first
        words[first // 8] = words[first // 8] & _FLAGS | target
        words[last // 8 - 1] = words[last // 8 - 1] & _FLAGS | after
        words[after // 8] = words[after // 8] & _FLAGS | last
        words[source // 8 - 1] = words[source // 8] = source


def move_off_stack(top: int) -> Moved:
    """Move each head between the caller and the address `top`; or raise, having moved none."""
    # The search runs inside `map` too, so that its own changing frames lie beyond `bottom`.
    [heads] = map(partial(_find, top), [stack_pointer()])
    moved = [(head, array("Q", [0, 0])) for head in heads]
    for head, memory in moved:
        splice(head, make_empty(memory.buffer_info()[0]))
    return moved


def move_back(moved: Moved) -> None:
    for head, memory in moved:
        splice(memory.buffer_info()[0], make_empty(head))


def _find(top: int, bottom: int) -> list[int]:
    stack = range(bottom, top, capi.WORD)
    return [address for address in stack if _is_head(address, stack)]


def _is_head(address: int, stack: range) -> bool:
    """Whether two words point to objects that point back at them."""
    while True:
        links = first, last = ALL_WORDS[address // 8 - 1], ALL_WORDS[address // 8]
        if (first | last) & _ALIGNMENT or not (_LOWEST < first < _HIGHEST > last > _LOWEST):
            return False
        first, last = first & ~_FLAGS, last & ~_FLAGS
        if first in stack or last in stack:
            return False
        if _leads_to(first + capi.WORD, address) and _leads_to(last, address):
            return True
        # Another OS thread may have freed the object at one end meanwhile.
        if links == (ALL_WORDS[address // 8 - 1], ALL_WORDS[address // 8]):
            return False


def _leads_to(link: int, head: int) -> bool:
    return (raw_memory.word_at(link) or 0) & ~_FLAGS == head
