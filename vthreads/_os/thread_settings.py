"""What Linux keeps for each thread, and a new thread inherits from the one that starts it."""

import _signal  # type: ignore[import-not-found]
import contextlib
import posix
from collections.abc import Callable
from typing import Any, NamedTuple

from vthreads._cpython.patching import original

_os: dict[str, Callable[..., Any]] = {
    name: original(function)
    for name, function in vars(posix).items()
    if name.startswith("sched_") or name.endswith("priority")
}
_set_mask = original(_signal.pthread_sigmask)


class Settings(NamedTuple):
    mask: set[int]
    affinity: set[int]
    niceness: int
    policy: tuple[int, object]  # The scheduling policy, and its parameters.


def read() -> Settings:
    """Those of the kernel thread that this runs on."""
    return Settings(
        _set_mask(_signal.SIG_BLOCK, ()),
        _os["sched_getaffinity"](0),
        _os["getpriority"](posix.PRIO_PROCESS, 0),
        (_os["sched_getscheduler"](0), _os["sched_getparam"](0)),
    )


def set_mask(mask: set[int]) -> None:
    _set_mask(_signal.SIG_SETMASK, mask)


def apply(wanted: Settings, usual: Settings) -> None:
    """Set the mask, and whatever else is unusual. The rest may have been changed from outside."""
    set_mask(wanted.mask)
    # The process may have lost a core or a privilege since the settings were read.
    with contextlib.suppress(OSError):
        if wanted.affinity != usual.affinity:
            _os["sched_setaffinity"](0, wanted.affinity)
    with contextlib.suppress(OSError):
        if wanted.niceness != usual.niceness:
            _os["setpriority"](posix.PRIO_PROCESS, 0, wanted.niceness)
    with contextlib.suppress(OSError):
        if wanted.policy != usual.policy:
            _os["sched_setscheduler"](0, *wanted.policy)
