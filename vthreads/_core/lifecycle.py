"""The events of a process's life, and the one order in which the layers respond to each.

A module adds its hooks when it is imported. Nothing is registered with the interpreter until
`watch_process` is called, because importing vthreads must change nothing.
"""

import atexit
import enum
import itertools
import sys
from collections.abc import Callable
from typing import Generic, ParamSpec

from vthreads._config import FREE_THREADED
from vthreads._cpython import exit_flag, fork_hooks, object_locks, sections
from vthreads._os.unpatched import os

P = ParamSpec("P")


class Stage(enum.IntEnum):
    """Setting up goes through these from first to last, and tearing down from last to first."""

    INTERPRETER = enum.auto()
    RUNTIME = enum.auto()
    LOCKS = enum.auto()
    IO = enum.auto()
    THREADS = enum.auto()
    TOOLS = enum.auto()


class Hooks(Generic[P]):
    def __init__(self, tears_down: bool = False) -> None:
        self._tears_down = tears_down
        self._hooks: list[tuple[Stage, Callable[P, object]]] = []

    def add(self, stage: Stage, hook: Callable[P, object]) -> None:
        hooks = [*self._hooks, (stage, hook)]
        self._hooks = sorted(hooks, key=lambda each: each[0], reverse=self._tears_down)

    def run(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for _, hook in self._hooks:
            hook(*args, **kwargs)


# The first virtual thread of this process is about to start.
first_thread: Hooks[[]] = Hooks()
# This runs on the monitor's thread, which lasts as long as the process.
monitor_start: Hooks[[]] = Hooks()
# These two run on the carrier itself, inside an atomic section.
carrier_start: Hooks[[]] = Hooks()
carrier_end: Hooks[[]] = Hooks(tears_down=True)

before_fork: Hooks[[]] = Hooks(tears_down=True)
# No hook of the program's comes between these two and the fork.
last_before_fork: Hooks[[]] = Hooks(tears_down=True)
first_after_fork_in_parent: Hooks[[]] = Hooks()
after_fork_in_parent: Hooks[[]] = Hooks()
# A child first drops what belonged to other threads. This runs before the hook of `threading`, so
# it must not start a thread or take that module's locks.
reset_in_child: Hooks[[]] = Hooks()
after_fork_in_child: Hooks[[]] = Hooks()
# The virtual thread that forked has ended in the child, which is about to exit.
forked_thread_end: Hooks[[]] = Hooks()

# It runs after every `atexit` hook.
last_step: Hooks[[]] = Hooks(tears_down=True)

_watched_pid: int | None = None
_watch_calls = itertools.count()


class _LastStep:
    """An `atexit` hook that acts when it is freed, which is only after every hook has run.

    It cannot be a hook's argument, because Python 3.14.0 to 3.14.3 never free those.
    """

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if sys._getframe().f_back is None:  # Otherwise the hooks were cleared or run by hand.
            last_step.run()


def watch_process() -> None:
    global _watched_pid
    if next(_watch_calls) == 0:
        _watched_pid = os.getpid()
        fork_hooks.register_innermost(
            _last_before_fork, first_after_fork_in_parent.run, notice_fork
        )
        os.register_at_fork(
            before=before_fork.run,
            after_in_parent=after_fork_in_parent.run,
            after_in_child=after_fork_in_child.run,
        )
        atexit.register(_LastStep())


@sections.atomic
def _last_before_fork() -> None:
    last_before_fork.run()


def is_new_child() -> bool:
    """Whether this is a forked child that still has its parent's carriers and threads on record."""
    return _watched_pid not in (None, os.getpid())


def notice_fork() -> None:
    """Reset now if this is a new child. Code that runs before our hook may come here first."""
    if is_new_child():
        _reset_child()


@sections.atomic
def _reset_child() -> None:
    global _watched_pid
    if FREE_THREADED:
        object_locks.unlock_runtimes_tables()
    _watched_pid = os.getpid()
    reset_in_child.run()


before_fork.add(Stage.INTERPRETER, sections.before_fork)
if FREE_THREADED:
    before_fork.add(Stage.RUNTIME, object_locks.before_fork)
after_fork_in_parent.add(Stage.INTERPRETER, sections.after_fork_in_parent)
reset_in_child.add(Stage.INTERPRETER, sections.after_fork_in_child)
last_step.add(Stage.INTERPRETER, exit_flag.restore)
