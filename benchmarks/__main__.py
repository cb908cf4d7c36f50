"""Run the benchmarks: peers take turns, each in a fresh process, and medians are reported."""

import argparse
import contextlib
import fnmatch
import importlib
import importlib.util
import json
import os
import pkgutil
import platform
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from benchmarks import java, report, workloads
from benchmarks.harness import CPU_TIME, PURE, Benchmark, Figures, registry

_LONGEST = 600  # seconds for one measurement
_OPTIONAL = (
    "gevent",
    "eventlet",
    "uvloop",
    "uvicorn",
    "granian",
    "filament",
    "frontrun",
    "interleave_test",
)
_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


def _installed(label: str) -> bool:
    peer = label.partition(":")[0]
    if peer == "java":
        return java.find() is not None
    # PyPI's `filament` is another project. The peer is github.com/comstud/filament, with its C.
    module = "_filament" if peer == "filament" else peer
    return peer not in _OPTIONAL or bool(importlib.util.find_spec(module))


def _family(label: str) -> str:
    return label if label == PURE else label.partition(":")[0]


def _measure(entry: Benchmark, peer: str, quick: bool) -> Figures:
    arguments = entry.name, peer, "quick" if quick else "full", "patch" if entry.patch else "plain"
    variables = {**os.environ, "GEVENT_TRACK_GREENLET_TREE": "0"}  # This is its fastest setting.
    if peer == PURE:
        variables["VTHREADS_NATIVE"] = "0"
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "-m", "benchmarks.measure", *arguments],
        cwd=Path(__file__).parent.parent,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as child:
        try:
            output, errors = child.communicate(timeout=_LONGEST)
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"no result after {_LONGEST} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        raise RuntimeError(f"exit status {child.returncode}\n{errors[-3000:]}")
    return json.loads(output.splitlines()[-1])


def _run_all(entries: list[Benchmark], options: argparse.Namespace) -> list[dict[str, Any]]:
    results = []
    plan = []
    for entry in entries:
        result = {"name": entry.name, "title": entry.title, "samples": {}, "errors": {}}
        results.append(result)
        wanted = [p for p in entry.peers if not options.peers or {p, _family(p)} & {*options.peers}]
        rounds = 1 if options.quick else min(options.rounds, entry.rounds or options.rounds)
        plan += [(entry, result, peer) for peer in filter(_installed, wanted)] * rounds
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    progress = Progress(*columns, console=Console(stderr=True), auto_refresh=False)
    bar = progress.add_task("", total=len(plan))

    def take(step: tuple[Benchmark, dict[str, Any], str]) -> None:
        entry, result, peer = step
        progress.update(bar, description=f"{entry.name} on {peer}".ljust(50), refresh=True)
        try:
            if peer not in result["errors"]:
                for figure, value in _measure(entry, peer, options.quick).items():
                    result["samples"].setdefault(figure, {}).setdefault(peer, []).append(value)
        except RuntimeError as error:
            result["errors"][peer] = str(error)
            progress.console.print(f"{entry.name} failed on {peer}: {error}", markup=False)
        progress.advance(bar)

    with progress:
        if options.quick:  # Its figures mean nothing, so two may run at once.
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(take, plan))
        else:
            for step in plan:
                take(step)
    for entry, result in zip(entries, results, strict=True):
        result["targets"] = report.judge(entry, result["samples"])
    return results


def main() -> int:
    for module in pkgutil.iter_modules(workloads.__path__):
        importlib.import_module(f"{workloads.__name__}.{module.name}")
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"benchmarks: {', '.join(registry)}"
    )
    parser.add_argument("names", nargs="*", default=["*"], help="glob patterns (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check for errors")
    parser.add_argument("--cpu-time", action="store_true", help="in place of elapsed time")
    parser.add_argument("--rounds", type=int, default=5, help="per peer (default: 5)")
    parser.add_argument("--peers", nargs="+", help="run only these")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for results")
    options = parser.parse_args()
    for pattern in options.names:
        if not fnmatch.filter(registry, pattern):
            parser.error(f"no benchmark matches {pattern!r}; --help lists them")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    entries = [
        entry
        for name, entry in registry.items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.names)
        and not (entry.free_threaded and _GIL)
    ]
    os.environ[CPU_TIME] = "1" if options.cpu_time else ""
    results = _run_all(entries, options)
    setting = {
        "python": platform.python_version() + ("" if _GIL else " free-threaded"),
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "quick": options.quick,
        "clock": "processor time" if options.cpu_time else "elapsed time",
    }
    report.write(options.out, setting, results)
    return any(result["errors"] for result in results)


if __name__ == "__main__":
    sys.exit(main())
