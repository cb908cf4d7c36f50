"""`vthreads profile`: have another process sample itself, and write down what it finds."""

import argparse
import json
import sys
import time
from collections.abc import Iterator

from vthreads._cli import client, profile_file
from vthreads._cli.failure import Failure
from vthreads._cli.profile_formats import Profile
from vthreads._diagnostics import profiling
from vthreads._diagnostics.profiling import Batch
from vthreads._diagnostics.text import counted

_LOG_INTERVAL = 5.0  # Progress that goes to a file or a pipe gets a new line this often.


def _batches(options: argparse.Namespace) -> Iterator[Batch]:
    """These go on until they are no longer wanted, or else end in a `Failure`."""
    request = "cpu profile" if options.cpu else "wall profile"
    with client.answer(options.pid, request, options.timeout, options.seconds) as stream:
        for line in stream:
            if line == profiling.BUSY:
                raise Failure(f"process {options.pid} is already being profiled.")
            if line.endswith(b"\n"):
                yield json.loads(line)
    raise Failure(f"process {options.pid} has ended, or hung up.")


class _Progress:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._in_place = sys.stderr.isatty()
        self._due = 0.0

    def show(self, profile: Profile) -> None:
        words = (
            f"Profiling process {self._options.pid}: {profile.elapsed:.0f} of"
            f" {self._options.seconds:g} s, {counted(profile.samples, 'sample')}"
        )
        if self._in_place:
            print(f"\r{words} (Ctrl-C ends it early)\x1b[K", end="", file=sys.stderr, flush=True)
        elif time.monotonic() >= self._due:
            self._due = time.monotonic() + _LOG_INTERVAL
            print(words, file=sys.stderr)

    def clear(self) -> None:
        if self._in_place:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _collect(options: argparse.Namespace, profile: Profile) -> None:
    progress = _Progress(options)
    try:
        for batch in _batches(options):
            profile.add(batch)
            progress.show(profile)
            if profile.elapsed >= options.seconds - profiling.BATCH_TIME / 2:
                return
    finally:
        progress.clear()


def main(options: argparse.Namespace) -> None:
    path = f"vthreads-{options.pid}.speedscope.json" if options.output is None else options.output
    client.find_process(options.pid)
    profile_file.check(path)
    profile = Profile(f"process {options.pid}", options.cpu)
    try:
        _collect(options, profile)
    except (Failure, KeyboardInterrupt) as reason:
        if not profile.samples:
            raise
        print(f"Stopped early: {str(reason) or 'Ctrl-C was pressed.'}", file=sys.stderr)
    profile_file.write(path, profile)
    summary = profile.summary(path)
    sys.stdout.buffer.write(summary.encode(sys.stdout.encoding, "backslashreplace"))
