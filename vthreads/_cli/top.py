"""`vthreads top`: sample another process again and again, and show each sample."""

import argparse
import contextlib
import json
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

import psutil
from rich.console import Console
from rich.live import Live

from vthreads._cli import client
from vthreads._cli.failure import Failure
from vthreads._cli.samples import Sample, merged
from vthreads._cli.view import View

_SHARE = 0.1  # of the process's time, at most, goes on answering


def _sample(pid: int, timeout: float) -> Sample:
    process = client.find_process(pid)
    began = time.monotonic()
    summary = json.loads(client.ask(pid, "summary", timeout))
    now = time.monotonic()
    try:
        thread_cpu = {}
        with contextlib.suppress(psutil.AccessDenied):  # as macOS does
            thread_cpu = {t.id: t.user_time + t.system_time for t in process.threads()}
        return Sample(
            summary=summary,
            at=now,
            cost=now - began,
            command=" ".join(os.path.basename(word) or word for word in process.cmdline()),
            cpu=sum(process.cpu_times()[:2]),
            thread_cpu=thread_cpu,
            memory=process.memory_info().rss,
        )
    except psutil.NoSuchProcess:
        raise client.Ended(f"process {pid} has ended.") from None


def _look(
    options: argparse.Namespace, earlier: dict[int, Sample]
) -> tuple[dict[int, Sample], View]:
    """Sample the process and its workers. One that is new has no rates yet."""
    latest, failures = client.ask_family(options.pid, lambda pid: _sample(pid, options.timeout))
    before = [earlier.get(pid, sample) for pid, sample in latest.items()]
    view = View(merged(options.pid, before), merged(options.pid, list(latest.values())))
    view.trouble = " ".join(f"Left out: {failure}" for failure in failures)
    return latest, view


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """The descriptors that give single key presses: standard input, if that is a terminal."""
    if not os.isatty(0):
        yield []
        return
    modes = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, modes)


def _watch(
    options: argparse.Namespace, console: Console, latest: dict[int, Sample], view: View
) -> None:
    with _keyboard() as keys, Live(view, console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(view, refresh=True)
            pause = max(options.interval, *(sample.cost / _SHARE for sample in latest.values()))
            if select.select(keys, [], [], pause)[0] and os.read(0, 64) in (b"q", b"Q", b""):
                return
            try:
                latest, view = _look(options, latest)
            except client.Ended:
                raise
            except Failure as failure:
                view.trouble = f"Out of date: {failure}"


def main(options: argparse.Namespace) -> None:
    first, view = _look(options, {})
    console = Console(highlight=False)
    if options.once or not console.is_terminal or console.is_dumb_terminal:
        time.sleep(options.interval)
        console.print(_look(options, first)[1])
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # restore the terminal
    try:
        _watch(options, console, first, view)
    except client.Ended:
        print(f"Process {options.pid} has ended.")
