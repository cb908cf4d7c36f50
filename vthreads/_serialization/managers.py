"""Which open `with` blocks may be saved.

A library's context manager often keeps its real state elsewhere, as a transaction does in its
connection. Such an object pickles without complaint, and its copy ends a block that it never began.
"""

import collections
import contextlib
import copyreg
import functools
import importlib.metadata
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType

from vthreads._cpython.frames.call_path import NotResumableError, describe
from vthreads._cpython.frames.continuation import FrameState
from vthreads._serialization import slots

_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
# All the state of these is in the object. An exit stack's managers are checked one by one.
_HARMLESS = {
    contextlib.AbstractContextManager,
    contextlib.ExitStack,
    contextlib.closing,
    contextlib.nullcontext,
    contextlib.suppress,
}


def refuse_those_of_libraries(frames: Sequence[FrameType], states: Sequence[FrameState]) -> None:
    """The package that asks to be saved is the user's, even if it has been installed."""
    own_package = _package_of(states[-1].globals.get("__name__")) if states else ""
    for frame, state in zip(frames, states, strict=False):
        for manager in _with_those_inside(slots.managers(state)):
            kind = type(manager)
            if not _has_own_pickling(kind) and _comes_from_library(kind, own_package):
                raise NotResumableError(
                    f"a `with` block in {describe(frame)} cannot be saved (its"
                    f" {kind.__module__}.{kind.__qualname__} comes from a library, and may have"
                    " state that a copy would lack; save before or after the block)"
                )


def _with_those_inside(managers: Sequence[object]) -> Iterator[object]:
    queue, seen = collections.deque(managers), set()
    while queue:
        manager = queue.popleft()
        if id(manager) not in seen:
            seen.add(id(manager))
            yield manager
            if isinstance(manager, contextlib.ExitStack):
                callbacks = getattr(manager, "_exit_callbacks", ())
                queue.extend(getattr(callback, "__self__", None) for _, callback in callbacks)


def _has_own_pickling(kind: type) -> bool:
    return kind in copyreg.dispatch_table or any(
        _PICKLING & vars(base).keys() for base in kind.__mro__[:-1]
    )


def _comes_from_library(kind: type, own_package: str) -> bool:
    """A subclass of a library's manager counts too."""
    return any(
        "__exit__" in vars(base)
        and base not in _HARMLESS
        and _package_of(base.__module__) != own_package
        and _is_library(str(base.__module__))
        for base in kind.__mro__
    )


def _package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


@functools.lru_cache
def _is_library(module_name: str) -> bool:
    """Whether a module is in the stdlib, or was put where it is by an installer."""
    package = _package_of(module_name)
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if package in sys.stdlib_module_names or not isinstance(file, str):
        return package in sys.stdlib_module_names
    path = Path(file)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    # `pip install --target` can use any folder, which may hold the program as well.
    roots = [root for root in path.parents if path.relative_to(root).parts[0].startswith(package)]
    return any(
        f"\n{path.relative_to(root).as_posix()}," in f"\n{distribution.read_text('RECORD')}"
        for root in roots
        for distribution in importlib.metadata.distributions(path=[str(root)])
    )
