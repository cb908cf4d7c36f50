"""Reads what a 64-bit ELF shared library imports, links and maps.

Only the program headers and the dynamic section are used, as by the dynamic linker, so a library
that has been stripped or repaired for a wheel reads like any other.
"""

import struct
from collections.abc import KeysView
from typing import NamedTuple

from vthreads._os import libc

_MAGIC = b"\x7fELF\x02"  # the last byte says 64-bit
_HEADER = struct.Struct("=32xQ16xH6x")  # where the program headers are, and how many
_SEGMENT = struct.Struct("=IIQQ8xQQ8x")
_DYNAMIC = struct.Struct("=qQ")
_SYMBOL = struct.Struct("=IBxH16x")  # name, binding and type, section
_HASH = struct.Struct("=4xI")
_RELOCATION = struct.Struct("=QI12x")  # address and type, on a little-endian processor
_PT_LOAD, _PT_DYNAMIC, _PT_TLS = 1, 2, 7
_PF_X, _PF_W = 1, 2
_DT_NULL, _DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ = 0, 1, 4, 5, 6, 10
_DT_SONAME, _DT_GNU_HASH = 14, 0x6FFFFEF5
_DT_PLTRELSZ, _DT_RELA, _DT_RELASZ, _DT_JMPREL, _DT_RELACOUNT = 2, 7, 8, 23, 0x6FFFFFF9
_R_X86_64_TLSDESC, _R_AARCH64_TLSDESC = 36, 1031
_STT_TLS = 6
_HEAD = 1 << 14  # bytes; in most extensions they hold every table but the dynamic section
_LARGEST_TABLE = 1 << 28  # bytes; a size beyond this comes from a damaged file


class ElfError(Exception):
    """The file cannot be read, or is not a 64-bit ELF shared library."""


class Segment(NamedTuple):
    """A program header. `address` is relative to where the library is loaded."""

    type: int
    flags: int
    offset: int
    address: int
    file_size: int
    size: int


class Elf(NamedTuple):
    soname: str | None
    needed: tuple[str, ...]  # the libraries that it links
    imports: KeysView[str]  # the symbols that it takes from other libraries
    has_thread_locals: bool  # its own, or another library's
    code: list[Segment]
    data: list[Segment]
    relocations: list[range]  # where those that are not merely relative lie, as `Segment.address`

    @property
    def calls_cpython(self) -> bool:
        return any(name.startswith(("Py", "_Py")) for name in self.imports)

    @property
    def is_cython(self) -> bool:
        """Cython's modules import this function, under the limited API too."""
        return "PyTraceBack_Here" in self.imports


def read(path: str) -> Elf:
    try:
        with libc.opened(path) as read_at:
            return _parse(read_at)
    except OSError as error:
        raise ElfError(str(error)) from None
    except (LookupError, ValueError, struct.error):
        raise ElfError(f"{path} is not a 64-bit ELF shared library") from None


def tls_descriptors_in(relocations: bytes) -> list[int]:
    """The addresses that a table fills with descriptors. The two types mean nothing else here."""
    return [
        address
        for address, kind in _RELOCATION.iter_unpack(relocations)
        if kind in (_R_X86_64_TLSDESC, _R_AARCH64_TLSDESC)
    ]


def _parse(read_at: libc.ReadAt) -> Elf:
    def exactly(offset: int, size: int) -> bytearray:
        if offset + size <= len(head):
            return head[offset : offset + size]
        if size > _LARGEST_TABLE or len(found := read_at(offset, size)) != size:
            raise ValueError("the file is cut short")
        return found

    def at_address(address: int, size: int) -> bytearray:
        for each in loaded:
            if 0 <= address - each.address < each.file_size:
                return exactly(each.offset + address - each.address, size)
        raise ValueError("a table lies outside the file")

    def name_at(offset: int) -> str:
        return strings[offset : strings.index("\0", offset)]

    head = read_at(0, _HEAD)
    header = exactly(0, _HEADER.size)
    if not header.startswith(_MAGIC):
        raise ValueError("wrong magic number")
    table, count = _HEADER.unpack(header)
    segments = [*_SEGMENT.iter_unpack(exactly(table, count * _SEGMENT.size))]
    types = [each[0] for each in segments]
    loaded = [Segment._make(each) for each in segments if each[0] == _PT_LOAD]
    dynamic = Segment._make(segments[types.index(_PT_DYNAMIC)])
    entries = list(_DYNAMIC.iter_unpack(exactly(dynamic.offset, dynamic.file_size)))
    del entries[[tag for tag, _ in entries].index(_DT_NULL) :]
    tags = dict(entries)
    strings = at_address(tags[_DT_STRTAB], tags[_DT_STRSZ]).decode("latin-1")  # keeps offsets

    # The second word of a GNU hash table counts the symbols that it leaves out, which come first
    # and include every import. In the older kind of table that word counts all symbols.
    (count,) = _HASH.unpack(at_address(tags.get(_DT_GNU_HASH) or tags[_DT_HASH], _HASH.size))
    symbols = _SYMBOL.iter_unpack(at_address(tags[_DT_SYMTAB], count * _SYMBOL.size))
    imported = {
        strings[name : strings.index("\0", name)]: info & 0xF
        for name, info, section in symbols
        if name and not section
    }
    general, for_calls = tags.get(_DT_RELA, 0), tags.get(_DT_JMPREL, 0)
    relative_size = tags.get(_DT_RELACOUNT, 0) * _RELOCATION.size  # These come first.
    return Elf(
        soname=name_at(tags[_DT_SONAME]) if _DT_SONAME in tags else None,
        needed=tuple(name_at(value) for tag, value in entries if tag == _DT_NEEDED),
        imports=imported.keys(),  # Unlike a set, this costs the collector nothing.
        has_thread_locals=_PT_TLS in types or _STT_TLS in imported.values(),
        code=[each for each in loaded if each.flags & _PF_X],
        data=[each for each in loaded if each.flags & _PF_W],
        relocations=[
            range(general + relative_size, general + tags.get(_DT_RELASZ, 0)),
            range(for_calls, for_calls + tags.get(_DT_PLTRELSZ, 0)),
        ],
    )
