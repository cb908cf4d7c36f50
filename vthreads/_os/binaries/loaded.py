"""The shared libraries in this process: where each one lies, and which others it can call.

On Linux the list comes from `/proc/self/maps`, because the dynamic linker's own list is behind a
lock that a thread inside `dlopen` may hold for long. Elsewhere `dladdr` names the library at an
address, and nothing more is known of it. Any thread may call in here: the tables are replaced
whole, and two threads that race only read the same files twice.
"""

import bisect
import ctypes
import importlib.machinery
import itertools
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType

from vthreads._os import libc
from vthreads._os.binaries import elf

_MAPS = "/proc/self/maps"
_CODE_MAPPING = re.compile(rb"\n(\w+)-(\w+) r.xp (\w+) \S+ \d+ +(/.*)")
_DELETED = " (deleted)"
_EXTENSION_SUFFIXES = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_PAGE = os.sysconf("SC_PAGE_SIZE")
_RTLD_DI_LINKMAP = 2

_namespace_of = vars(ModuleType)["__dict__"].__get__
_linker = ctypes.PyDLL(None)
_dlopen = _linker.dlopen
_dlopen.restype = ctypes.c_void_p


class Library:
    """One file of machine code. `code` holds its addresses, and is empty if they are unknown."""

    def __init__(self, path: str, code: range = range(0), offset: int = 0) -> None:
        self.path = path.removesuffix(_DELETED)
        self.directory, _, self.name = self.path.rpartition("/")
        self.code = [code] if code else []
        self._offset = offset  # in the file, of the first range of code
        self._read_as = path  # a deleted file's successor must not be read in its place
        self._elf: elf.Elf | None = None
        self._data: list[range] | None = None

    def __repr__(self) -> str:
        return f"<Library {self.path}>"

    def __contains__(self, address: int) -> bool:
        return any(address in each for each in self.code)

    def read(self) -> elf.Elf:
        """Raises `elf.ElfError`."""
        if self._elf is None:
            self._elf = elf.read(self._read_as)
        return self._elf

    def data(self) -> list[range]:
        """The addresses of its variables and relocated constants. Raises `elf.ElfError`."""
        if self._data is None:
            self._data = [self._span(each, each.size) for each in self._data_segments()]
        return self._data

    def initialised_data(self) -> list[range]:
        """The part of `data` that comes from the file, and so has all that the linker fills in."""
        return [self._span(each, each.file_size) for each in self._data_segments()]

    def tls_descriptors(self) -> list[int]:
        """The addresses of those through which it finds thread-locals. Raises `elf.ElfError`."""
        if not self._data_segments() or not self.read().has_thread_locals:
            return []
        base = self._load_address()
        tables = [ctypes.string_at(base + at.start, len(at)) for at in self.read().relocations]
        return [base + address for table in tables for address in elf.tls_descriptors_in(table)]

    def _data_segments(self) -> list[elf.Segment]:
        described = self.read()
        return described.data if self.code and described.code else []

    def _span(self, segment: elf.Segment, size: int) -> range:
        start = self._load_address() + segment.address
        return range(start, start + size)

    def _load_address(self) -> int:
        first = self.read().code[0]
        return self.code[0].start - self._offset + first.offset - first.address


_libraries: list[Library] = []  # in order of address
_unmapped: dict[str, Library] = {}  # by path: those that `_MAPS` does not show
_extensions: dict[str, Library] = {}  # by the path given to `named`; they are never unloaded
_modules_seen: set[str] = set()  # the names of those that `_libraries` is known to account for
is_told_of_imports = False  # `named` is being called for each extension, as it is loaded.


def refresh() -> list[Library]:
    """Every library that is loaded now. One that was loaded before keeps its identity."""
    global _libraries
    try:
        maps = b"\n" + libc.read_file(_MAPS)
    except OSError:
        return []
    known = {(each._read_as, each.code[0].start): each for each in _libraries}
    found: list[Library] = []
    for start, end, offset, name in _CODE_MAPPING.findall(maps):
        path, code = os.fsdecode(name), range(int(start, 16), int(end, 16))
        if not found or found[-1]._read_as != path:
            found.append(known.get((path, code.start)) or Library(path, code, int(offset, 16)))
        if code not in found[-1].code:
            found[-1].code.append(code)
    _libraries = found
    return found


def at(address: int) -> Library | None:
    """The library whose code lies at `address`. Code that was made at run time has none."""
    if (library := _nearest_below(address)) and address in library:
        return library
    if not refresh():
        return _ask_linker(address)
    library = _nearest_below(address)
    return library if library and address in library else None


