"""What `vthreads run` does in the program's process, and in those that `multiprocessing` starts."""

import os
from collections.abc import Callable
from typing import Any

from vthreads._adapters.late_imports import when_imported
from vthreads._config import PACKAGE
from vthreads._cpython.patching import wrap
from vthreads._patch import patch_all
from vthreads._threads.scheduler import configure

_HOME = os.path.dirname(PACKAGE.rstrip(os.sep))


class _Call:
    """A call that is made wherever this is unpickled."""

    def __init__(self, fn: Callable[..., object], *args: object) -> None:
        self._call = fn, args

    def __reduce__(self) -> Any:
        return self._call


def begin(settings: dict[str, Any], patches: dict[str, Any]) -> None:
    configure(**settings)
    patch_all(**patches)
    # A forked child is patched already. A spawned one unpickles this before it imports `__main__`,
    # and is given its parent's `sys.path` straight afterwards.
    calls = (
        _Call(exec, f"import sys; sys.path.append({_HOME!r})", {}),
        _Call(begin, settings, patches),
    )

    def with_calls(original: Callable[[str], dict[str, Any]]) -> Callable[[str], dict[str, Any]]:
        return lambda name: {**original(name), "vthreads": calls}

    when_imported(
        "multiprocessing.spawn", lambda module: wrap(module, "get_preparation_data", with_calls)
    )
