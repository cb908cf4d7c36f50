"""Several threads on one file lose and tear nothing, and what they write reaches it."""

import contextlib
import csv
import gzip
import io
import os
import time

import pytest

import vthreads
from tests.support import PATIENCE, program, quiet, results

THREADS, EACH = 6, 300
LINES = [[f"{t},{n},{'x' * (n * 7 % 400)}\n" for n in range(EACH)] for t in range(THREADS)]
ALL = sorted(line for lines in LINES for line in lines)


def write_lines(file):
    return lambda lines: [file.write(line) for line in lines]


def print_lines(file):
    return lambda lines: [
        print(line, end="", file=file, flush=len(line) % 9 == 0) for line in lines
    ]


def write_rows(file):
    writer = csv.writer(file, lineterminator="\n")
    return lambda lines: writer.writerows(line[:-1].split(",") for line in lines)


def write_bytes(file):
    return lambda lines: file.buffer.writelines(line.encode() for line in lines)


@pytest.mark.parametrize("how", [write_lines, print_lines, write_rows, write_bytes])
def test_writers_share_a_pipe_that_fills(start, how):
    read_end, write_end = os.pipe()
    with open(read_end) as incoming:
        with open(write_end, "w") as file:
            write = how(file)
            writers = [start(write, lines) for lines in LINES]
            reader = start(incoming.readlines)
            results(writers)
        assert sorted(reader.result(PATIENCE)) == ALL


def test_readers_share_a_pipe(start):
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as incoming:
        readers = [start(list, incoming) for _ in range(THREADS)]
        with open(write_end, "w") as file:
            for line in ALL:
                print(line, end="", file=file, flush=True)
        assert sorted(line.decode() for share in results(readers) for line in share) == ALL


def test_writers_share_a_gzip_file_while_they_are_preempted(tmp_path):
    class Sluggish(io.FileIO):
        def write(self, data):
            for _ in range(100_000):
                pass
            return super().write(data)

    def write(lines):
        for line in lines:
            file.write(line.encode())

    with vthreads.Scheduler(1, time_slice=0.001) as scheduler:
        start = quiet().scheduler(scheduler).start
        with (
            Sluggish(tmp_path / "data.gz", "w") as raw,
            io.BufferedWriter(gzip.GzipFile(fileobj=raw, mode="wb", compresslevel=0)) as file,
        ):
            results([start(write, lines) for lines in LINES])
    assert (
        sorted(gzip.decompress((tmp_path / "data.gz").read_bytes()).decode().splitlines(True))
        == ALL
    )


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_threads_share_the_standard_streams(unbuffered):
    def main():
        import sys
        import threading

        import vthreads

        vthreads.patch_all()

        def talk(name):
            for number in range(400):
                print(f"{name} {number} {'x' * 300}\n", end="")
                sys.stderr.write(f"{name} {number} {'x' * 300}\n")

        for name in range(6):
            threading.Thread(target=talk, args=(name,)).start()

    done = program(main, PYTHONUNBUFFERED=unbuffered, VTHREADS_PARALLELISM=2)
    expected = sorted(f"{name} {n} {'x' * 300}" for name in range(6) for n in range(400))
    assert sorted(done.stdout.splitlines()) == expected
    assert sorted(done.stderr.splitlines()) == expected


def test_data_is_flushed_when_a_file_is_dropped_and_at_exit(tmp_path):
    def main():
        import gc
        import os
        import sys
        import threading
        from pathlib import Path

        import vthreads

        os.chdir(sys.argv[1])
        early = open("early", "w")  # noqa: SIM115
        vthreads.patch_all()
        kept = []

        def write():
            early.write("early")
            open("dropped", "w").write("dropped")  # noqa: SIM115
            assert Path("dropped").read_text() == "dropped"
            cycle = [open("cycle", "wb", buffering=0)]  # noqa: SIM115
            cycle.append(cycle)
            cycle[0].write(b"cycle")
            del cycle
            gc.collect()
            kept.append(open("kept", "w"))  # noqa: SIM115
            kept[0].write("kept")
            print("no newline", end="")

        vthreads.run(write)
        read_end, _ = os.pipe()
        threading.Thread(target=open(read_end).read, daemon=True).start()  # noqa: SIM115

    assert program(main, tmp_path).stdout == "no newline"
    names = ["cycle", "dropped", "early", "kept"]
    assert [(tmp_path / name).read_text() for name in names] == names


def test_a_thread_that_is_handed_the_guard_can_reenter_it(alone):
    """`close` calls `flush`. A waiter that keeps losing gets the guard by a hand-over."""

    class Slow(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            time.sleep(0.002)
            return len(data)

    def write_until_closed():
        closer = alone(file.close)
        with contextlib.suppress(ValueError):
            while True:
                file.write(b"xx")
        return closer

    file = io.BufferedWriter(Slow(), 1)
    alone(write_until_closed).result(PATIENCE).result(PATIENCE)


def test_true_reentry_is_still_refused(alone):
    class Reentrant(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            return file.read(1)

    file = io.BufferedReader(Reentrant())
    with pytest.raises(RuntimeError, match="reentrant call"):
        alone(file.readline).result(PATIENCE)
