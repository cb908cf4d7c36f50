"""Searches the data of loaded libraries for pointers. Any thread may call in here."""

import bisect
import ctypes
import itertools
import struct
from collections.abc import Iterable, Iterator

from vthreads._os.binaries.loaded import Library

_WORD = struct.calcsize("P")
_HALF = ctypes.sizeof(ctypes.c_wchar)
_TYPE_FIELD = object.__basicsize__ - _WORD  # This is where an object points to its type.
_LARGEST_SCAN = 1 << 22  # Beyond so many bytes, a data segment holds only buffers.

_wmemchr = ctypes.PyDLL(None).wmemchr
_wmemchr.restype = ctypes.c_size_t
_wmemchr.argtypes = (ctypes.c_size_t, ctypes.c_uint32, ctypes.c_size_t)


def places_of(pointer: int, span: range) -> list[int]:
    """The addresses of the words in `span` that hold `pointer`. libc finds its lower half."""
    found: list[int] = []
    at, stop = span.start + -span.start % _WORD, span.stop - span.stop % _WORD
    while at < stop and (at := _wmemchr(at, pointer, (stop - at) // _HALF)):
        at -= at % _WORD
        if ctypes.c_size_t.from_address(at).value == pointer:
            found.append(at)
        at += _WORD
    return found


def pointed_into(library: Library, extensions: Iterable[Library]) -> Iterator[Library]:
    """Those of `extensions` whose functions, or tables of functions, `library` has pointers to.

    This is what importing a capsule leaves behind, whichever way it was imported. A pointer to
    a class does not count, because Cython modules share their function class that way. Only
    extension modules may be given, since their memory is read and they are never unloaded.
    """
    spans = [span[-span.start % _WORD :][:_LARGEST_SCAN] for span in library.data()]
    words: list[int] = []
    for other in extensions:
        if other is library or not other.code:
            continue
        words = words or sorted({*itertools.chain.from_iterable(map(_words_in, spans))})
        if _has_entry_point(other, words):
            yield other


def _words_in(span: range) -> memoryview:
    return memoryview(ctypes.string_at(span.start, len(span) - len(span) % _WORD)).cast("P")


def _has_entry_point(library: Library, words: list[int]) -> bool:
    """`words` are in order."""
    data = library.data()
    start, stop = library.code[0].start, max(span.stop for span in library.code + data)
    for address in words[bisect.bisect_left(words, start) : bisect.bisect_left(words, stop)]:
        if address in library:
            return True
        field = address + _TYPE_FIELD
        if any(address in span for span in data) and not (
            any(field in span and field + _WORD <= span.stop for span in data)
            and ctypes.c_size_t.from_address(field).value == id(type)
        ):
            return True
    return False
