"""Searches the data of loaded libraries for pointers. Any thread may call in here."""

import ctypes
import struct
import sys
from collections.abc import Iterable, Iterator

from vthreads._os.loaded import Library

_WORD = struct.calcsize("P")
_HALF = ctypes.sizeof(ctypes.c_wchar)
_TYPE_FIELD = object.__basicsize__ - _WORD  # This is where an object points to its type.
_LOWER_BYTES = 3
_LARGEST_SCAN = 1 << 22  # Beyond so many bytes, a data segment holds only buffers.

_wmemchr = ctypes.PyDLL(None).wmemchr
_wmemchr.restype = ctypes.c_size_t
_wmemchr.argtypes = (ctypes.c_size_t, ctypes.c_uint32, ctypes.c_size_t)

# All who import one capsule hold the same pointer, so the last that was found is tried first.
_last_entry_point: dict[Library, int] = {}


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
    contents = b""
    for other in extensions:
        if other is library or not other.code:
            continue
        likely = _last_entry_point.get(other)
        if likely and any(places_of(likely, span) for span in spans):
            yield other
            continue
        contents = contents or b"".join(map(_whole_words_in, spans))
        if found := _find_entry_point(other, contents):
            _last_entry_point[other] = found
            yield other


def _whole_words_in(span: range) -> bytes:
    return ctypes.string_at(span.start, len(span) - len(span) % _WORD)


def _find_entry_point(library: Library, contents: bytes) -> int | None:
    data = library.data()
    extent = range(library.code[0].start, max(span.stop for span in library.code + data))
    for address in _words_within(contents, extent):
        if address in library:
            return address
        field = address + _TYPE_FIELD
        if any(address in span for span in data) and not (
            any(field in span and field + _WORD <= span.stop for span in data)
            and ctypes.c_size_t.from_address(field).value == id(type)
        ):
            return address
    return None


def _words_within(contents: bytes, span: range) -> Iterator[int]:
    """It searches for the words' upper bytes, which is far quicker than reading every word."""
    skipped = _LOWER_BYTES if sys.byteorder == "little" else 0
    for upper in range(span.start >> 8 * _LOWER_BYTES, (span.stop >> 8 * _LOWER_BYTES) + 1):
        wanted = upper.to_bytes(_WORD - _LOWER_BYTES, sys.byteorder)
        # A search for bytes that end in zeros would stop at every zero.
        wanted, found = wanted.rstrip(b"\0") or wanted, -1
        while (found := contents.find(wanted, found + 1)) >= 0:
            if (start := found - skipped) % _WORD == 0:
                word = int.from_bytes(contents[start : start + _WORD], sys.byteorder)
                if word in span:
                    yield word
