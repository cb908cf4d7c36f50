"""Commands, terminals, signals, key derivation and compression."""

import bz2
import hashlib
import importlib
import lzma
import os
import random
import sys
import zlib

import pytest

from tests.support import PATIENCE, program, results, until_parked
from vthreads._adapters import known_calls

NOISE = random.Random(0).randbytes(300_000)
CODECS = {
    "zlib": (zlib.compressobj, zlib.decompressobj),
    "bz2": (bz2.BZ2Compressor, bz2.BZ2Decompressor),
    "lzma": (lambda: lzma.LZMACompressor(preset=0), lzma.LZMADecompressor),
}
if sys.version_info >= (3, 14):
    from compression import zstd

    CODECS["zstd"] = (zstd.ZstdCompressor, zstd.ZstdDecompressor)


def test_a_command_waits_for_a_sibling(capped, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    command = capped(os.system, f"read code < '{tmp_path}/fifo'; exit $code")
    until_parked(command)
    capped((tmp_path / "fifo").write_text, "3\n").result(PATIENCE)
    assert os.waitstatus_to_exitcode(command.result(PATIENCE)) == 3


def test_input_getpass_and_signal_waits_leave_their_carrier_free():
    def main():
        import fcntl
        import getpass
        import os
        import signal
        import sys
        import termios

        import vthreads
        from tests.support import until_parked

        keyboard, terminal = os.openpty()
        os.setsid()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.dup2(terminal, 0)
        os.dup2(terminal, 1)
        vthreads.configure(parallelism=1)
        vthreads.patch_all()

        def read_line(prompt):
            print(prompt, flush=True)
            return sys.stdin.readline().strip()

        def ask_on_stdout(prompt):
            print(prompt, flush=True)
            return input()

        def answer():
            shown = b""
            while b"name?" not in shown:
                shown += os.read(keyboard, 100)
            os.write(keyboard, b"typed\n")

        for ask in (ask_on_stdout, getpass.getpass, read_line):
            typist = vthreads.spawn(answer)
            until_parked(typist)
            assert vthreads.run(ask, "name?") == "typed"

        def send():
            vthreads.park()
            os.kill(os.getpid(), signal.SIGUSR1)

        for wait in (signal.sigwait, lambda numbers: signal.sigtimedwait(numbers, 20).si_signo):
            sender = vthreads.spawn(send)
            until_parked(sender)
            waiter = vthreads.spawn(wait, [signal.SIGUSR1])
            until_parked(waiter)
            vthreads.unpark(sender)
            assert waiter.result() == signal.SIGUSR1

    program(main)


def test_only_slow_key_derivation_is_compensated(alone, compensated):
    for count, fn in enumerate(
        [
            lambda: hashlib.pbkdf2_hmac("sha256", b"word", b"salt", 10),
            lambda: hashlib.pbkdf2_hmac("sha256", b"word", b"salt", 5000),
            lambda: hashlib.pbkdf2_hmac("sha256", b"word", b"salt", iterations=5000),
            lambda: hashlib.scrypt(b"word", salt=b"salt", n=16, r=1, p=1),
        ]
    ):
        assert alone(fn).result(PATIENCE) == fn()
        assert len(compensated) == count


@pytest.mark.parametrize("codec", CODECS)
def test_only_large_compression_is_compensated(alone, compensated, codec):
    compressor, decompressor = (make() for make in CODECS[codec])

    def call(fn, *args):
        compensated.clear()
        return alone(fn, *args).result(PATIENCE), len(compensated)

    head, small = call(compressor.compress, b"head")
    body, large = call(compressor.compress, memoryview(NOISE))
    packed = head + body + call(compressor.flush)[0]
    assert (small, large) == (0, 1)
    assert call(decompressor.decompress, packed) == (b"head" + NOISE, 1)
    with pytest.raises(TypeError):
        call(CODECS[codec][0]().compress, "text")


def test_a_small_call_does_not_wait_on_its_carrier_for_a_busy_compressor(alone, compensated):
    compressor = zlib.compressobj()

    def both():
        small = alone(compressor.compress, b"a")  # which starts when this thread has parked
        return compressor.compress(NOISE), small

    results([alone(both).result(PATIENCE)[1]])
    assert len(compensated) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_table_has_no_misspelt_name():
    newer = {"_ZlibDecompressor", "autocommit", "getconfig", "setconfig"}
    not_in_all_builds = {"_zstd", "_sha2", "_hmac", "_curses", "nis", "ossaudiodev"}
    not_in_all_builds |= {"_xxsubinterpreters", "_interpreters", "_interpchannels"}
    optional = {
        "splice",
        "eventfd_read",
        "copy_file_range",
        "load_extension",
        "enable_load_extension",
    }
    for name, rows in [*known_calls.CALLS.items(), *known_calls.FILE_CALLS.items()]:
        try:
            module = importlib.import_module(name)
        except ImportError:
            assert name in not_in_all_builds or name.startswith("psycopg")
            continue
        for where, names, _ in rows:
            if where not in newer:
                owner = where(module) if callable(where) else getattr(module, where, module)
                assert {
                    each for each in names.split() if not hasattr(owner, each)
                } <= newer | optional


def test_patching_imports_none_of_the_modules():
    def main():
        import sys

        import vthreads

        before = set(sys.modules)
        vthreads.patch_all()
        assert set(sys.modules) - before <= {"vthreads._native._fast"}
        assert not {"_sqlite3", "_multiprocessing", "psycopg2"} & before

    program(main)


def test_a_subinterpreter_reads_files_in_place_on_a_slow_device():
    pytest.importorskip("_testcapi")

    @program
    def _():
        import _testcapi

        import vthreads
        from vthreads._io.files import pace

        vthreads.patch_all()

        def import_there():
            pace.metadata.owed = 1000
            return _testcapi.run_in_subinterp("import random")

        assert [vthreads.run(import_there) for _ in range(3)] == [0] * 3
