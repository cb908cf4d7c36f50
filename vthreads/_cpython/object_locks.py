"""Free-threaded Python only: the locks that a fork leaves locked.

A contended lock is handed to a thread that waits for it, even while the world is stopped for a
fork. In the child that thread is gone. CPython resets most of its own locks, but not those of
objects, and all threads contend for the runtime's tables. New threads also lock the code that they
first run, and ending ones the interpreter's queue of memory to be freed, which is not reset either.
"""

import _thread
import builtins
import functools
import gc
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType

from vthreads._cpython import capi, interpreter

_MUTEX = 10  # This byte of an object is its lock.
_CONTAINERS = (dict, list, set, deque)
_SEARCHED = 16384  # The queue of memory to be freed lies within so many words of the interpreter.

# The compiled part replaces this. It clears the locks at these addresses in each child, before any
# of CPython's code runs.
unlock_at_fork: Callable[[bytes], object] = len


def _code_in(code: CodeType) -> Iterator[object]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _code_in(constant)


def _locked_by_running(function: object) -> Iterator[object]:
    """The interpreter locks a function's code and namespaces while it specializes that code."""
    while type(function) is FunctionType:
        yield function.__globals__
        yield from _code_in(function.__code__)
        function = getattr(function, "__wrapped__", None)


def _walk(with_tables: bool) -> Iterator[object]:
    """What the runtime's modules hold, directly or through its objects. Each is yielded before it
    is read."""
    yield vars(builtins)
    names = [name for name in sys.modules.copy() if name.startswith(("vthreads.", "threading"))]
    namespaces = [getattr(sys.modules[name], "__dict__", {}) for name in names]
    yield from namespaces
    level = gc.get_referents(*namespaces)
    seen: set[int] = set()
    while level:
        owners: list[object] = []
        for each in level:
            kind = type(each)
            if kind is FunctionType:
                yield from _locked_by_running(each)
            elif kind is _thread._local:  # CPython removes the parent's threads from its tables.
                yield from (table for table in gc.get_referents(each) if type(table) in _CONTAINERS)
            elif issubclass(kind, type):
                for member in vars(each).copy().values():
                    yield from _locked_by_running(member)
            elif with_tables and issubclass(kind, _CONTAINERS):
                yield each
            elif with_tables:
                owners += filter(_is_runtimes, each if kind is tuple else [each])
        new = {id(each): each for each in owners if id(each) not in seen}
        seen.update(new)
        yield from new.values()
        level = gc.get_referents(*new.values())


@functools.cache
def before_fork() -> None:
    """In a child, finalizers run some of the runtime's code even before its fork hooks."""
    interpreter.keep_forever(objects := list(_walk(with_tables=False)))
    locks = array("Q", [*(id(each) + _MUTEX for each in objects), *_lock_of_free_queue()])
    unlock_at_fork(locks.tobytes())


def _lock_of_free_queue() -> Iterator[int]:
    """The queue follows the field that holds `ExceptionGroup`. It has an int and then its lock."""
    words = capi.words(interpreter.ADDRESS, _SEARCHED).tolist()
    if words.count(id(ExceptionGroup)) == 1:
        yield interpreter.ADDRESS + (words.index(id(ExceptionGroup)) + 1) * capi.WORD + 4


def unlock_runtimes_tables() -> None:
    """Call it in a new child."""
    for each in _walk(with_tables=True):
        if (mutex := capi.memory(id(each) + _MUTEX, 1))[0]:
            mutex[0] = 0


def _is_runtimes(each: object) -> bool:
    module = vars(type(each)).get("__module__")
    return type(module) is str and module.startswith("vthreads._")
