"""Pipes, FIFOs and terminals park."""

import os
import tty

import pytest

import vthreads
from tests.support import PATIENCE, program, results, until_parked

LARGE = bytes(range(256)) * 1024  # more than any of them holds


@pytest.fixture(params=["pipe", "fifo", "terminal"])
def ends(request, tmp_path):
    """Two blocking descriptors, to read and to write."""
    if request.param == "pipe":
        pair = [*os.pipe()]
    elif request.param == "fifo":
        os.mkfifo(tmp_path / "fifo")
        pair = [os.open(tmp_path / "fifo", how) for how in (os.O_NONBLOCK, os.O_WRONLY)]
        os.set_blocking(pair[0], True)
    else:
        pair = [*os.openpty()]
        tty.setraw(pair[1])
    yield pair
    for fd in pair:
        os.close(fd)


def read_exactly(fd, size):
    with open(fd, "rb", closefd=False) as file:
        return file.read(size)


def test_a_read_parks_until_there_is_data(start, ends, compensated):
    readers = [start(os.read, ends[0], 1) for _ in range(10)]
    until_parked(*readers)
    start(os.write, ends[1], b"0123456789").result(PATIENCE)
    assert b"".join(sorted(results(readers))) == b"0123456789"
    assert not compensated
    assert os.get_blocking(ends[0])


def test_a_write_parks_until_all_is_written(start, ends, compensated):
    writer = start(os.writev, ends[1], [LARGE[:1000], b"", bytearray(LARGE[1000:])])
    until_parked(writer)
    assert start(read_exactly, ends[0], len(LARGE)).result(PATIENCE) == LARGE
    assert writer.result(PATIENCE) == len(LARGE)
    assert not compensated


def test_short_unbuffered_writes_are_never_torn(start, ends):
    lines = [bytes([65 + number]) * 1999 + b"\n" for number in range(8)]

    def write(line):
        for _ in range(10):
            os.write(ends[1], line)

    writers = [start(write, line) for line in lines]
    received = read_exactly(ends[0], 8 * 10 * 2000)
    results(writers)
    assert sorted(received.splitlines(True)) == sorted(lines * 10)


def test_a_parked_read_can_be_interrupted(alone, ends):
    reader = alone(read_exactly, ends[0], 1)
    until_parked(reader)
    reader.interrupt()
    with pytest.raises(vthreads.Interrupted):
        reader.result(PATIENCE)


def test_a_non_blocking_descriptor_does_not_park(alone, ends):
    os.set_blocking(ends[0], False)
    with pytest.raises(BlockingIOError):
        alone(os.read, ends[0], 1).result(PATIENCE)
    with open(ends[0], "rb", buffering=0, closefd=False) as file:
        calls = [alone(file.read, 1), alone(file.read), alone(file.readinto, bytearray(1))]
        assert results(calls) == [None] * 3


def test_a_parked_read_keeps_its_file_when_the_descriptor_is_reused(start, ends):
    fd = os.dup(ends[0])
    reader = start(os.read, fd, 3)
    until_parked(reader)
    other_read, other_write = os.pipe()
    os.write(other_write, b"new")
    os.dup2(other_read, fd)
    os.write(ends[1], b"old")
    assert reader.result(PATIENCE) == b"old"
    assert start(os.read, fd, 3).result(PATIENCE) == b"new"
    for each in (fd, other_read, other_write):
        os.close(each)


def test_parked_writes_keep_their_file_when_it_is_closed(start, ends):
    with open(os.dup(ends[1]), "wb", buffering=0) as file:
        writers = [start(file.write, bytes(len(LARGE))) for _ in range(2)]
        until_parked(*writers)
    assert read_exactly(ends[0], 2 * len(LARGE)) == bytes(2 * len(LARGE))
    assert results(writers) == [len(LARGE)] * 2


def test_a_parked_write_ends_when_the_reader_leaves(start):
    read_end, write_end = os.pipe()
    with open(write_end, "wb") as file:
        writer = start(file.write, LARGE)
        until_parked(writer)
        os.close(read_end)
        with pytest.raises(BrokenPipeError):
            writer.result(PATIENCE)


def test_hundreds_of_fifo_opens_do_not_use_up_the_carriers(tmp_path):
    paths = [tmp_path / str(number) for number in range(200)]

    def send(path):
        fd = os.open(path, os.O_WRONLY)
        os.write(fd, path.name.encode())
        os.close(fd)

    with vthreads.Scheduler(1, max_carriers=2) as scheduler:
        builder = vthreads.Thread.of_virtual().daemon(True).scheduler(scheduler)
        for path in paths:
            os.mkfifo(path)
        readers = [builder.start(path.read_text) for path in paths]
        until_parked(*readers)
        builder.start(lambda: [send(path) for path in reversed(paths)]).result(PATIENCE)
        assert results(readers) == [path.name for path in paths]


def test_without_the_files_patch_files_are_plain_and_socket_files_still_take_turns():
    def main():
        import io
        import os
        import socket

        import vthreads

        before = dict(vars(io.FileIO)), os.read.__self__, os.stat.__self__
        vthreads.patch_all(files=False)
        assert (dict(vars(io.FileIO)), os.read.__self__, os.stat.__self__) == before

        def read_own_source():
            with open(os.__file__, "rb") as file, open(os.__file__, "rb") as again:
                return b"".join(file) == again.read()

        assert vthreads.run(read_own_source)
        near, far = socket.socketpair()
        stream = near.makefile("rb")
        readers = [vthreads.spawn(stream.readline) for _ in range(3)]
        vthreads.run(far.sendall, b"a\nb\nc\n")
        assert sorted(reader.result() for reader in readers) == [b"a\n", b"b\n", b"c\n"]

    program(main)
