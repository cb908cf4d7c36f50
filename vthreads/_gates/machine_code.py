"""Finds where machine code compares a register with an address that it has just computed.

There is one search for each processor. It is given the code and its address, and yields pairs: a
place in the comparison, and the address that is compared.
"""

import re
import struct
from collections.abc import Iterator

# This is `lea address(%rip), %register`, and soon afterwards a `cmp` of 64 bits.
_LEA_AND_CMP = re.compile(
    rb"\x8d(?<=[\x48\x4c]\x8d)[\x05\x0d\x15\x1d\x25\x2d\x35\x3d]"
    rb"(?=(....).{0,12}?[\x48\x49\x4c\x4d][\x39\x3b])",
    re.DOTALL,
)
# This puts the address in the register of one of a call's first four arguments, and makes the call.
_LEA_AND_CALL = re.compile(rb"\x48\x8d[\x3d\x35\x15\x0d]....(\xe8|\xff\x15)", re.DOTALL)
_DISTANCE = struct.Struct("=i")


def _on_x86_64(code: bytes, start: int) -> Iterator[tuple[int, int]]:
    for match in _LEA_AND_CMP.finditer(code):
        if _LEA_AND_CALL.match(code, match.start() - 1):
            continue
        after = start + match.end() + _DISTANCE.size
        yield after, after + _DISTANCE.unpack(match[1])[0]


# An aarch64 instruction has four bytes. Each of these is a mask, and the bits that it leaves.
_CMP = 0xFFE0FC1F, 0xEB00001F  # This and `ccmp` are those of two 64-bit registers.
_CCMP = 0xFFE00C10, 0xFA400000
_ADD = 0xFFC00000, 0x91000000  # It adds a constant.
_MOV = 0xFFE0FFE0, 0xAA0003E0
_ADR = 0x9F000000, 0x10000000
_ADRP = 0x9F000000, 0x90000000
_CALLS = (0xFC000000, 0x94000000), (0xFFFFFC1F, 0xD63F0000)
_LOAD_PAIR = 0x3E400000, 0x28400000
_ANY_CCMP = 0x1FE00000, 0x1A400000  # It is among the kinds below, but writes only the flags.
# Arithmetic with a constant, arithmetic on registers, and loads.
_WRITERS = (0x1C000000, 0x10000000), (0x0E000000, 0x0A000000), (0x0E400000, 0x08400000)
_TOP_BYTE_OF_COMPARISON = re.compile(rb"[\xeb\xfa]")
_FIRST_PRESERVED = 19  # A call may change the registers below this one.
_REACH = 24  # A compiler may put so many instructions between the steps of a comparison.


def _is(kind: tuple[int, int], word: int) -> bool:
    return word & kind[0] == kind[1]


def _on_aarch64(code: bytes, start: int) -> Iterator[tuple[int, int]]:
    words = memoryview(code).cast("I")
    for match in _TOP_BYTE_OF_COMPARISON.finditer(code[3::4]):
        word = words[index := match.start()]
        if _is(_CMP, word) or _is(_CCMP, word):
            for register in (word >> 5 & 31, word >> 16 & 31):
                if (address := _address_in(register, words, index, start)) is not None:
                    yield start + 4 * index, address


def _address_in(register: int, words: memoryview, end: int, start: int) -> int | None:
    """Follow a register back from the instruction `end`, to an `adr`, or an `adrp` and `add`."""
    added = None
    for index in reversed(range(max(end - _REACH, 0), end)):
        word, here = words[index], start + 4 * index
        if register < _FIRST_PRESERVED and (_is(_CALLS[0], word) or _is(_CALLS[1], word)):
            return None
        if word >> 10 & 31 == register and _is(_LOAD_PAIR, word):
            return None
        if word & 31 != register or _is(_ANY_CCMP, word):
            continue
        if _is(_ADR, word):
            return here + _distance_in(word) + (added or 0)
        if _is(_ADRP, word) and added is not None:
            return ((here >> 12) + _distance_in(word) << 12) + added
        if _is(_ADD, word) and added is None:
            added, register = word >> 10 & 0xFFF, word >> 5 & 31
        elif _is(_MOV, word):
            register = word >> 16 & 31
        elif any(_is(kind, word) for kind in _WRITERS):
            return None
    return None


def _distance_in(word: int) -> int:
    """The signed 21 bits of an `adr` or `adrp`, whose lowest two lie apart from the rest."""
    bits = (word >> 5 & 0x7FFFF) << 2 | word >> 29 & 3
    return bits - (bits >> 20 << 21)


COMPARISONS = {"x86_64": _on_x86_64, "aarch64": _on_aarch64}
