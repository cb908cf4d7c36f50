"""Time the patched calls beside gevent and OS threads, and print the worst ratio first.

A ratio is a peer's processor time over ours; see `Row`. The peers take turns at short passes, and
each one's best pass counts, since a busy machine only adds time.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

from benchmarks.calls import NO_WAIT, Family, Row, families, registry  # noqa: F401
from benchmarks.workloads.network import Hello
from tests.services import Services

_PEERS = ("vthreads", "gevent", "threads")
_PASS = 0.02  # A pass takes about this many seconds.
Times = dict[str, float]  # Seconds for one statement, by peer.


def _address(server: str, services: Services) -> str:
    if server == "http":
        http = services.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Hello))
        http.socket.listen(128)
        threading.Thread(target=http.serve_forever, daemon=True).start()
        services.callback(http.shutdown)
        return str(http.server_port)
    return services.tls.server if server == "tls" else str(getattr(services, f"{server}_port"))


def _ask(child: subprocess.Popen[str], index: int, count: int) -> float:
    print(index, count, file=child.stdin, flush=True)
    answer = child.stdout.readline()
    if not answer:
        sys.exit(f"{' '.join(child.args[-3:])} failed")
    return float(answer)


def _measure(
    name: str, rows: list[Row], services: Services, options: argparse.Namespace
) -> dict[Row, Times]:
    entry = registry[name]
    address = [_address(entry.server, services)] if entry.server else []
    results = {}
    with contextlib.ExitStack() as stack:
        children = {
            peer: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-W", "ignore", "-m", "benchmarks.calls.peer", peer, name]
                    + address,
                    cwd=Path(__file__).parents[2],
                    env={**os.environ, "GEVENT_TRACK_GREENLET_TREE": "0"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for peer in options.peers
        }
        for row in rows:
            index = entry.rows.index(row)
            times = results[row] = {peer: _ask(child, index, 2) for peer, child in children.items()}
            for _ in range(0 if options.quick else options.passes):
                for peer, child in children.items():
                    count = max(int(_PASS / times[peer] / row.threads), min(row.threads, 10))
                    times[peer] = min(times[peer], _ask(child, index, count))
    return results


def _ratio(row: Row, times: Times) -> float:
    peers = ("threads", "gevent") if row.target else ("threads",)
    return min((times[peer] for peer in peers if peer in times), default=0) / times["vthreads"]


def _print(results: dict[Row, Times], peers: list[str]) -> None:
    print(f"{'µs of processor time':40}", *(f"{peer:>9}" for peer in peers), " ratio  target")
    for row, times in sorted(results.items(), key=lambda item: _ratio(*item)):
        ratio, target = _ratio(row, times), row.target or NO_WAIT
        cells = (f"{times[peer] * 1e6:9.3f}" for peer in peers)
        print(f"{row.name:40}", *cells, f"{ratio:6.2f}  {target:6.2f}", "MISSED" * (ratio < target))


def _is_installed(entry: Family) -> bool:
    return all(map(importlib.util.find_spec, entry.packages))


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.calls", description=__doc__, epilog=f"families: {', '.join(registry)}"
    )
    parser.add_argument("words", nargs="*", help="families, or parts of rows' names (default: all)")
    parser.add_argument("--quick", action="store_true", help="one tiny pass, to check for errors")
    parser.add_argument("--passes", type=int, default=7, help="per peer (default: 7)")
    parser.add_argument("--peers", nargs="*", choices=_PEERS[1:], default=_PEERS[1:])
    options = parser.parse_args()
    absent = [] if importlib.util.find_spec("gevent") else ["gevent"]
    options.peers = ["vthreads", *(peer for peer in options.peers if peer not in absent)]
    parts = [word for word in options.words if word not in registry] if options.words else [""]
    results: dict[Row, Times] = {}
    # The servers print their logs as they end.
    with contextlib.redirect_stdout(io.StringIO()), Services() as services:
        for name, entry in registry.items():
            rows = [
                row
                for row in entry.rows
                if name in options.words or any(part in row.name for part in parts)
            ]
            if rows and _is_installed(entry):
                results |= _measure(name, rows, services, options)
            elif rows:
                print(f"Skipped {name}, which needs {', '.join(entry.packages)}", file=sys.stderr)
    if not results:
        parser.error("no row was run; --help lists the families")
    _print(results, options.peers)


if __name__ == "__main__":
    main()
