"""`time.sleep`, `select` and `os.wait*`; and so `selectors` and `subprocess`."""

import os
import select
import time

from vthreads._cpython.patching import replace, wrap
from vthreads._io import multiplex
from vthreads._io.process import children
from vthreads._os import unpatched
from vthreads._speedups import fast_paths
from vthreads._sync import waits


def install() -> None:
    replace(time, "sleep", fast_paths.instead_of(waits.patched_sleep, "sleep"))

    replace(select, "select", multiplex.select)
    replace(unpatched.PollType, "poll", multiplex.poll)
    if hasattr(select, "epoll"):
        wrap(select.epoll, "poll", multiplex.epoll_poll)
        wrap(select.epoll, "register", multiplex.epoll_register)
        wrap(select.epoll, "modify", multiplex.epoll_register)
        wrap(select.epoll, "close", multiplex.closing)
    if hasattr(select, "kqueue"):
        wrap(select.kqueue, "control", multiplex.kqueue_control)
        wrap(select.kqueue, "close", multiplex.closing)

    replace(os, "waitpid", children.waitpid)
    for name in ("wait", "wait3", "wait4", "waitid"):
        wrap(os, name, getattr(children, name))
