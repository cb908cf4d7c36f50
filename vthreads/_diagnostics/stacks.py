"""Reads other threads' stacks, without running any of the program's code or opening any file.

Equal stacks are stored once. vthreads' own frames are left out: a wait ends where it was called.
"""

import os
import queue
from types import CodeType, FrameType
from typing import NamedTuple

from vthreads._config import PACKAGE
from vthreads._core import Task, known_hosts
from vthreads._os import unpatched

_STDLIB = (os.path.dirname(os.__file__) + os.sep, "<frozen ")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # outermost first


class StackTable:
    """Numbers each distinct stack."""

    def __init__(self) -> None:
        self.stacks: list[Stack] = []
        self._numbers: dict[Stack, int] = {}
        self._by_position: dict[tuple[int, ...], int] = {}
        self._codes: list[CodeType] = []  # kept alive, since positions hold their ids

    def read(self, *innermost: FrameType | None) -> int:
        """The number of the stack that is made of these chains of frames, inner chain first."""
        # Hashing a code object and working out a line are slow, so each is done once a stack.
        frames, position = [], []
        for frame in innermost:
            while frame is not None:
                frames.append(frame)
                position.append(id(frame.f_code))
                position.append(frame.f_lasti)
                frame = frame.f_back
        key = tuple(position)
        number = self._by_position.get(key)
        if number is None:
            codes = [frame.f_code for frame in frames]
            self._codes += codes
            stack: list[Frame] = []
            for code, offset, caller in zip(codes, key[1::2], [*codes[1:], None], strict=False):
                if not code.co_filename.startswith(PACKAGE) and (
                    stack or not _is_slow_path(code, caller)
                ):
                    stack.append(Frame(code.co_filename, _line_at(code, offset), code.co_qualname))
            number = self._by_position[key] = self.number(tuple(reversed(stack)))
        return number

    def target(self, task: Task) -> int:
        """For a thread with no frame of its own: a stack that names its function."""
        target = task.kind_of_work()
        if isinstance(target, CodeType):
            frame = Frame(target.co_filename, target.co_firstlineno, target.co_qualname)
        else:
            frame = Frame("<built-in>", 0, target)
        return self.number((frame,))

    def number(self, stack: Stack) -> int:
        number = self._numbers.setdefault(stack, len(self.stacks))
        if number == len(self.stacks):
            self.stacks.append(stack)
        return number


def _is_slow_path(code: CodeType, caller: CodeType | None) -> bool:
    """A fast `Queue.get` sometimes calls the stdlib's, which must not split one wait in two."""
    return (
        caller is not None
        and code.co_filename == queue.__file__
        and caller.co_name.lstrip("_") == code.co_name
        and caller.co_filename.startswith(PACKAGE)
    )


def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def site_of(stack: Stack) -> Frame | None:
    """The frame to blame: the program's innermost, or else a library's, or else the stdlib's."""
    return min(reversed(stack), key=_distance_from_program, default=None)


def _distance_from_program(frame: Frame) -> int:
    if "-packages" + os.sep in frame.file:
        return 1
    if frame.file.startswith(_STDLIB):
        return 2
    is_console_script = os.path.basename(os.path.dirname(frame.file)) == "bin"
    return int(is_console_script and not frame.file.endswith(".py"))


def running() -> list[tuple[int, Task | None, FrameType]]:
    """Each OS thread's ident, the task on it if vthreads knows one, and its innermost frame."""
    before = {ident: host.task for ident, host in known_hosts().items()}
    found = []
    frames, hosts = unpatched.current_frames(), known_hosts()
    for ident, frame in frames.items():
        host = hosts.get(ident)
        task = None if host is None else host.task
        if task is None or not task.virtual or before.get(ident) is task:  # or it has just switched
            found.append((ident, task, frame))
    return found
