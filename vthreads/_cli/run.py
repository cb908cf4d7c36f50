"""`vthreads run`: replace this process with `python PROGRAM`, which patches itself as it starts.

Running the program from here with `runpy` would be only a likeness of `python`: our frames would be
in its tracebacks and stack levels, and `__main__`, exit codes and signals would each need copying.
So the interpreter does all of that itself, and finds our `sitecustomize` through `PYTHONPATH`.
"""

import argparse
import json
import os
import re
import sys
from typing import Any, NoReturn

from vthreads import _config
from vthreads._cli import profile_file
from vthreads._cli.arguments import SETTINGS
from vthreads._cli.failure import Failure

_HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")


def _interpreter_options() -> list[str]:
    """Those that this interpreter was given, one letter each: `python -uO -m vthreads run`."""
    options: list[str] = []
    words = iter(sys.orig_argv[1:])
    for word in words:
        if word == "--check-hash-based-pycs":
            options += word, next(words)
            continue
        match = re.fullmatch(r"-(?=\w)([^cmWX]*)(.?)(.*)", word, re.DOTALL)
        if match is None:
            break
        switches, valued, value = match.groups()
        options += [f"-{letter}" for letter in switches]
        if valued in ("c", "m"):
            break
        if valued:
            options += f"-{valued}", value or next(words)
    return options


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
    if os.pathsep in _HOOK:
        raise Failure(f"install vthreads in a folder with no {os.pathsep!r} in its path.")
    if options.profile is not None:
        profile_file.check(options.profile)
    flags, environment = _interpreter_options(), dict(os.environ)
    if sys.flags.ignore_environment:  # which would ignore the hook: get the same effect without it
        flags = [flag for flag in flags if flag not in ("-E", "-I")]
        flags += ["-s", "-P"] if sys.flags.isolated else []
        environment = {k: v for k, v in environment.items() if not k.startswith("PYTHON")}
    if sys.flags.utf8_mode:  # the C locale turns this on, and has been replaced by now
        environment["PYTHONUTF8"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, (_HOOK, environment.get("PYTHONPATH")))
    )
    changed = {name for name, _ in environment.items() ^ os.environ.items()}
    environment["_VTHREADS_RUN"] = json.dumps(
        {
            "environment": {name: os.environ.get(name) for name in changed},
            "settings": _settings(options),
            "patches": _given(options, "threads", "files", "platform_threads"),
            "profile": options.profile and [os.path.abspath(options.profile), options.cpu],
        }
    )
    os.execve(sys.executable, [sys.executable, *flags, *options.program], environment)
