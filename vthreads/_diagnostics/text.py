"""A dump for people: deadlocks first, then each distinct stack once, with a few of its threads."""

import heapq
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator

from vthreads._core import number_of
from vthreads._diagnostics.schema import Overview
from vthreads._diagnostics.snapshot import Record, Snapshot
from vthreads._diagnostics.stacks import Frame, Stack

_LISTED = 5  # threads of a group
_CYCLES = 5
_CYCLE_THREADS = 10
_PINS = _C_CALLS = 5
_LONGEST_TEXT = 300


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would act on."""
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}...{text[-_LONGEST_TEXT // 2 :]}"
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def fate_of(stalled: bool) -> str:
    return "stalled" if stalled else "handed off"


def render(snapshot: Snapshot, overview: Overview) -> str:
    page = _Page(snapshot, overview)
    sections = (*page.deadlocks(), page.heading(), *page.groups(), *page.pins(), *page.c_calls())
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _stack_lines(stack: Stack) -> Iterator[str]:
    for frame, run in itertools.groupby(stack):
        file, function = printable(frame.file), printable(frame.function)
        yield f'    File "{file}", line {frame.line}, in {function}'
        if repeats := len(list(run)) - 1:
            yield f"    [Previous line repeated {counted(repeats, 'more time')}]"


class _Page:
    def __init__(self, snapshot: Snapshot, overview: Overview) -> None:
        self._snapshot, self._overview = snapshot, overview
        self._records = snapshot.records
        self._mounted = {c["thread"]: c for c in overview["carriers"] if c["thread"] is not None}
        self._shown: set[int] = set()
        # The threads that a reader is looking for, which a group must not hide.
        self._notable = {
            record.wait.holder
            for record in self._records.values()
            if record.wait is not None and record.wait.kind == "lock"
        } | set(self._mounted)

    def deadlocks(self) -> Iterator[list[str]]:
        cycles = self._snapshot.deadlocks()
        for cycle in cycles[:_CYCLES]:
            lines = [f"Found a deadlock of {counted(len(cycle), 'thread')}:"]
            for ident in cycle[:_CYCLE_THREADS]:
                record = self._records[ident]
                self._shown.add(ident)
                lines += self._thread(record)
                lines += _stack_lines(self._snapshot.table.stacks[record.stack])
            if len(cycle) > _CYCLE_THREADS:
                lines.append(f"  and {len(cycle) - _CYCLE_THREADS:,} more")
            yield lines
        if len(cycles) > _CYCLES:
            yield [f"Found {counted(len(cycles) - _CYCLES, 'more deadlock')}; the JSON lists all."]

    def heading(self) -> list[str]:
        overview, stats = self._overview, self._overview["stats"]
        states = ", ".join(
            f"{stats[state]:,} {state.replace('_', ' ')}"
            for state in ("runnable", "blocked", "waiting", "timed_waiting")
            if stats[state]
        )
        carriers = ", ".join(
            f"{count} {state}"
            for state in ("pinned", "running", "idle")
            if (count := sum(carrier["state"] == state for carrier in overview["carriers"]))
        )
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(overview["time"]))
        platform = sum(not record.virtual for record in self._records.values())
        return [
            f"Process {overview['pid']} at {when}",
            counted(int(stats["threads"]), "virtual thread") + (states and f" ({states})"),
            f"{counted(platform, 'platform thread')}, {counted(int(stats['carriers']), 'carrier')}"
            + (carriers and f" ({carriers})"),
        ]

    def groups(self) -> Iterator[list[str]]:
        groups: defaultdict[tuple[int, str], list[Record]] = defaultdict(list)
        for ident, record in self._records.items():
            if ident not in self._shown:
                groups[record.stack, record.state].append(record)
        chosen = [(heapq.nsmallest(_LISTED, g, key=self._rank), len(g)) for g in groups.values()]
        chosen.sort(key=lambda pair: (pair[0][0].ident not in self._notable, -pair[1]))
        for listed, size in chosen:
            lines = [f"{counted(size, 'thread')}, {listed[0].state}:"]
            for record in listed if size <= _LISTED else listed[:3]:
                lines += self._thread(record)
            if size > _LISTED:
                lines.append(f"  and {size - 3:,} more")
            yield [*lines, *_stack_lines(self._snapshot.table.stacks[listed[0].stack])]

    def pins(self) -> Iterator[list[str]]:
        for pin in self._overview["pins"][:_PINS]:
            yield [
                f"{counted(pin['count'], 'pin')} here, the longest {duration(pin['longest'])}:",
                *_stack_lines(tuple(Frame(**frame) for frame in pin["stack"][-3:])),
            ]

    def c_calls(self) -> Iterator[list[str]]:
        lines = ["Time in long C calls:"]
        for row in self._overview["c_calls"][:_C_CALLS]:
            calls, fate = counted(row["count"], "call"), fate_of(row["stalled"])
            total, longest = duration(row["seconds"]), duration(row["longest"])
            lines.append(f"  {total} in {calls}, {fate}, the longest {longest}:")
            lines += _stack_lines((Frame(**row["site"]),))
        if lines[1:]:
            yield lines

    def _rank(self, record: Record) -> tuple[bool, float]:
        since = record.wait and record.wait.since
        return record.ident not in self._notable, since or self._snapshot.taken_at

    def _who(self, ident: int) -> str:
        record = self._records.get(ident)
        if record is None:
            return f"thread #{number_of(ident)}, which has ended"
        name = f'"{printable(record.name)}"'
        return f"{name} #{number_of(ident)}" if record.virtual else name

    def _thread(self, record: Record) -> Iterator[str]:
        where = f"on {record.carrier}" if record.carrier else "not yet started"
        line = f"  {self._who(record.ident)} ({where if record.virtual else 'platform thread'})"
        wait, carrier = record.wait, self._mounted.get(record.ident)
        if wait is not None:
            lasted = "" if wait.since is None else duration(self._snapshot.taken_at - wait.since)
            if wait.holder is None:
                what = (
                    "in " if wait.kind in ("sleep", "park", "blocking call", "C call") else "for "
                )
                what += printable(wait.on)
            elif wait.kind == "join":
                what = f"to join {self._who(wait.holder)}"
            elif wait.kind == "scope":
                what = f"for its scope's child {self._who(wait.holder)}"
            else:
                what = f"for {wait.on}, held by {self._who(wait.holder)}"
            line += " ".join(filter(None, (" has waited" if lasted else " waits", lasted, what)))
        elif carrier is not None:
            verb = "pinned its carrier" if carrier["state"] == "pinned" else "run"
            line += f" has {verb} for {duration(carrier['seconds'] or 0)}"
        yield line
        if record.scope is not None:
            yield f"   in scope {printable(record.scope.name)}"
