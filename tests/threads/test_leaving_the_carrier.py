"""An interrupt is raised by the next call that leaves the carrier, unless that is a clean-up."""

import bz2
import contextlib
import functools
import gzip
import hashlib
import importlib
import lzma
import os
import shutil
import socket
import sqlite3
import sys
import threading
import time
import zlib

import pytest

import vthreads
from tests.support import PATIENCE, program
from vthreads._cpython import finally_blocks
from vthreads._io.files import pace
from vthreads._io.files.descriptors import HUGE


@pytest.fixture
def slow_disk(monkeypatch):
    monkeypatch.setattr(pace.Pace, "pay", lambda self: None)
    for each in (pace.metadata, pace.transfers):
        monkeypatch.setattr(each, "owed", 1)


@contextlib.contextmanager
def interrupt_left_pending():
    vthreads.interrupt(threading.current_thread())
    try:
        yield
    except vthreads.Interrupted:
        pytest.fail("the interrupt was raised")
    with pytest.raises(vthreads.Interrupted):
        vthreads.yield_now()


def with_file(mode, use, **options):
    def call(path):
        with open(path, mode, **options) as file:
            yield lambda: use(file)

    return call


def simply(call):
    def calls(path):
        yield lambda: call(path)

    return calls


def query(path):
    with contextlib.closing(sqlite3.connect(path.with_suffix(".db"))) as connection:
        yield lambda: connection.executescript("SELECT 1")


