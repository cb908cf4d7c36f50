"""The words of a failure: where each thread is stuck, and the lines that led there.

The carrier only takes notes. The caller's thread words them, because that reads source files.
"""

import itertools
import linecache
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from vthreads._core import Task, parked_frame
from vthreads._diagnostics.stacks import Stack, StackTable
from vthreads._diagnostics.text import counted, printable
from vthreads._diagnostics.waits import wait_of
from vthreads._simulation.schedule import SimulatedThread
from vthreads._simulation.users_code import is_users_file

_MOST_THREADS, _MOST_FRAMES, _MOST_TURNS = 20, 12, 40
_FIRST_LINES, _LAST_LINES = 3, 6  # A longer turn is shown without its middle.
_MADE_UP_NAME = re.compile(r"(Virtual)?Thread-\d+( \(.*\))?")
_ADDRESS = re.compile(r" (at )?0x[0-9a-f]+")


class Step(NamedTuple):
    """A thread has begun a line, or has been switched out in or before one."""

    thread: SimulatedThread
    code: CodeType
    line: int
    preempted: str = ""  # This is "before" or "in".


class Sighting(NamedTuple):
    thread: SimulatedThread
    doing: str
    stack: Stack


def label(thread: SimulatedThread) -> str:
    """It is the same in every run, as the names that `threading` makes up are not."""
    name, work = thread.name, thread.work
    if thread.number == 0:
        name = "main"
    elif name is None or _MADE_UP_NAME.fullmatch(name):
        name = work.co_name if isinstance(work, CodeType) else work
    elif name.startswith("ThreadPoolExecutor-"):
        name = "ThreadPoolExecutor"
    return f"thread {thread.number} ({printable(name)})"


def sight(threads: Mapping[Task, SimulatedThread], running: FrameType | None) -> list[Sighting]:
    """What each thread is doing. `running` is the frame of the one that is mounted, if any."""
    numbers = {task.ident: thread.number for task, thread in threads.items()}
    table = StackTable()
    sightings = []
    for task, thread in threads.items():
        wait = wait_of(task)
        if wait is None:
            doing = "is running"
        elif wait.kind == "sleep":
            doing = "sleeps"
        else:
            other = f"thread {numbers[wait.holder]}" if wait.holder in numbers else None
            if wait.kind == "join":
                doing = f"waits for {other or 'a thread outside'} to end"
            else:
                doing = f"waits on {printable(_ADDRESS.sub('', wait.on))}"
                if wait.holder is not None:
                    doing += f", held by {other or 'a thread that has ended or is outside'}"
        stack = table.read(parked_frame(task) or running) if task.carrier else table.target(task)
        sightings.append(Sighting(thread, doing, table.stacks[stack]))
    return sightings


def _source(file: str, line: int) -> str:
    return printable(linecache.getline(file, line).strip())


def stuck_threads(headline: str, sightings: Sequence[Sighting]) -> str:
    lines = [printable(part) for part in headline.splitlines()]
    for thread, doing, stack in sightings[:_MOST_THREADS]:
        lines += ["", f"{label(thread)} {doing}"]
        first = next((n for n, frame in enumerate(stack) if is_users_file(frame.file)), 0)
        for file, line, function in stack[first:][-_MOST_FRAMES:]:
            lines.append(f'  File "{printable(file)}", line {line}, in {printable(function)}')
            if source := _source(file, line):
                lines.append(f"    {source}")
    if len(sightings) > _MOST_THREADS:
        lines += ["", f"and {counted(len(sightings) - _MOST_THREADS, 'more thread')}"]
    return "\n".join(lines)


def _turn(steps: list[Step]) -> Iterator[str]:
    yield f"  {label(steps[0].thread)}"
    left_out = len(steps) - _FIRST_LINES - _LAST_LINES
    if left_out > 1:
        yield from map(_line, steps[:_FIRST_LINES])
        yield f"    ... {left_out:,} more lines"
        steps = steps[-_LAST_LINES:]
    yield from map(_line, steps)


def _line(step: Step) -> str:
    file = step.code.co_filename
    place = f"{printable(os.path.basename(file))}:{step.line}"
    if step.preempted:
        return f"    -- switched out {step.preempted} {place}"
    return f"    {place:<24} {_source(file, step.line)}".rstrip()


def interleaving(steps: Iterable[Step]) -> str:
    turns = [list(turn) for _, turn in itertools.groupby(steps, lambda step: step.thread)]
    lines = []
    if len(turns) > _MOST_TURNS:
        lines.append(f"  ... {counted(len(turns) - _MOST_TURNS, 'earlier turn')}")
    for turn in turns[-_MOST_TURNS:]:
        lines += _turn(turn)
    return "\n".join(lines)


def summary(error: BaseException) -> str:
    try:
        words = str(error).partition("\n")[0]
    except Exception:
        words = ""
    return printable(f"{type(error).__name__}: {words}" if words else type(error).__name__)
