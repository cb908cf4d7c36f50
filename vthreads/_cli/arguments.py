"""The command line's grammar and help."""

import argparse
import contextlib
from collections.abc import Callable
from typing import TypeAlias

from vthreads import _config

SETTINGS: dict[str, tuple[type, str, str]] = {
    "parallelism": (int, "N", "carriers that run at once (default: 1, or one a core with no GIL)"),
    "max_carriers": (int, "N", "most carriers, with spare and compensating ones (default: 512)"),
    "max_threads": (int, "N", "most virtual threads alive at once (default: 10000000)"),
    "time_slice": (float, "SECONDS", "preempt a thread after this long; 0 never (default: 0.01)"),
}
_Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_FLAGS = {name: "--" + name.replace("_", "-") for name in SETTINGS}
_TAKE_A_VALUE = (*_FLAGS.values(), "--platform-threads", "--profile")
_FORMATS = "FILE is for speedscope, or has collapsed stacks if it ends in .txt or .folded"
_CPU = "measure running time, and not wall time"
_WORKERS = "Its children are covered too, such as the workers of a gunicorn master."
_EXAMPLES = """examples:
  vthreads run app.py --port 8000    run app.py with virtual threads
  vthreads dump 4242                 why is process 4242 stuck?
  vthreads top 4242                  what is it doing now?
  vthreads profile 4242              where does its time go?
  vthreads doctor -m app             how are its C libraries treated?"""


def _setting(name: str, kind: type) -> Callable[[str], object]:
    def convert(text: str) -> object:
        value: object = text
        with contextlib.suppress(ValueError):
            value = kind(text)
        try:
            return _config.check(name, value)
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _between(kind: type, low: float, high: float, wording: str) -> Callable[[str], object]:
    def convert(text: str) -> object:
        with contextlib.suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not {wording}")

    return convert


_PID = _between(int, 1, 2**31 - 1, "a process ID")
_SECONDS = _between(float, 0.1, 3600, "a number of seconds from 0.1 to 3600")


def _add_run(commands: _Commands) -> argparse.ArgumentParser:
    run = commands.add_parser(
        "run",
        help="run a Python program with virtual threads",
        usage="%(prog)s [options] (SCRIPT | COMMAND | -m MODULE | -c CODE) [ARGUMENT ...]",
        description="Call vthreads.patch_all(), then run a program just as python would."
        " COMMAND is an installed console script, such as uvicorn."
        " Options go before the program; all that follows it is the program's.",
        epilog="The first five options override VTHREADS_PARALLELISM, VTHREADS_MAX_CARRIERS,"
        " VTHREADS_MAX_THREADS, VTHREADS_TIME_SLICE and VTHREADS_INSPECT.",
        allow_abbrev=False,
    )
    for name, (kind, metavar, words) in SETTINGS.items():
        run.add_argument(_FLAGS[name], type=_setting(name, kind), metavar=metavar, help=words)
    for flag, words in {
        "--inspect": "open the socket that dump and top use (default: yes)",
        "--threads": "make threading.Thread start virtual threads (default: yes)",
        "--files": "patch file I/O too (default: yes)",
    }.items():
        run.add_argument(flag, action=argparse.BooleanOptionalAction, help=words)
    run.add_argument(
        "--platform-threads",
        action="append",
        metavar="GLOB",
        help="threads with a name like this stay OS threads; may be repeated",
    )
    run.add_argument("--profile", metavar="FILE", help=f"profile the whole run; {_FORMATS}")
    run.add_argument("--cpu", action="store_true", help=f"with --profile: {_CPU}")
    return run


def _add_inspector(commands: _Commands, name: str, summary: str) -> argparse.ArgumentParser:
    command = commands.add_parser(
        name,
        help=summary,
        description=f"{summary.capitalize()}. The process must be your own, and started by"
        " `vthreads run`, as a vthreads gunicorn or Celery worker, or with VTHREADS_INSPECT=1.",
    )
    command.add_argument("pid", type=_PID, metavar="PID", help="the process to look at")
    command.add_argument(
        "--timeout",
        type=_SECONDS,
        default=5.0,
        metavar="SECONDS",
        help="how long the process may take to respond (default: 5)",
    )
    return command


def _add_profile(commands: _Commands) -> None:
    profile = _add_inspector(commands, "profile", "sample where a process's threads run and wait")
    profile.add_argument(
        "--seconds", type=_SECONDS, default=10.0, metavar="N", help="for how long (default: 10)"
    )
    profile.add_argument("--cpu", action="store_true", help=_CPU)
    profile.add_argument(
        "-o", "--output", metavar="FILE", help=f"{_FORMATS} (default: vthreads-PID.speedscope.json)"
    )


def _add_doctor(doctor: argparse.ArgumentParser) -> None:
    doctor.description = "Show what vthreads can do with this Python on this machine, and why."
    doctor.add_argument(
        "-m",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this, and show how each extension that it loads is treated; may be repeated",
    )


def _program_start(words: list[str]) -> int:
    """Where `run`'s options end. argparse would go on to read, and alter, the program's own."""
    index = 1
    while index < len(words):
        word = words[index]
        if word in ("-", "--") or word.startswith(("-m", "-c")) or not word.startswith("-"):
            return index
        index += 2 if word in _TAKE_A_VALUE else 1
    return len(words)


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vthreads",
        description="Run Python programs with virtual threads, and look inside them as they run.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    run = _add_run(commands)
    dump = _add_inspector(commands, "dump", "show a process's threads, stacks and deadlocks")
    dump.epilog = _WORKERS
    dump.add_argument("--json", action="store_true", help="list every thread, as JSON")
    top = _add_inspector(commands, "top", "watch a process's threads and carriers live")
    top.epilog = _WORKERS
    top.add_argument(
        "--interval",
        type=_SECONDS,
        default=1.0,
        metavar="SECONDS",
        help="time between updates (default: 1)",
    )
    top.add_argument("--once", action="store_true", help="print one view, as when piped, and exit")
    _add_profile(commands)
    _add_doctor(commands.add_parser("doctor", help="show what is in effect here, and why"))
    if words[:1] != ["run"]:
        return parser.parse_args(words)
    start = _program_start(words)
    options = run.parse_args(words[1:start], argparse.Namespace(command="run"))
    options.program = words[start:]
    if options.program in ([], ["--"], ["-m"], ["-c"]):
        run.error("name a script, or a module after -m")
    if options.cpu and options.profile is None:
        run.error("--cpu needs --profile FILE")
    return options
