"""Where a thread state keeps the lazy imports that its thread is resolving, from Python 3.15.

The field holds a set, which Python makes on first use. A thread that meets a member of it again
gets `ImportCycleError`, so a virtual thread that parks in an import must take the set along.
"""

import builtins
import gc
import sys
from itertools import islice
from typing import Any

from vthreads._cpython import capi, patching

_SEARCHED = 256  # The field lies within so many words of the thread state's start.
_sys: Any = sys  # Its functions for lazy imports are unknown to older Pythons' type stubs.


def _find_word() -> int:
    """Its place depends on how Python was configured, so resolve an import and look for the set."""
    found: list[int] = []

    def look(*_: object) -> object:
        with patching.heap_thawed():
            holders = gc.get_referrers(*namespace.values())
        sets = {id(holder) for holder in holders if type(holder) is set}
        words = capi.words(capi.current_thread_state(), _SEARCHED)
        found.extend(islice((index for index, word in enumerate(words) if word in sets), 1))
        return sys

    own = {"__import__": look, "__lazy_import__": vars(builtins)["__lazy_import__"]}
    namespace: dict[str, object] = {"__name__": __name__, "__builtins__": own}
    # The program's own settings could make this import an eager one.
    mode, accepts = _sys.get_lazy_imports(), _sys.get_lazy_imports_filter()
    _sys.set_lazy_imports("normal")
    _sys.set_lazy_imports_filter(None)
    try:
        exec("lazy import _vthreads_probe\n_vthreads_probe", namespace)
    finally:
        _sys.set_lazy_imports(mode)
        _sys.set_lazy_imports_filter(accepts)
        _sys.lazy_modules.discard("_vthreads_probe")
    if not found:
        raise ImportError("this Python's thread state is not laid out as vthreads expects.")
    return found[0]


# This indexes a thread state's words. It is 0 where there is no such field.
WORD = _find_word() if sys.version_info >= (3, 15) else 0
