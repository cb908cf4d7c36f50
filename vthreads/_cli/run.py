"""`vthreads run`: replace this process with `python PROGRAM`, which patches itself as it starts.

Running the program from here with `runpy` would be only a likeness of `python`: our frames would be
in its tracebacks and stack levels, and `__main__`, exit codes and signals would each need copying.
So the interpreter does all of that itself, and finds our `sitecustomize` through `PYTHONPATH`.
"""

import argparse
import os
import shutil
import sys
import sysconfig
from typing import Any, NoReturn

from vthreads import _config
from vthreads._cli import plan, profile_file
from vthreads._cli.arguments import SETTINGS
from vthreads._cli.failure import Failure

_HEAD = 512  # A script names its interpreter within so many bytes, even if it does so through `sh`.


def _with_script_found(program: list[str]) -> list[str]:
    """A bare name that is no program in this folder may be that of an installed console script."""
    name = program[0]
    is_here = os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py"))
    if is_here or name.startswith("-") or os.sep in name:
        return program
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (path := shutil.which(name, path=folders)) is None:
        return program
    with open(path, "rb") as script:
        head = script.read(_HEAD)
    if not (head.startswith(b"#!") and b"python" in head):
        raise Failure(f"{path} is not a Python script; name one, or a module after -m.")
    return [path, *program[1:]]


def _given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    settings = _given(options, *SETTINGS, "inspect")
    if not os.environ.get("VTHREADS_INSPECT", "").strip():
        settings.setdefault("inspect", True)
    try:
        _config.pool_settings(options.parallelism, options.max_carriers, options.time_slice)
        _config.setting("max_threads", options.max_threads)
        _config.setting("inspect", options.inspect)
    except ValueError as error:
        raise Failure(error) from None
    return settings


def main(options: argparse.Namespace) -> NoReturn:
    if sys.flags.no_site:
        raise Failure("it needs the site module; leave out python's -S.")
    if os.pathsep in plan.HOOK:
        raise Failure(f"install vthreads in a folder with no {os.pathsep!r} in its path.")
    if options.profile is not None:
        profile_file.check(options.profile)
    flags, environment = plan.interpreter_options(sys.orig_argv), dict(os.environ)
    if sys.flags.ignore_environment:  # which would ignore the hook: get the same effect without it
        flags = [flag for flag in flags if flag not in ("-E", "-I")]
        flags += ["-s", "-P"] if sys.flags.isolated else []
        environment = {k: v for k, v in environment.items() if not k.startswith("PYTHON")}
    if sys.flags.utf8_mode:  # the C locale turns this on, and has been replaced by now
        environment["PYTHONUTF8"] = "1"
    steps = {
        "settings": _settings(options),
        "patches": _given(options, "threads", "files", "platform_threads"),
        "profile": options.profile and [os.path.abspath(options.profile), options.cpu],
    }
    command = [sys.executable, *flags, *_with_script_found(options.program)]
    os.execve(sys.executable, command, plan.environment_for(steps, environment, os.environ))
