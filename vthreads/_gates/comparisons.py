"""Finds the functions whose addresses a library compares with something, by reading its code.

`Py_TYPE(x)->tp_iternext == my_next` is one way of asking whether an object is the library's own,
and a gate in that slot would change the answer. So such a function stays ungated. The exception is
an operator or destructor that looks for itself, since its gate opens the slot for it.

Only small libraries that were written by hand are searched, because the search would slow imports.
What Cython, pybind11, PyO3 and NumPy compare is known to hold, or to cost only time.
"""

import ctypes
import platform

from vthreads._gates import machine_code
from vthreads._os.binaries import elf
from vthreads._os.binaries.loaded import Library

_LARGEST_SEARCH = 1 << 20
_OWN_BODY = 512  # A comparison so few bytes after a function's entry is taken for its own.


def compared_in(library: Library) -> dict[int, bool]:
    """Each such address, and whether it is compared only by the function itself."""
    found: dict[int, bool] = {}
    try:
        if sum(map(len, library.code)) > _LARGEST_SEARCH or library.read().is_cython:
            return found
    except elf.ElfError:
        return found
    for span in library.code:
        search = machine_code.COMPARISONS[platform.machine()]
        for after, address in search(ctypes.string_at(span.start, len(span)), span.start):
            if address in library:
                found[address] = found.get(address, True) and 0 < after - address < _OWN_BODY
    return found