CALLS = {
    "blocking": simply(lambda path: vthreads.blocking(int)),
    "offload": simply(lambda path: vthreads.offload(int)()),
    "pbkdf2": simply(lambda path: hashlib.pbkdf2_hmac("sha256", b"p", b"s", 2000)),
    "scrypt": simply(lambda path: hashlib.scrypt(b"p", salt=b"s", n=2, r=1, p=1)),
    "zlib": simply(lambda path: zlib.compress(bytes(1 << 16))),
    "compressor": simply(lambda path: bz2.BZ2Compressor().compress(bytes(1 << 16))),
    "getaddrinfo": simply(lambda path: socket.getaddrinfo("localhost", 80)),
    "gethostbyname": simply(lambda path: socket.gethostbyname("localhost")),
    "system": simply(lambda path: os.system("true")),
    "stat": simply(os.stat),
    "open": simply(lambda path: open(path).close()),
    "fsync": with_file("wb", os.fsync),
    "raw write": with_file("wb", lambda file: file.write(b"x"), buffering=0),
    "huge write": with_file("wb", lambda file: file.write(bytes(HUGE))),
    "huge read": with_file("rb", lambda file: file.read(HUGE)),
    "sqlite": query,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_would_leave_the_carrier_raises_once(name, alone, slow_disk, tmp_path):
    def body():
        for call in CALLS[name](tmp_path / "file"):
            with pytest.raises(TimeoutError), vthreads.timeout(0):
                call()
            vthreads.interrupt(threading.current_thread())
            with vthreads.uninterruptible():
                call()
            with pytest.raises(vthreads.Interrupted):
                call()
            call()

    (tmp_path / "file").touch()
    alone(body).result(PATIENCE)


def test_a_deadline_ends_a_loop_of_blocking_calls_on_a_platform_thread():
    with pytest.raises(TimeoutError), vthreads.timeout(0.01):
        for _ in range(1000):
            vthreads.blocking(hashlib.pbkdf2_hmac, "sha256", b"p", b"s", 2000)


def test_a_call_that_outlasts_the_deadline_keeps_its_result(alone):
    def body():
        with vthreads.move_on_after(0.2) as deadline:
            rows = [vthreads.blocking(lambda: time.sleep(0.25) or "row") for _ in range(1)]
            rows += [number for number in range(1000)]  # noqa: C416
        return deadline.expired, len(rows)

    assert alone(body).result(PATIENCE) == (True, 1001)


class Resource:
    closed = False

    def close(self):
        self.closed = True


@pytest.mark.parametrize(
    "close",
    [
        lambda resource: vthreads.blocking(resource.close),
        lambda resource: vthreads.blocking(functools.partial(Resource.close, resource)),
        lambda resource: vthreads.blocking(lambda: resource.close()),
        lambda resource: vthreads.offload(Resource.close)(resource),
    ],
)
def test_a_clean_up_call_is_made(close, alone):
    def body():
        with interrupt_left_pending():
            close(resource)

    resource = Resource()
    alone(body).result(PATIENCE)
    assert resource.closed


def test_the_stdlibs_clean_ups_are_made(alone, slow_disk, tmp_path):
    def body():
        (tmp_path / "a" / "b").mkdir(parents=True)
        (tmp_path / "file").touch()
        connection = sqlite3.connect(":memory:")
        connection.execute("BEGIN")
        with interrupt_left_pending():
            connection.rollback()
            connection.close()
            os.remove(tmp_path / "file")
            shutil.rmtree(tmp_path / "a")

    alone(body).result(PATIENCE)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("error", [None, KeyError])
def test_a_finally_block_is_not_cut_short(error, alone):
    def step():
        vthreads.blocking(done.append, "step")

    def body():
        with vthreads.move_on_after(0), contextlib.suppress(KeyError):
            try:
                if error:
                    raise error
            finally:
                step()
                step()
            step()

    done = []
    alone(body).result(PATIENCE)
    assert len(done) == 2


@contextlib.contextmanager
def wrapped_deadline(seconds):
    with vthreads.move_on_after(seconds):
        yield


@pytest.mark.parametrize("deadline", [vthreads.move_on_after, wrapped_deadline])
def test_a_clean_up_can_have_a_deadline_of_its_own(deadline, alone):
    def body():
        with vthreads.move_on_after(0):
            try:
                pass
            finally:
                with deadline(0):
                    vthreads.blocking(done.append, "inside")
                vthreads.blocking(done.append, "after")

    done = []
    alone(body).result(PATIENCE)
    assert done == ["after"]


def test_only_finally_blocks_are_taken_for_such():
    source = """def sample():
    try:
        with a:
            b()
    except KeyError:
        c()
    except:
        d()
    finally:
        e()
        try:
            f()
        except KeyError:
            g()
    try:
        h()
    except* KeyError as error:
        i()
    try:
        j()
    except:
        k()
    """
    code = compile(source, "sample", "exec").co_consts[0]
    assert {line for lines in finally_blocks.lines_of(code) for line in lines} == {*range(10, 15)}


def test_an_import_is_not_cut_short(alone, slow_disk, tmp_path, monkeypatch):
    def body():
        with interrupt_left_pending():
            return importlib.import_module("imported_late").VALUE

    (tmp_path / "imported_late.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    assert alone(body).result(PATIENCE) == 1
    del sys.modules["imported_late"]


@pytest.mark.parametrize("opener", [open, gzip.open, bz2.open, lzma.open])
def test_no_line_that_a_file_has_accepted_is_lost(opener, alone, slow_disk, tmp_path):
    def body():
        with opener(tmp_path / "file", "wt") as file, vthreads.move_on_after(0):
            for number in range(2000):
                file.write(line := f"{number:400}\n")
                written.append(line)
            file.close()

    written = []
    alone(body).result(PATIENCE)
    with opener(tmp_path / "file", "rt") as file:
        assert written and file.readlines() == written


def test_closing_a_file_empties_a_huge_buffer(alone, tmp_path):
    def body():
        with open(tmp_path / "file", "wb", buffering=2 * HUGE) as file:
            file.write(bytes(HUGE))
            with interrupt_left_pending():
                file.close()

    alone(body).result(PATIENCE)
    assert (tmp_path / "file").stat().st_size == HUGE


def test_without_gates_a_slow_foreign_function_raises_before_its_next_call():
    def check():
        import ctypes

        import vthreads

        early = ctypes.CDLL(None)
        vthreads.patch_all()

        def body(libc):
            rows = 0
            with vthreads.move_on_after(0.01):
                libc.usleep(30_000)
                for _ in range(1000):
                    rows += 1
                for _ in range(100):
                    libc.usleep(30_000)
                return None
            libc.usleep(0)
            return rows

        for libc in early, ctypes.CDLL(None):
            assert vthreads.run(body, libc) == 1000

    program(check, VTHREADS_NATIVE=0)
