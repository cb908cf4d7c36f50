"""Free-threaded Python only: the locks that a fork leaves locked.

A contended lock is handed to a thread that waits for it, even while the world is stopped for a
fork. In the child that thread is gone. CPython resets most of its own locks, but not those of
objects, and all threads contend for the runtime's tables and caches. New threads also lock the code
that they first run, and ending ones the interpreter's queue of memory to be freed, which is not
reset either.
"""

import _thread
import builtins
import functools
import gc
import sys
from array import array
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType

from vthreads._cpython import capi, interpreter

_MUTEX = 10  # This byte of an object is its lock.
_Cache = type(functools.cache(len))
# The walk looks inside objects of these types. The second group may hold things that come and go.
_PARTS_OF_CODE = (CellType, property, staticmethod, classmethod)
_HOLDERS = (functools.partial, MethodType)
_SEARCHED = 16384  # The queue of memory to be freed lies within so many words of the interpreter.

# The compiled part replaces this. It clears the locks at these addresses in each child, before any
# of CPython's code runs.
unlock_at_fork: Callable[[bytes], object] = len


def _code_in(code: CodeType) -> Iterator[object]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _code_in(constant)


def _walk(with_data: bool) -> Iterator[object]:
    """What running the runtime's code locks, and `with_data`, every object that its modules hold,
    directly or through its own objects. Each is yielded before it is read."""
    yield vars(builtins)
    yield sys.modules
    names = [name for name in sys.modules.copy() if name.startswith(("vthreads.", "threading"))]
    namespaces = [getattr(sys.modules[name], "__dict__", {}) for name in names]
    yield from namespaces
    level = gc.get_referents(*namespaces)
    seen: dict[int, object] = {}
    while level:
        new = {id(each): each for each in level if id(each) not in seen}
        seen.update(new)
        level, owners, classes = [], [], []
        for each in new.values():
            kind = type(each)
            if with_data or kind in (CellType, _Cache):
                yield each
            if type(each) is FunctionType:  # These are locked while its code is specialized.
                yield each.__globals__
                yield from _code_in(each.__code__)
                level.append(getattr(each, "__wrapped__", None))
                if _is_runtimes_module(each.__globals__.get("__name__")):
                    level += each.__closure__ or ()
            elif kind in (_Cache, _thread._local):  # A child removes other threads from a local.
                yield from (table for table in gc.get_referents(each) if type(table) in (dict, set))
                if kind is _Cache:
                    level.append(getattr(each, "__wrapped__", None))
            elif kind is ModuleType:
                yield vars(each)
            elif issubclass(kind, type):
                classes.append(vars(each))
            elif kind in _PARTS_OF_CODE or (with_data and (kind in _HOLDERS or _is_runtimes(each))):
                owners.append(each)
            elif with_data and type(each) is tuple:
                level += filter(_is_runtimes, each)
        namespaces = gc.get_referents(*classes)
        yield from namespaces
        level += gc.get_referents(*owners, *namespaces)


@functools.cache
def before_fork() -> None:
    """In a child, finalizers run some of the runtime's code even before its fork hooks."""
    interpreter.keep_forever(objects := list(_walk(with_data=False)))
    locks = array("Q", [*(id(each) + _MUTEX for each in objects), *_lock_of_free_queue()])
    unlock_at_fork(locks.tobytes())


def _lock_of_free_queue() -> Iterator[int]:
    """The queue follows the field that holds `ExceptionGroup`. It has an int and then its lock."""
    words = capi.words(interpreter.ADDRESS, _SEARCHED).tolist()
    if words.count(id(ExceptionGroup)) == 1:
        yield interpreter.ADDRESS + (words.index(id(ExceptionGroup)) + 1) * capi.WORD + 4


def unlock_runtimes_tables() -> None:
    """Call it in a new child."""
    for each in _walk(with_data=True):
        if (mutex := capi.memory(id(each) + _MUTEX, 1))[0]:
            mutex[0] = 0


def _is_runtimes(each: object) -> bool:
    return _is_runtimes_module(vars(type(each)).get("__module__"))


def _is_runtimes_module(name: object) -> bool:
    return type(name) is str and name.startswith("vthreads._")
