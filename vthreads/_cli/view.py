"""What `vthreads top` draws. The process's words are only ever `Text`, which is never markup."""

import os
from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from vthreads._cli.samples import Sample
from vthreads._diagnostics.stacks import Frame, site_of
from vthreads._diagnostics.text import counted, duration, fate_of, printable

_STATES = ("runnable", "blocked", "waiting", "timed_waiting")
_RATES = ("started", "steals", "preemptions", "compensations", "pins")
_COLOURS = {"pinned": "bold red", "running": "green", "idle": "dim"}
_Rows = list[tuple[str | Text, ...]]


def _line(words: str, style: str = "") -> Text:
    return Text(printable(words), style, no_wrap=True, overflow="ellipsis")


def _labelled(label: str, *parts: str) -> Text:
    line = _line(f"{label:9}{', '.join(parts)}")
    line.stylize("bold", 0, len(label))
    return line


def _place(frame: Frame | None) -> str:
    if frame is None:
        return ""
    return f"{frame.function} ({os.path.basename(frame.file)}:{frame.line})"


def _table(columns: Sequence[str], rows: _Rows, room: int) -> Table:
    """A heading that starts with `>` is that of a number. The last column takes the spare width."""
    table = Table(box=None, header_style="reverse", expand=True, pad_edge=False)
    for column in columns:
        table.add_column(
            column.lstrip(">"),
            justify="right" if column.startswith(">") else "left",
            no_wrap=True,
            ratio=1 if column is columns[-1] else None,
        )
    if len(rows) > room:
        rows = [*rows[: room - 1], (*[""] * (len(columns) - 1), f"and {len(rows) - room + 1} more")]
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _line(cell) for cell in row))
    return table


class View:
    """The later of two samples, with the rates between them, cut to the terminal's height."""

    def __init__(self, earlier: Sample, latest: Sample) -> None:
        self._earlier, self._latest = earlier, latest
        self._summary = latest.summary
        self.trouble = ""  # This says why the view is out of date, or lacks a worker.

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        heading = list(self._heading())
        if self.trouble:
            heading += Text(self.trouble, "yellow").wrap(console, options.max_width)
        yield from heading
        carriers, waits, pins = self._carriers(), self._waits(), self._pins()
        calls = self._c_calls()
        # Each table has a gap and a heading.
        room = (options.height or 1000) - len(heading) - (8 if calls else 6)
        for_calls = min(len(calls), max(room // 4, 2))
        for_carriers = min(len(carriers), max(room // 3, 2))
        for_pins = min(len(pins), max(room // 4, 2))
        for_waits = room - for_carriers - for_calls - for_pins
        call_columns = ">C CALLS", ">LONGEST", ">TOTAL", "HOW", "WHERE"
        for columns, rows, share in (
            (
                ("CARRIER", "STATE", ">CPU", ">THREADS", ">QUEUED", "RUNNING"),
                carriers,
                for_carriers,
            ),
            ((">THREADS", ">LONGEST", "WAIT", "WHERE"), waits, for_waits),
            *([(call_columns, calls, for_calls)] if calls else []),
            ((">   PINS", ">LONGEST", "WHERE"), pins, for_pins),
        ):
            yield Text()
            yield _table(columns, rows, max(share, 1))

    def _rate(self, change: float, form: str) -> str:
        elapsed = self._latest.at - self._earlier.at
        return format(max(change, 0) / elapsed, form) if elapsed else "-"

    def _heading(self) -> Iterator[Text]:
        latest, stats = self._latest, self._summary["stats"]
        before = self._earlier.summary["stats"]
        yield _line(f"vthreads top (q quits)  {self._summary['pid']}  {latest.command}", "bold")
        if latest.workers:
            yield _labelled("Workers", *map(str, latest.workers))
        yield _labelled(
            "Process",
            f"CPU {self._rate(latest.cpu - self._earlier.cpu, '.0%')}",
            f"memory {latest.memory / 2**20:,.0f} MiB",
            counted(int(stats["platform_threads"]), "platform thread"),
            f"{stats['compensating_carriers']:,} compensating",
        )
        states = ", ".join(f"{stats[s]:,} {s.removesuffix('_waiting')}" for s in _STATES)
        yield _labelled("Threads", f"{stats['threads']:,}: {states}")
        if "scheduling_delay" in stats:  # The process may run an older release.
            yield _labelled(
                "Delay",
                f"{1000 * stats['scheduling_delay']:,.1f} ms from runnable to running",
                f"{1000 * stats['max_scheduling_delay']:,.1f} ms at worst",
            )
        yield _labelled(
            "Rates/s", *(f"{self._rate(stats[n] - before[n], ',.0f')} {n}" for n in _RATES)
        )
        if cycles := self._summary["deadlocks"]:
            words = f"{counted(len(cycles), 'deadlock')} (see vthreads dump): "
            yield _line(words + " -> ".join([*cycles[0], cycles[0][0]]), "bold red")

    def _carriers(self) -> _Rows:
        now, before = self._latest.thread_cpu, self._earlier.thread_cpu
        rows: _Rows = []
        # Pinned ones first, since the table may be cut short.
        for carrier in sorted(self._summary["carriers"], key=lambda c: c["state"] != "pinned"):
            native_id, name = carrier["native_id"], carrier["thread_name"]
            known = native_id in now and native_id in before
            rows.append(
                (
                    carrier["name"],
                    _line(carrier["state"], _COLOURS[carrier["state"]]),
                    self._rate(now[native_id] - before[native_id], ".0%") if known else "-",
                    f"{carrier['threads']:,}",
                    f"{carrier['queued']:,}",
                    "" if name is None else f"{name} for {duration(carrier['seconds'] or 0)}",
                )
            )
        return rows

    def _waits(self) -> _Rows:
        return [
            (
                f"{'~' if wait['estimated'] else ''}{wait['threads']:,.0f}",
                duration(wait["longest"]),
                wait["kind"],
                _place(Frame(*wait["site"]) if wait["site"] else None),
            )
            for wait in self._summary["waits"]
        ]

    def _c_calls(self) -> _Rows:
        return [
            (
                f"{row['count']:,}",
                duration(row["longest"]),
                duration(row["seconds"]),
                fate_of(row["stalled"]),
                _place(Frame(**row["site"])),
            )
            for row in self._summary["c_calls"]
        ]

    def _pins(self) -> _Rows:
        return [
            (
                f"{pin['count']:,}",
                duration(pin["longest"]),
                _place(site_of(tuple(Frame(**frame) for frame in pin["stack"]))),
            )
            for pin in self._summary["pins"]
        ]
