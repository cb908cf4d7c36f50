"""What a `threading.local` leaves behind when it dies, before Python 3.13.

There a thread's values are found through an entry in its thread state's dictionary. The key is a
string with the local's address in it, and the value is a "dummy" that points to the thread's values
without owning them. A dying local removes its entry from every thread state, and so misses the
dictionary of a parked thread. That entry then points to freed memory, and the next local at the
same address would use it.

So a dictionary is swept whenever it goes back into a thread state. A local has a weak reference to
each of its dummies, which makes a dummy that has none the only kind to suspect.
"""

import _thread
import ctypes
import sys
from types import BuiltinFunctionType
from weakref import getweakrefcount

from vthreads._cpython import capi, raw_memory

CAN_REMAIN = sys.version_info < (3, 13)
_TYPE = capi.HEADER - capi.WORD  # These are byte offsets into an object, and into a local.
_KEY, _DUMMIES, _CALLBACK = (capi.HEADER + index * capi.WORD for index in (0, 4, 5))


def _find_dummy_type() -> type | None:
    local = _thread._local()
    dictionary = capi.object_at(capi.function("PyThreadState_GetDict", ctypes.c_void_p)())
    key = capi.object_at(capi.words(id(local) + _KEY, 1)[0])
    return type(dictionary[key])


Dummy = _find_dummy_type() if CAN_REMAIN else None


def sweep(dictionary: dict[object, object]) -> None:
    """Call it inside a section, with `dictionary` already back in the current thread state."""
    for key, value in dictionary.copy().items():
        if type(value) is Dummy and not getweakrefcount(value) and not _is_alive(str(key)):
            dictionary.pop(key, None)


def _is_alive(key: str) -> bool:
    """A collection also clears the weak references of a local that its finalizers may still use."""
    local = int(key.rpartition(".")[2], 16)
    try:
        return (
            raw_memory.word_at(local + _KEY) == id(key)
            and _type_of_field(local + _DUMMIES) == id(dict)
            and _type_of_field(local + _CALLBACK) == id(BuiltinFunctionType)
        )
    except OSError:
        return False  # Keeping the entry could lead to freed memory.


def _type_of_field(address: int) -> int | None:
    value = raw_memory.word_at(address)
    return value and raw_memory.word_at(value + _TYPE)
