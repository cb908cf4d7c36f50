"""Regular files: what stays on the carrier, and what is compensated."""

import functools
import io
import os
import threading
import time
import weakref

import pytest

from tests.support import PATIENCE, os_thread, results, until, until_parked
from vthreads._core import BlockingCall
from vthreads._io.files import pace
from vthreads._os import nowait, unpatched

LINES = [b"%07d %s\n" % (number, b"x" * (number % 90)) for number in range(6000)]
DATA = b"".join(LINES)


def evict(path, start=0):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(DATA)
    with open(path, "rb") as file:
        try:
            nowait.preadv(file.fileno(), [bytearray(1)], 0, nowait.NOWAIT)
        except OSError:
            pytest.skip("this file system cannot say what is cached")
    return path


@pytest.fixture
def disk_always_behind(monkeypatch):
    """A miss starts the disk, which may finish first on a busy machine. Here it never does."""
    preadv = nowait.preadv

    def miss(fd, buffers, offset, flags):
        if (os.lseek(fd, 0, os.SEEK_CUR) if offset < 0 else offset) >= miss.cached:
            raise BlockingIOError
        return preadv(fd, buffers, offset, flags)

    miss.cached = 0
    monkeypatch.setattr(nowait, "preadv", miss)
    return miss


@pytest.fixture
def slow_disk(monkeypatch):
    """Compensated calls wait for `finish`."""
    run = BlockingCall.run

    class Disk:
        busy, finish = threading.Event(), threading.Event()

    def delayed(job, *args):
        Disk.busy.set()
        Disk.finish.wait(PATIENCE)
        run(job, *args)

    monkeypatch.setattr(BlockingCall, "run", delayed)
    yield Disk
    Disk.finish.set()


def by_descriptor(read):
    def call(path):
        with open(path, "rb", buffering=0) as file:
            return read(file.fileno())

    return call


def scattered(fd):
    buffers = [bytearray(1000), bytearray(len(DATA) - 1000)]
    assert os.readv(fd, buffers) == len(DATA)
    return b"".join(buffers)


def by_line(path):
    with open(path, "rb") as file:
        return b"".join(file)


READS = {
    "bytes": lambda path: path.read_bytes(),
    "text": lambda path: path.read_text().encode(),
    "lines": by_line,
    "read": by_descriptor(lambda fd: os.read(fd, len(DATA) + 1)),
    "pread": by_descriptor(lambda fd: os.pread(fd, len(DATA), 0)),
    "readv": by_descriptor(scattered),
}


@pytest.mark.parametrize("how", READS)
def test_a_cached_read_stays_on_its_carrier(start, path, compensated, how):
    assert start(READS[how], path).result(PATIENCE) == DATA
    assert not compensated


@pytest.mark.parametrize("how", READS)
def test_a_cold_read_is_compensated(start, path, compensated, how):
    def read_was_compensated():  # eviction is only advice
        evict(path)
        assert start(READS[how], path).result(PATIENCE) == DATA
        return compensated

    until(read_was_compensated)


@pytest.mark.parametrize("how", READS)
def test_a_half_cached_file_is_read_in_full(alone, path, how):
    evict(path, 1 << 17)
    assert alone(READS[how], path).result(PATIENCE) == DATA


@pytest.mark.parametrize("how", READS)
@pytest.mark.parametrize("cached", [0, 4096, 1 << 17])
def test_a_miss_that_looks_like_the_end_truncates_nothing(alone, path, monkeypatch, how, cached):
    """Linux 5.9 and 5.10 may answer a miss with 0."""
    preadv = nowait.preadv

    def zero_on_a_miss(fd, buffers, offset, flags):
        room = cached - (os.lseek(fd, 0, os.SEEK_CUR) if offset < 0 else offset)
        return preadv(fd, [memoryview(buffers[0])[:room]], offset, flags) if room > 0 else 0

    monkeypatch.setattr(nowait, "preadv", zero_on_a_miss)
    assert alone(READS[how], path).result(PATIENCE) == DATA


def test_siblings_go_on_during_a_cold_read(alone, path, slow_disk, disk_always_behind):
    reader = alone(path.read_bytes)
    assert slow_disk.busy.wait(PATIENCE)
    assert alone(reader.is_alive).result(PATIENCE)
    slow_disk.finish.set()
    assert reader.result(PATIENCE) == DATA


@pytest.mark.parametrize("name", ["fsync", "fdatasync"])
def test_syncing_is_compensated(start, tmp_path, compensated, name):
    with open(tmp_path / "data", "wb") as file:
        start(getattr(os, name), file).result(PATIENCE)
    assert [call.__name__ for call in compensated] == [name]


def test_closing_waits_for_a_read_that_is_on_its_way(alone, path, slow_disk, disk_always_behind):
    fd = os.open(path, os.O_RDONLY)
    reader = alone(os.read, fd, 8)
    assert slow_disk.busy.wait(PATIENCE)
    closer = alone(os.close, fd)
    until_parked(closer)
    slow_disk.finish.set()
    assert results([reader, closer]) == [DATA[:8], None]


