"""Sockets, FIFOs and terminals: where a blocking `read` or `write` disagrees with `poll`."""

import contextlib
import errno
import termios
from collections.abc import Callable
from stat import S_ISSOCK

from vthreads._core import Duplicate, wait_fd
from vthreads._cpython.patching import original
from vthreads._io.net.socket_call import error_of
from vthreads._io.net.socket_modes import kernel_timeout
from vthreads._io.readiness import pause_if_stuck
from vthreads._os.unpatched import monotonic, os

_get_attributes = original(termios.tcgetattr)
_LOCAL_FLAGS, _CONTROL_CHARACTERS = 3, 6  # These index a terminal's attributes.
_PTY_MASTER = os.makedev(5, 2)


class Waits:
    """The waits of one call. The caller must `end` them, or a traceback would keep a file open."""

    def __init__(self, fd: int, events: int) -> None:
        self._fd, self._events = fd, events
        self._is_socket = S_ISSOCK(os.fstat(fd).st_mode)
        self._timeout = kernel_timeout(fd, events) if self._is_socket else None
        self._duplicates: list[Duplicate] = []
        self.restart()

    def restart(self) -> None:
        """Note that some data has moved, which starts a socket's timeout again."""
        self._deadline = None if self._timeout is None else monotonic() + self._timeout
        self._has_waited = False

    def wait(self) -> int:
        """Return the descriptor to go on with. Raise `BlockingIOError` at a socket's timeout."""
        if self._is_socket and self._has_waited:
            pause_if_stuck(self._fd, self._events, self._deadline, self._fd)
        self._has_waited = True
        outcome = wait_fd(self._fd, self._events, self._deadline, self._fd)
        if isinstance(outcome, Duplicate):
            self._duplicates.append(outcome)
            self._fd = outcome.fd
        elif not outcome:
            raise error_of(errno.EAGAIN)
        return self._fd

    def end(self) -> None:
        self._duplicates.clear()


def try_fifo(fd: int, access: int, transfer: Callable[[int], int]) -> int | None:
    """Try a FIFO that `poll` says is not ready. Return None if the call would indeed wait.

    A FIFO that has never had a writer reads as empty, and a full one has room in its last page.
    Opening it again gives a non-blocking descriptor, and leaves the mode of `fd` alone.
    """
    try:
        own = os.open(f"/proc/self/fd/{fd}", access | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        return transfer(own)
    except BlockingIOError:
        return None
    finally:
        os.close(own)


def terminal_decides(fd: int, status: os.stat_result, size: int, is_ready: bool) -> bool:
    """Whether `fd` is a terminal whose read would wait though it is ready, or end though it is not.

    See "Canonical and noncanonical mode" in termios(3). A pty's master has no such settings.
    """
    if status.st_rdev == _PTY_MASTER or not os.isatty(fd):
        return False
    try:
        attributes = _get_attributes(fd)
    except termios.error:  # It has just hung up.
        return False
    least, timer = 1, 0
    if not attributes[_LOCAL_FLAGS] & termios.ICANON:
        characters = attributes[_CONTROL_CHARACTERS]
        least, timer = characters[termios.VMIN], characters[termios.VTIME]
    if is_ready:
        return least > 1 and timer > 0
    return least == 0 or size < least or _is_in_background(fd)


def _is_in_background(fd: int) -> bool:
    """A background job that reads its terminal is stopped or refused at once."""
    with contextlib.suppress(OSError):  # It may not be this process's controlling terminal.
        return os.tcgetpgrp(fd) != os.getpgrp()
    return False
