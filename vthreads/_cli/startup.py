"""What `vthreads run` does in the program's process, and in those that carry the program on.

Those are the children of `multiprocessing`, and the program itself when a reloader starts it again.
"""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vthreads._adapters.late_imports import when_imported
from vthreads._cli import plan
from vthreads._config import PACKAGE
from vthreads._cpython.patching import rebind, wrap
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
    steps = {"settings": settings, "patches": patches, "profile": None}
    when_imported("subprocess", functools.partial(_patch_restarts, steps))


def _patch_restarts(steps: dict[str, Any], subprocess: ModuleType) -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_patched(process: object, args: object, *others: object, **options: Any) -> None:
        if not others and _is_restart(args):
            given = os.environ if options.get("env") is None else options["env"]
            variables = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
            options["env"] = plan.environment_for(steps, variables, variables)
        start(process, args, *others, **options)

    rebind(subprocess.Popen, "__init__", start_patched)


def _is_restart(command: object) -> bool:
    """Whether this runs the same program with the same arguments, and would find the hook."""
    if not isinstance(command, list | tuple) or not command:
        return False
    words = [os.fsdecode(word) for word in command]
    if words[0] != sys.executable or {"-E", "-I", "-S"} & {*plan.interpreter_options(words)}:
        return False
    # Werkzeug repeats the command line, and Django rebuilds it from `sys.argv`.
    name, *arguments = words[-len(sys.argv) :]
    names = {*sys.argv[:1], *sys.orig_argv[-len(sys.argv) :][:1]}
    return words[1:] == sys.orig_argv[1:] or (name in names and arguments == sys.argv[1:])
