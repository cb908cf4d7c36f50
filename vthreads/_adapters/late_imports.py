"""Patches that wait for their module to be imported."""

import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vthreads._cpython.imports import on_import

_patches: defaultdict[str, list[Callable[[ModuleType], object]]] = defaultdict(list)
_patched: dict[str, dict[str, Any]] = {}  # what each module held when it was last patched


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


def install() -> None:
    on_import(_on_import)
