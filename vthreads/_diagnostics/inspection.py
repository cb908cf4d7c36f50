"""Keeps the inspection socket in step with the `inspect` setting, and with fork and exit."""

import sys

from vthreads import _config
from vthreads._core import atomic, lifecycle, notices
from vthreads._diagnostics import pause
from vthreads._diagnostics.server import Server
from vthreads._os import unpatched
from vthreads._os.unpatched import os

_mutex = unpatched.Mutex()  # guards all that follows; the server's thread never takes it
_server: Server | None = None
_forking = 0  # forks in progress, during which the server's thread is stopped


@atomic
def follow_setting() -> None:
    with _mutex:
        if not _config.setting("inspect"):
            _close()
        elif _server is None or not _server.listener.is_sound():
            _close()
            _open()


def _open() -> None:
    global _server
    lifecycle.watch_process()
    try:
        _server = Server()
    except OSError as error:
        _warn(error)
    _start()


def _start() -> None:
    if _server is not None and not _forking:
        try:
            _server.start()
        except RuntimeError as error:
            _close()
            _warn(error)


def _warn(error: Exception) -> None:
    """The program matters more than looking inside it, so it goes on."""
    notices.once(
        ("inspect", os.getpid()),
        f"vthreads could not open its inspection socket, so `vthreads dump` and `vthreads top`"
        f" will not reach this process: {error}",
    )


@atomic
def _close() -> None:
    global _server
    with _mutex:
        server, _server = _server, None
        if server is not None:
            server.close()


@atomic
def _before_fork() -> None:
    """A program with one thread must still have one when it forks, or Python warns."""
    global _forking
    with _mutex:
        _forking += 1
        if _server is not None:
            _server.stop()


@atomic
def _resume() -> None:
    global _forking
    with _mutex:
        _forking = max(_forking - 1, 0)
        _start()


def _in_child() -> None:
    global _mutex, _server, _forking
    inherited = _server
    _mutex, _server, _forking = unpatched.Mutex(), None, 0
    pause.after_fork()
    if inherited is not None:
        inherited.drop_clients()
        inherited.listener.close()
        if not _about_to_exec():
            _open()


def _about_to_exec() -> bool:
    """Whether this is `subprocess` forking to run a `preexec_fn`."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_globals.get("__name__", "").startswith("vthreads."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "subprocess"


_config.listeners.append(follow_setting)
lifecycle.first_thread.add(lifecycle.Stage.TOOLS, follow_setting)
lifecycle.before_fork.add(lifecycle.Stage.TOOLS, _before_fork)
lifecycle.after_fork_in_parent.add(lifecycle.Stage.TOOLS, _resume)
lifecycle.after_fork_in_child.add(lifecycle.Stage.TOOLS, _in_child)
lifecycle.last_step.add(lifecycle.Stage.TOOLS, _close)
