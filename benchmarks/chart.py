"""One chart: how many times as fast as each peer vthreads is, on six kinds of web request.

To draw it from several runs, with the median of their ratios:

    python -m benchmarks.chart docs/benchmarks.png RUN/results.json...
"""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

_ROWS = {
    "serving.flask_waiting": "Flask, waiting 10 ms",
    "serving.flask_query": "Flask with a PostgreSQL query",
    "serving.bare": "A bare app",
    "serving.no_keep_alive": "Without keep-alive",
    "serving.tls": "Over TLS",
    "serving.large_answer": "A 1 MB answer",
}
_PEERS = {
    "gevent": ("gevent", "#d9541e"),
    "uvicorn": ("uvicorn (FastAPI in Flask's place)", "#2f6f9f"),
    "granian": ("granian", "#777777"),
}
_BAR = 0.27

Results = list[dict[str, Any]]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times_better(figure: str, ours: float, theirs: float) -> float:
    times = max(theirs, 1e-9) / max(ours, 1e-9)
    return 1 / times if figure.endswith("/s") else times


def _ratios(runs: list[Results], name: str, peer: str) -> list[float]:
    """One for each run that has both vthreads and `peer`, on the benchmark's first figure."""
    return [
        times_better(figure, median(by_peer["vthreads"]), median(by_peer[peer]))
        for results in runs
        for result in results
        for figure, by_peer in list(result["samples"].items())[:1]
        if result["name"] == name and {"vthreads", peer} <= by_peer.keys()
    ]


def draw(path: Path, caption: str, runs: list[Results]) -> None:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.add_subplot()
    for side, (peer, (label, colour)) in enumerate(_PEERS.items(), -1):
        found = {row: _ratios(runs, name, peer) for row, name in enumerate(_ROWS)}
        times = {row + side * _BAR: median(ratios) for row, ratios in found.items() if ratios}
        bars = axes.barh(list(times), list(times.values()), _BAR, color=colour, label=label)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.bar_label(bars, fmt="{:.1f}×", padding=4, bbox=backing)
    axes.axvline(1, color="#333", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(_ROWS)), _ROWS.values())
    axes.set_xticks([1], ["1× is a tie"])
    axes.set_ylim(len(_ROWS) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(title="Compared with", loc="lower right", frameon=False, alignment="left")
    axes.set_title("How many times as many requests vthreads serves", loc="left", fontweight="bold")
    axes.set_xlabel(caption, loc="right", fontsize=8, color="#555")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    documents = [json.loads(Path(name).read_text(encoding="utf-8")) for name in sys.argv[2:]]
    if len({each["python"] for each in documents}) != 1:
        sys.exit("give the chart's path, and then results.json files from one Python version")
    setting = "Python {python}, {machine}, {clock}".format_map(documents[0])
    draw(Path(sys.argv[1]), f"{setting}. Medians of runs.", [each["results"] for each in documents])
