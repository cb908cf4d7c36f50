"""The import system: its global lock, and patches that wait for their module to be imported.

Its per-module locks need nothing, since they stand on the patched `_thread`.
"""

import _imp
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vthreads._core import atomic_step, lifecycle
from vthreads._cpython.imports import on_import
from vthreads._cpython.patching import original, replace
from vthreads._sync.lock import RLock

_patches: defaultdict[str, list[Callable[[ModuleType], object]]] = defaultdict(list)
_patched: dict[str, dict[str, Any]] = {}  # what each module held when it was last patched
# The C lock belongs to an OS thread. A finder that parks with it would stop other carriers dead.
_lock = RLock()
_release_in_c, _held_in_c = original(_imp.release_lock), original(_imp.lock_held)


def when_imported(name: str, patch: Callable[[ModuleType], object]) -> None:
    """Call `patch(module)` now if the module is loaded, and whenever it is loaded afresh."""
    module = sys.modules.get(name)
    _patches[name].append(patch)
    if module is not None:
        _patched[name] = dict(vars(module))
        patch(module)


def _is_new(name: str, module: ModuleType) -> bool:
    """Some C modules give each import a copy of the same functions and types."""
    before, _patched[name] = _patched.get(name, {}), dict(vars(module))
    own = [key for key, value in before.items() if getattr(value, "__module__", None) == name]
    return not any(before[key] is vars(module).get(key) for key in own)


def _on_import(name: str) -> None:
    if name in _patches and _is_new(name, module := sys.modules[name]):
        for patch in _patches[name]:
            patch(module)


@atomic_step
def _acquire() -> None:
    if not _lock.acquire(False):
        _lock._acquire_regardless()


@atomic_step
def _release() -> None:
    try:
        _lock.release()
    except RuntimeError:
        if _lock._is_owned():
            raise
        _release_in_c()  # taken before patching, or not at all


def _after_fork() -> None:
    if not _lock._is_owned():
        _lock._at_fork_reinit()


def install() -> None:
    on_import(_on_import)
    replace(_imp, "acquire_lock", _acquire)
    replace(_imp, "release_lock", _release)
    replace(_imp, "lock_held", lambda: _lock.locked() or _held_in_c())
    lifecycle.reset_in_child.add(lifecycle.Stage.LOCKS, _after_fork)