@pytest.mark.parametrize("second", ["next", "readline", "kept readline", "kept next", "read"])
def test_a_second_reader_waits_while_unguarded_reading_needs_the_disk(
    alone, path, compensated, slow_disk, disk_always_behind, second
):
    disk_always_behind.cached = 1 << 30

    def begin():
        file = open(path, "rb", buffering=4096)  # noqa: SIM115
        return file, [next(file) for _ in range(20)]

    file, lines = alone(begin).result(PATIENCE)
    with file:
        assert type(file) is not io.BufferedReader
        assert file.__class__ is io.BufferedReader
        read_more = {
            "next": lambda: next(file, None),
            "readline": lambda: file.readline(),
            "kept readline": file.readline,
            "kept next": functools.partial(next, iter(file.__next__, None), None),
            "read": lambda: file.read(0),
        }[second]
        disk_always_behind.cached = 0
        first = alone(list, file)
        assert slow_disk.busy.wait(PATIENCE)
        other = alone(read_more)
        until(lambda: other.state.name in ("BLOCKED", "WAITING", "TERMINATED"))
        slow_disk.finish.set()
        lines += [*first.result(PATIENCE), other.result(PATIENCE)]
    assert sorted(filter(None, lines)) == LINES


def test_threads_share_the_lines_of_a_half_cached_file(start, path, disk_always_behind):
    disk_always_behind.cached = len(DATA) // 2
    with open(path, "rb", buffering=4096) as file:
        lines = start(lambda: [next(file) for _ in range(20)]).result(PATIENCE)
        for share in results([start(list, file) for _ in range(5)]):
            lines += share
    assert sorted(lines) == LINES


def test_a_file_read_by_line_closes_when_it_is_dropped(alone, path):
    def read_and_drop():
        file = open(path, "rb")  # noqa: SIM115
        for _ in range(50):
            next(file)
        raw, reference = file.raw, weakref.ref(file)
        with pytest.warns(ResourceWarning):
            del file
        return raw.closed and reference() is None

    assert alone(read_and_drop).result(PATIENCE)


@pytest.mark.parametrize("size", [0, 5, 11, 5000])
def test_a_file_that_changes_size_once_open_is_read_as_it_is_now(alone, tmp_path, size):
    def read():
        path = tmp_path / "data"
        path.write_bytes(b"0123456789")
        with open(path, "rb") as file:
            path.write_bytes(DATA[:size])
            return file.read()

    assert alone(read).result(PATIENCE) == DATA[:size]


def test_metadata_calls_are_compensated_while_they_are_slow(alone, tmp_path):
    class Probe:
        delay = 0.0

        def __fspath__(self):
            self.thread = os_thread()
            unpatched.sleep(self.delay)
            return str(tmp_path)

        def stat_is_compensated(self):
            os.stat(self)
            return self.thread != os_thread()

    def run():
        probe = Probe()
        until(lambda: not probe.stat_is_compensated())
        pace.metadata.owed = 0
        probe.delay = 0.01
        assert not probe.stat_is_compensated()
        assert probe.stat_is_compensated()
        probe.delay = 0.0
        assert any(not probe.stat_is_compensated() for _ in range(5000))

    alone(run).result(PATIENCE)


def test_a_slow_device_has_its_opens_and_writes_compensated(start, tmp_path, compensated):
    def write():
        with open(tmp_path / "data", "wb", buffering=0) as file:
            opens = len(compensated)
            file.write(b"a")
            os.write(file.fileno(), b"b")
            os.pwrite(file.fileno(), b"c", 2)
            file.write(b"")
        return opens, len(compensated) - opens

    assert start(write).result(PATIENCE) == (0, 0)
    pace.metadata.owed, pace.transfers.owed = 2, 3
    assert start(write).result(PATIENCE) == (2, 3)
    assert (tmp_path / "data").read_bytes() == b"abc"


def test_a_slow_call_in_place_buys_few_compensated_calls_and_a_slow_compensated_one_many(alone):
    device = pace.Pace()
    alone(device.in_place, unpatched.sleep, 0.05).result(PATIENCE)
    assert device.owed == 16
    until(lambda: device.timed(time.sleep, 0.05) or device.owed > 50)


def test_memory_devices_and_proc_give_full_reads(alone):
    def read(name, size):
        with open(name, "rb", buffering=0) as file:
            return file.read(size)

    assert alone(read, "/dev/zero", 1 << 23).result(PATIENCE) == bytes(1 << 23)
    assert len(alone(read, "/dev/urandom", 1 << 16).result(PATIENCE)) == 1 << 16
    assert alone(read, "/dev/null", -1).result(PATIENCE) == b""
    if os.path.exists("/proc/version"):
        assert alone(read, "/proc/version", -1).result(PATIENCE) == read("/proc/version", -1)
