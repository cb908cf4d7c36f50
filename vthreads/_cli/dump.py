"""`vthreads dump`: print the dump of another process, and those of its workers."""

import argparse
import signal
import sys

from vthreads._cli import client
from vthreads._cli.failure import Failure
from vthreads._diagnostics import reports


def _as_json(pid: int, dumps: dict[int, str]) -> str:
    own = dumps.pop(pid, None) or f'{{"version": {reports.VERSION}, "pid": {pid}}}'
    return f'{own.rstrip()[:-1]}, "workers": [{", ".join(dumps.values())}]}}' if dumps else own


def _as_text(dumps: dict[int, str]) -> str:
    if len(dumps) == 1:
        return next(iter(dumps.values()))
    return "\n\n".join(f"=== Process {pid} ===\n\n{dump.rstrip()}" for pid, dump in dumps.items())


def main(options: argparse.Namespace) -> None:
    kind = "json" if options.json else "text"
    dumps, failures = client.ask_family(
        options.pid, lambda pid: client.ask(pid, kind, options.timeout)
    )
    report = _as_json(options.pid, dumps) if options.json else _as_text(dumps)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly when piped into `head`
    data = (report.removesuffix("\n") + "\n").encode(sys.stdout.encoding, "backslashreplace")
    sys.stdout.buffer.write(data)
    sys.stdout.flush()
    if failures:
        raise Failure("\n".join(map(str, failures)))
