"""Wake-up descriptors, or bells, which end a platform thread's wait for descriptors early.

Threads share each bell in groups: waiting for a socket must not take a second
descriptor. Ringing it wakes the whole group, and is rare, as only an interrupt or a `close` does.
A bell that has rung stays readable, so that none of them can miss it, and is replaced.
"""

import contextlib
import weakref

from vthreads._core import lifecycle
from vthreads._os.poller import Bell

_SIZE = 32

_groups: weakref.WeakSet["Group"] = weakref.WeakSet()
_latest: list[weakref.ref["Group"]] = []  # It has the group that is being filled, if there is one.


class Group:
    """Its bell closes with the last reference to it. Any thread may use it, inside a section."""

    def __init__(self) -> None:
        self._bell: Bell | None = None
        self.members = 0

    def bell(self) -> Bell:
        bell = self._bell
        if bell is None:
            bell = self._bell = Bell()
        return bell

    def ring(self, bell: Bell) -> None:
        """The next bell is made at once, or it could get the number that is about to be closed."""
        if self._bell is bell:
            self._bell = None
            with contextlib.suppress(OSError):
                self._bell = Bell()
        bell.ring()


def join_group() -> Group:
    group = _latest[0]() if _latest else None
    if group is None or group.members >= _SIZE:
        _groups.add(group := Group())
        _latest[:] = [weakref.ref(group)]
    group.members += 1
    return group


def _after_fork() -> None:
    for group in list(_groups):
        group._bell = None


lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, _after_fork)
