"""Whether the C frames beneath the running Python code allow it to be switched out.

A switch copies the thread's C stack away, and lets another thread use the same addresses, the same
thread-locals and the same mutex owner. A C library in the middle of a callback may depend on all
three, so a thread is preempted only above CPython's own frames and stateless extensions.

The frames are found by the C++ runtime's unwinder. The walk must stop at the first of greenlet's
frames: beyond that lies the stack of another greenlet, which may have been overwritten since.
Where the stack cannot be walked, a switch is safe only while no extension could make it unsafe.
"""

import ctypes
import enum
import sys
from collections.abc import Callable

from vthreads._os.binaries import classification, elf, loaded
from vthreads._os.binaries.classification import Kind

_CONTINUE, _STOP = 0, 4  # the unwinder's `_URC_NO_REASON` and `_URC_NORMAL_STOP`
_START_FRAMES = 4  # an OS thread begins with at most so many frames of libc and the executable
_HEADROOM = 8  # levels of recursion that the unwinder's callback may need


class _Frame(enum.Enum):
    """What a return address means to the walk."""

    HARMLESS = enum.auto()  # the interpreter or a stateless extension
    SYSTEM = enum.auto()  # libc, which is harmless only where it starts the OS thread
    BASE = enum.auto()  # greenlet, where this thread's stack ends
    UNSAFE = enum.auto()
    UNKNOWN = enum.auto()  # code made at run time, which cannot be unwound


_frames: dict[int, _Frame] = {0: _Frame.SYSTEM}  # by return address; 0 ends an OS thread's stack
_passable: set[int] = set()  # the addresses that the walk goes on from
_in_system: set[int] = {0}
_last_census = (0, True)  # how many modules were imported, and whether all were harmless


def is_safe_to_switch() -> bool:
    """Call it on the thread in question. It never parks, and takes no lock of Python's."""
    if _walk is None:
        return _only_harmless_extensions()
    try:
        _descend(_HEADROOM)  # an error in the callback would let the walk run past its end
    except RecursionError:
        return False
    while True:
        addresses: list[int] = []
        _walk(addresses)
        if not addresses or addresses[-1] in _frames:
            break
        _learn(addresses[-1])
    last = _frames[addresses[-1]] if addresses else _Frame.UNKNOWN
    if last is _Frame.UNSAFE:
        return False
    if last is _Frame.BASE:
        return _in_system.isdisjoint(addresses)
    if not _in_system.isdisjoint(addresses[:-_START_FRAMES]):
        return False
    return last is _Frame.SYSTEM or _only_harmless_extensions()


def can_walk() -> bool:
    """Whether this platform has an unwinder."""
    return _walk is not None


def _descend(levels: int) -> None:
    if levels:
        _descend(levels - 1)


def _learn(address: int) -> None:
    frame = _classify(loaded.at(address - 1))  # a call may be its function's last instruction
    if frame is _Frame.SYSTEM:
        _in_system.add(address)
    if frame in (_Frame.HARMLESS, _Frame.SYSTEM):
        _passable.add(address)
    _frames[address] = frame


def _classify(library: loaded.Library | None) -> _Frame:
    if library is None:
        return _Frame.UNKNOWN
    if library.name.startswith("_greenlet."):
        return _Frame.BASE
    kind = classification.of(library).kind
    if kind is Kind.SYSTEM:
        return _Frame.SYSTEM
    if kind is Kind.INTERPRETER or (kind is Kind.STATELESS and _holds_the_gil(library)):
        return _Frame.HARMLESS
    return _Frame.UNSAFE


def _holds_the_gil(library: loaded.Library) -> bool:
    """A plain library is called through ctypes without the GIL, and may have locks of its own."""
    try:
        return library.read().calls_cpython
    except elf.ElfError:
        return True  # only an extension that is known by name is stateless without being read


def _only_harmless_extensions() -> bool:
    global _last_census
    count, harmless = _last_census
    if harmless and count != len(sys.modules):
        count = len(sys.modules)
        loaded.refresh()  # so that `named` need not wait for the linker
        paths = loaded.extension_modules().values()
        harmless = not any(classification.of(loaded.named(path)).needs_gate for path in paths)
        _last_census = count, harmless
    return harmless


_libgcc: ctypes.PyDLL


def _find_unwinder() -> Callable[[list[int]], object] | None:
    """A function that lists return addresses, as far as the first that is not passable."""
    global _libgcc  # As a global, it is known as ours and gets no gate.
    for name in ("libgcc_s.so.1", None):
        try:
            _libgcc = ctypes.PyDLL(name)
            backtrace, get_address = _libgcc._Unwind_Backtrace, _libgcc._Unwind_GetIP
            break
        except (OSError, AttributeError):
            continue
    else:
        return None
    get_address.restype, get_address.argtypes = ctypes.c_size_t, (ctypes.c_void_p,)

    def visit(context: int, addresses: list[int]) -> int:
        addresses.append(address := get_address(context))
        return _CONTINUE if address in _passable else _STOP

    callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(visit)
    return lambda addresses: backtrace(callback, ctypes.py_object(addresses))


_walk = _find_unwinder()
