"""`patch_all`. Each module here has an `install` that patches one area of the stdlib."""

from collections.abc import Iterable
from typing import Any

from vthreads import _config
from vthreads._adapters import known_calls, late_imports, pools
from vthreads._core import allow_while_holding_locks, atomic
from vthreads._cpython import patching
from vthreads._diagnostics import other_profilers
from vthreads._gates import foreign_functions, gating, kernel_state
from vthreads._os import unpatched
from vthreads._patch import files as files_area
from vthreads._patch import (
    imports,
    introspection,
    locks,
    network,
    primitives,
    rivals,
    simple_queue,
    waiting,
)
from vthreads._patch import threads as threads_area
from vthreads._speedups import fast_paths
from vthreads._threads import process

_mutex = unpatched.Mutex()
_chosen: dict[str, Any] = {}
_DEFAULT: Any = object()


def is_patched() -> bool:
    """Whether `patch_all` has been called."""
    return bool(_chosen)


def _patterns(platform_threads: Iterable[str]) -> tuple[str, ...]:
    patterns = (platform_threads,) if isinstance(platform_threads, str) else platform_threads
    if isinstance(patterns, Iterable):
        patterns = tuple(patterns)
        if all(isinstance(pattern, str) for pattern in patterns):
            return patterns
    raise TypeError(f"platform_threads is {platform_threads!r}; give a list of glob patterns.")


def patch_all(
    *, threads: bool = _DEFAULT, files: bool = _DEFAULT, platform_threads: Iterable[str] = _DEFAULT
) -> None:
    """Make the stdlib's blocking calls park virtual threads. It works early or late.

    With `threads` (the default), `threading.Thread` starts virtual threads, except those whose
    names match a glob in `platform_threads`. With `files` (the default), file I/O is patched too.
    """
    given: dict[str, Any] = {}
    for name, value in (("threads", threads), ("files", files)):
        if value is not _DEFAULT:
            if not isinstance(value, bool):
                raise TypeError(f"{name} is {value!r}; set it to True or False.")
            given[name] = value
    if platform_threads is not _DEFAULT:
        given["platform_threads"] = _patterns(platform_threads)
    _patch_once(given)


@atomic
def _patch_once(given: dict[str, Any]) -> None:
    with _mutex:
        if not _chosen:
            _install({"threads": True, "files": True, "platform_threads": (), **given})
        for name, value in given.items():
            if value != _chosen[name]:
                raise RuntimeError(
                    f"patch_all() has been called with {name}={_chosen[name]!r},"
                    f" and cannot change that to {value!r}."
                )


def _install(choices: dict[str, Any]) -> None:
    # Report a bad setting now, not when the first thread starts.
    _config.pool_settings()
    _config.setting("max_threads")
    _config.setting("inspect")
    _config.setting("native")
    _config.setting("max_shadows")
    rivals.refuse_if_patched()
    process.install()
    fast_paths.install()
    primitives.install()
    locks.install()
    simple_queue.install()
    threads_area.install(choices["threads"], choices["platform_threads"])
    introspection.install()
    waiting.install()
    network.install()
    files_area.install(choices["files"])
    known_calls.install(choices["files"])
    for name, adapt in pools.ADAPTERS.items():
        late_imports.when_imported(name, adapt)
    other_profilers.install()
    rivals.install()
    late_imports.install()
    imports.install()
    kernel_state.install()
    gating.install()
    foreign_functions.install()
    patching.redirect_bound_methods()
    allow_while_holding_locks()
    _chosen.update(choices)
    for listener in _config.listeners:
        listener()
