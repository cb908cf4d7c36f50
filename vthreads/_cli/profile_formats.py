"""A profile as it adds up, and its three forms: speedscope's, collapsed stacks, and a summary."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from vthreads._diagnostics.profiling import Batch
from vthreads._diagnostics.stacks import Frame, Stack, site_of
from vthreads._diagnostics.text import counted, duration, printable

K = TypeVar("K")

_COLLAPSED_SUFFIXES = (".txt", ".folded", ".collapsed")
_TOP_SITES = 10
_OURS = Frame("<vthreads>", 0, "runtime")  # It stands for a stack with no frame of the program's.


def _totals(times: Iterable[tuple[K, float]]) -> list[tuple[K, float]]:
    """The sum for each key, largest first."""
    totals: defaultdict[K, float] = defaultdict(float)
    for key, seconds in times:
        totals[key] += seconds
    return sorted(totals.items(), key=lambda item: -item[1])


class Profile:
    def __init__(self, name: str, cpu: bool) -> None:
        self.samples = 0
        self.elapsed = 0.0
        self._name = name
        self._measure = "running time" if cpu else "wall time"
        self._frames: list[Frame] = []
        self._stacks: list[list[int]] = []
        self._seconds: defaultdict[tuple[int, str], float] = defaultdict(float)

    def add(self, batch: Batch) -> None:
        self._frames += (Frame(*frame) for frame in batch["frames"])
        self._stacks += batch["stacks"]
        for stack, state, seconds in batch["times"]:
            self._seconds[stack, state] += seconds
        self.samples += batch["samples"]
        self.elapsed += batch["elapsed"]

    def for_file(self, path: str) -> str:
        """In the format that the file's name asks for."""
        return self._collapsed() if path.endswith(_COLLAPSED_SUFFIXES) else self._speedscope()

    def _states(self) -> list[tuple[str, float]]:
        return _totals((state, seconds) for (_, state), seconds in self._seconds.items())

    def _stack(self, number: int) -> Stack:
        return tuple(self._frames[frame] for frame in self._stacks[number])

    def _speedscope(self) -> str:
        """One profile of everything, and one for each state if there are several."""
        states = [state for state, _ in self._states()]
        leaves = {state: len(self._frames) + n for n, state in enumerate(states)}
        frames: list[dict[str, object]] = [
            {"name": frame.function, "file": frame.file, "line": frame.line}
            for frame in self._frames
        ]
        frames += ({"name": f"[{state}]"} for state in states)

        def profile(name: str, wanted: list[str]) -> dict[str, object]:
            times = {key: seconds for key, seconds in self._seconds.items() if key[1] in wanted}
            return {
                "type": "sampled",
                "name": name,
                "unit": "seconds",
                "startValue": 0,
                "endValue": sum(times.values()),
                "samples": [[*self._stacks[stack], leaves[state]] for stack, state in times],
                "weights": list(times.values()),
            }

        by_state = [profile(state, [state]) for state in states] if len(states) > 1 else []
        document = {
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "name": self._name,
            "exporter": "vthreads",
            "shared": {"frames": frames},
            "profiles": [profile(self._measure, states), *by_state],
        }
        return json.dumps(document) + "\n"

    def _collapsed(self) -> str:
        """A line for each stack and state, with its milliseconds. A semicolon ends a frame."""
        names = [
            printable(f"{frame.function} ({frame.file}:{frame.line})").replace(";", r"\x3b")
            for frame in self._frames
        ]
        return "".join(
            "".join(f"{names[frame]};" for frame in self._stacks[stack])
            + f"[{state}] {max(round(seconds * 1000), 1)}\n"
            for (stack, state), seconds in self._seconds.items()
        )

    def summary(self, path: str) -> str:
        return "".join(f"{line}\n" for line in self._summary_lines(path))

    def _summary_lines(self, path: str) -> Iterator[str]:
        yield (
            f"Wrote {printable(path)}: {self._measure},"
            f" {counted(self.samples, 'sample')} in {duration(self.elapsed)}"
        )
        total = sum(self._seconds.values())
        if not total:
            yield "No thread was seen to run."
            return
        yield ", ".join(f"{state} {seconds / total:.1%}" for state, seconds in self._states())
        yield ""
        yield " SHARE     SECONDS  STATE          WHERE"
        sites = _totals(
            ((site_of(self._stack(stack)), state), seconds)
            for (stack, state), seconds in self._seconds.items()
        )
        for (site, state), seconds in sites[:_TOP_SITES]:
            site = site or _OURS
            where = f"{site.function} ({os.path.basename(site.file)}:{site.line})"
            yield f"{seconds / total:6.1%}  {seconds:10,.2f}  {state:13}  {printable(where)}"
