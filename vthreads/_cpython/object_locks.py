"""Free-threaded Python only: the objects' own locks that a fork leaves locked.

A contended lock is handed to a thread that waits for it, even while the world is stopped for a
fork. In the child that thread is gone. CPython resets its own locks, but not those of objects, and
all threads contend for the runtime's tables. New threads also lock the code that they first run.
"""

import gc
import sys
from collections import deque
from types import CodeType, FunctionType

from vthreads._cpython import capi

_MUTEX = 10  # This byte of an object is its lock.
_CONTAINERS = (dict, list, set, deque)


def _unlock(container: object) -> None:
    if (mutex := capi.memory(id(container) + _MUTEX, 1))[0]:
        mutex[0] = 0


def _unlock_code(code: CodeType) -> None:
    _unlock(code)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            _unlock_code(constant)


def _unlock_function(function: object) -> None:
    while type(function) is FunctionType:
        _unlock_code(function.__code__)
        function = getattr(function, "__wrapped__", None)


def unlock_runtimes_tables() -> None:
    """In a new child: unlock what the runtime's modules hold, directly or through its objects."""
    names = [name for name in sys.modules.copy() if name.startswith(("vthreads.", "threading"))]
    namespaces = [getattr(sys.modules[name], "__dict__", {}) for name in names]
    level = namespaces + gc.get_referents(*namespaces)
    seen: set[int] = set()
    while level:
        owners: list[object] = []
        for each in level:
            kind = type(each)
            if issubclass(kind, _CONTAINERS):
                _unlock(each)
            elif kind is tuple:
                owners += filter(_is_runtimes, each)
            elif kind is FunctionType:
                _unlock_function(each)
            elif issubclass(kind, type):
                for member in vars(each).values():
                    _unlock_function(member)
            elif _is_runtimes(each):
                owners.append(each)
        new = {id(each): each for each in owners if id(each) not in seen}
        seen.update(new)
        for each in new.values():
            _unlock(each)
        level = gc.get_referents(*new.values())


def _is_runtimes(each: object) -> bool:
    module = vars(type(each)).get("__module__")
    return type(module) is str and module.startswith("vthreads._")