def named(path: str) -> Library:
    """The library in the file at `path`. If `refresh` has not seen it, the linker is asked."""
    if path in _extensions:
        return _extensions[path]
    real = libc.real_path(path)
    library = _find(real, _libraries) or _add_from_linker(real) or _find(real, refresh())
    if library is not None and os.path.isabs(path) and path.endswith(_EXTENSION_SUFFIXES):
        _extensions[path] = library
    return library or _stray(real)


def with_every_extension() -> list[Library]:
    """As `refresh`, which it spares if every third-party extension that is imported is known."""
    if is_told_of_imports and _libraries:
        return _libraries
    modules = sys.modules.copy()
    new = {name: modules[name] for name in modules.keys() - _modules_seen}
    paths = _extensions_among(new).values()
    if not _libraries or any(p not in _extensions and "/lib-dynload/" not in p for p in paths):
        refresh()
    _modules_seen.update(new)
    return _libraries


def _find(path: str, libraries: list[Library]) -> Library | None:
    return next((each for each in libraries if each.path == path), None)


def _stray(path: str) -> Library:
    return _unmapped.setdefault(path, Library(path))


def _add_from_linker(path: str) -> Library | None:
    """Reading `_MAPS` again for each extension would add half to the time of importing pandas."""
    global _libraries
    if not _libraries or not (handle := _dlopen(os.fsencode(path), os.RTLD_LAZY | os.RTLD_NOLOAD)):
        return None
    link_map = ctypes.POINTER(ctypes.c_size_t)()  # which begins with the load address
    failed = _linker.dlinfo(ctypes.c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    bias = 0 if failed else link_map[0]
    _linker.dlclose(ctypes.c_void_p(handle))
    try:
        described = elf.read(path)
    except elf.ElfError:
        return None
    if failed or len(described.code) != 1:
        return None
    (code,) = described.code
    start, stop = bias + code.address, bias + code.address + code.size
    pages = range(start - start % _PAGE, stop + -stop % _PAGE)  # as the kernel would show it
    library = Library(path, pages, code.offset - start % _PAGE)
    library._elf = described
    known = _libraries  # Any of these that lay here has been unloaded since.
    first, last = (bisect.bisect_left(known, at, key=_start_of) for at in (pages.start, pages.stop))
    _libraries = [*known[:first], library, *known[last:]]
    return library


def _start_of(library: Library) -> int:
    return library.code[0].start


def holding_interpreter() -> Library | None:
    """libpython, or the executable if the interpreter is linked into that."""
    address = id(type)  # static data, which lies just above the code
    return _nearest_below(address) if _libraries or refresh() else _ask_linker(address)


def extension_modules() -> dict[str, str]:
    """The path of each imported extension module, by name. No code of any module is run."""
    return _extensions_among(sys.modules.copy())


def namespaces_of_c_modules() -> Iterator[dict[str, object]]:
    """A copy of that of each imported module which is built in or an extension."""
    modules = sys.modules.copy()
    for name in itertools.chain(sys.builtin_module_names, _extensions_among(modules)):
        if issubclass(type(modules.get(name)), ModuleType):
            yield _namespace_of(modules[name]).copy()


def _extensions_among(modules: dict[str, ModuleType]) -> dict[str, str]:
    paths = {
        name: _namespace_of(module).get("__file__")
        for name, module in modules.items()
        if issubclass(type(module), ModuleType)  # APSW's, for one, is of a subclass.
    }
    return {
        name: path
        for name, path in paths.items()
        if type(path) is str and path.endswith(_EXTENSION_SUFFIXES)
    }


def linked(name: str) -> Library | None:
    """The loaded library that satisfies a link to `name`."""
    name = name.rpartition("/")[2]
    stem = name.partition(".so")[0]
    # The file usually has the name of the link, or that with a longer version number.
    likely = [each for each in _libraries if each.name.startswith(stem)]
    for library in itertools.chain(likely, _afresh()):
        try:
            if name in (library.name, library.read().soname):
                return library
        except elf.ElfError:
            continue
    return None


def _afresh() -> Iterator[Library]:
    yield from refresh()


def _nearest_below(address: int) -> Library | None:
    libraries = _libraries
    index = bisect.bisect_right(libraries, address, key=_start_of)
    return libraries[index - 1] if index else None


def _ask_linker(address: int) -> Library | None:
    answer = (ctypes.c_char_p * 4)()  # a `Dl_info`, which begins with the file's name
    if not _linker.dladdr(ctypes.c_void_p(address), answer) or not answer[0]:
        return None
    return _stray(libc.real_path(os.fsdecode(answer[0])))
