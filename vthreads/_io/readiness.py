"""Asking whether a descriptor is ready, without waiting."""

from vthreads._os import unpatched
from vthreads._os.unpatched import select


def is_ready(fd: int, events: int) -> bool:
    """Whether a call on `fd` would return at once, if only to fail."""
    if fd < 0:
        return True
    poller = select.poll()
    poller.register(fd, events)
    return bool(unpatched.poll(poller, 0))
