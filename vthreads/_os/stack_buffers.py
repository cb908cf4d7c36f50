"""Buffers that lie on the calling OS thread's C stack.

A C extension may lend one to Python code, as to a file's `readinto`. Once the virtual thread parks,
greenlet moves its C stack away and other threads use those addresses. So a call that goes on
meanwhile, on another OS thread, must be given a copy.
"""

import ctypes
import mmap
import operator
from types import FunctionType, NoneType

from vthreads._cpython import buffers
from vthreads._cpython.objects import id_of

_MOST_VECTORS = 1024  # `readv` and its kin take no more buffers than this.
_Attributes = ctypes.c_size_t * 16  # This has room for any system's `pthread_attr_t`.
# These classes keep nothing on the stack. They go by id, since a metaclass may refuse a hash.
_PLAIN = frozenset(map(id, (bytes, bytearray, mmap.mmap, int, str, FunctionType, NoneType)))

_libc = ctypes.PyDLL(None)
_libc.pthread_self.restype = ctypes.c_size_t


def _own_stack() -> range:
    """The addresses of this OS thread's stack."""
    thread = ctypes.c_size_t(_libc.pthread_self())
    if hasattr(_libc, "pthread_get_stackaddr_np"):  # macOS gives the upper end.
        _libc.pthread_get_stackaddr_np.restype = ctypes.c_size_t
        _libc.pthread_get_stacksize_np.restype = ctypes.c_size_t
        top = _libc.pthread_get_stackaddr_np(thread)
        return range(top - _libc.pthread_get_stacksize_np(thread), top)
    attributes, start, size = _Attributes(), ctypes.c_size_t(), ctypes.c_size_t()
    if hasattr(_libc, "pthread_getattr_np"):
        failed = _libc.pthread_getattr_np(thread, attributes)
    else:
        failed = _libc.pthread_attr_init(attributes) or _libc.pthread_attr_get_np(
            thread, attributes
        )
    if failed:
        raise MemoryError
    _libc.pthread_attr_getstack(attributes, ctypes.byref(start), ctypes.byref(size))
    _libc.pthread_attr_destroy(attributes)
    return range(start.value, start.value + size.value)


def _is_on_the_stack(value: object) -> bool:
    if id_of(type(value)) in _PLAIN or not buffers.is_exported_in_c(value):
        return False
    try:
        if type(value) is memoryview and value.obj is not None and id_of(type(value.obj)) in _PLAIN:
            return False
        with buffers.held(value, writable=False) as (address, _):
            return address in _own_stack()
    except (TypeError, ValueError, BufferError):
        return False  # The call itself will say what is wrong with it.


class Copies:
    """A call's arguments, with a copy on the heap in place of each buffer that is on the stack."""

    __slots__ = ("_pairs", "args", "kwargs")

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._pairs: list[tuple[memoryview, bytearray]] = []
        self.args = tuple(map(self._in_place_of, args))
        self.kwargs = kwargs and {name: self._in_place_of(each) for name, each in kwargs.items()}

    def _in_place_of(self, value: object) -> object:
        if (type(value) is tuple or type(value) is list) and len(value) <= _MOST_VECTORS:
            copies = list(map(self._copy_if_needed, value))
            is_same = all(map(operator.is_, copies, value))
            return value if is_same else type(value)(copies)
        return self._copy_if_needed(value)

    def _copy_if_needed(self, value: object) -> object:
        if not _is_on_the_stack(value):
            return value
        view = buffers.view_of(value).cast("B")  # type: ignore[arg-type]
        if view.readonly:
            return memoryview(bytes(view))
        self._pairs.append((view, copy := bytearray(view)))
        return memoryview(copy)

    def write_back(self) -> None:
        """Call this once the thread has its stack again."""
        for view, copy in self._pairs:
            view[:] = copy
            view.release()
