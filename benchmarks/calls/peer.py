"""One peer's process: peer.py PEER FAMILY [ADDRESS].

For each line "ROW COUNT" on its input, it prints the processor seconds that one statement took.
"""

import importlib
import os
import sys
import tempfile
import threading
import time
import timeit
import traceback

from benchmarks.calls import Row, registry
from benchmarks.harness import Run


def _seconds(row: Row, names: dict[str, object], count: int) -> float:
    timers = [timeit.Timer(row.statement, f"n = {n}", globals=names) for n in range(row.threads)]
    together = threading.Barrier(row.threads)
    readings = []  # The kernel brings a thread's share up to date when that thread asks.

    def run(timer: timeit.Timer) -> None:
        together.wait()
        readings.append(time.process_time())
        timer.inner(range(count), int)  # Unlike `timeit`, this leaves the collector on.
        readings.append(time.process_time())

    threads = [threading.Thread(target=run, args=(timer,)) for timer in timers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return (max(readings) - min(readings)) / count / row.threads


def _serve(name: str, *address: str) -> None:
    entry = registry[name]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        with entry.set_up(*address) as names:
            for line in sys.stdin:
                index, count = map(int, line.split())
                print(_seconds(entry.rows[index], names, count), flush=True)
    os._exit(0)  # A family may leave threads waiting.


def _fail(failure: threading.ExceptHookArgs) -> None:
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main(peer: str, *arguments: str) -> None:
    Run(peer, False).patch()
    importlib.import_module("benchmarks.calls.families")
    threading.excepthook = _fail
    thread = threading.Thread(target=_serve, args=arguments)
    thread.start()
    thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
