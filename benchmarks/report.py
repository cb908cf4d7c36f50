"""Results as verdicts, a table, JSON and a chart."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks import chart
from benchmarks.harness import Above, Below, Benchmark

Samples = dict[str, dict[str, list[float]]]  # by figure, then by peer
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"


def judge(entry: Benchmark, samples: Samples) -> list[dict[str, Any]]:
    """A verdict for each target whose peers were measured."""
    verdicts = []
    for target in entry.targets:
        figure = target.figure or next(iter(samples), "")
        medians = {peer: median(values) for peer, values in samples.get(figure, {}).items()}
        subject = getattr(target, "ours", None)
        ours = medians.get(subject or entry.peers[0])
        if ours is None or getattr(target, "python", None) not in (None, _PYTHON):
            continue
        if isinstance(target, Above):
            text, met = f"≥ {target.limit:g}", ours >= target.limit
        elif isinstance(target, Below):
            text, met = f"≤ {target.limit:g}", ours <= target.limit
        elif target.peer in medians:
            times = chart.times_better(figure, ours, medians[target.peer])
            text, met = f"{times:.2f}× {target.peer} (≥ {target.times:.3g})", times >= target.times
        else:
            continue
        text = text if subject is None else f"{subject} {text}"
        verdicts.append({"figure": figure, "text": text, "met": met})
    return verdicts


def _cell(peer: str, values: list[float]) -> str:
    middle = median(values)
    spread = f" ±{50 * (max(values) - min(values)) / middle:.0f}%" if middle and values[1:] else ""
    return f"{peer} {chart.number(middle)}{spread}"


def _rows(results: list[dict[str, Any]]) -> list[tuple[str, str, list[str], list[str]]]:
    rows = []
    for result in results:
        failures = [f"{peer} failed" for peer in result["errors"]]
        for figure, by_peer in (result["samples"] or {"": {}}).items():
            cells = [_cell(peer, values) for peer, values in by_peer.items()]
            verdicts = [
                f"{'met' if verdict['met'] else 'MISSED'}: {verdict['text']}"
                for verdict in result["targets"]
                if verdict["figure"] == figure
            ]
            rows.append((result["title"], figure, cells + failures, verdicts))
    return rows


def write(folder: Path, setting: dict[str, Any], results: list[dict[str, Any]]) -> None:
    heads = "Work", "Unit", "Median ± half the range", "Target"
    caption = f"Python {setting['python']}, {setting['machine']}, {setting['clock']}"
    if setting["quick"]:
        caption += " (quick mode: the figures mean nothing)"
    table = Table(*heads, title=caption, show_lines=True)
    lines = [f"| {' | '.join(heads)} |", "|---|---|---|---|"]
    for title, figure, cells, verdicts in _rows(results):
        table.add_row(title, figure, "\n".join(cells), "\n".join(verdicts))
        lines.append(f"| {title} | {figure} | {'<br>'.join(cells)} | {'<br>'.join(verdicts)} |")
    console = Console(markup=False)
    console.print(table)
    folder.mkdir(parents=True, exist_ok=True)
    document = json.dumps({**setting, "results": results}, indent=1, ensure_ascii=False)
    (folder / "results.json").write_text(document, encoding="utf-8")
    (folder / "results.md").write_text("\n".join([caption, "", *lines, ""]), encoding="utf-8")
    chart.draw(folder / "chart.png", caption, [results])
    console.print(f"Results are in {folder}")
