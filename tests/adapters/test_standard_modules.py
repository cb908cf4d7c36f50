"""No standard module holds its carrier while it has released the GIL for long."""

import binascii
import fcntl
import grp
import hashlib
import hmac
import os
import pwd
import socket
import sys
import sysconfig
import termios
import zlib
from pathlib import Path

import pytest

from tests.support import PATIENCE, program
from vthreads._adapters import known_calls
from vthreads._adapters.known_calls import LARGE_HASH
from vthreads._os.binaries import classification, elf

WAITING = {"PyEval_SaveThread", "_Py_read", "_Py_write", "_PyParkingLot_Park"}
PATCHED_ELSEWHERE = {"_ctypes", "_posixsubprocess", "_queue", "_ssl", "readline", "select"}
ONLY_BRIEFLY = {
    "_posixshmem",  # It opens and unlinks files in memory.
    "_remote_debugging",  # It writes a profile, from the profiler's own process.
    "mmap",  # It maps and unmaps.
}

DIGESTS = {
    "constructor": lambda data: hashlib.sha256(data).digest(),
    "by name": lambda data: hashlib.new("md5", data=data).digest(),
    "update": lambda data: ((state := hashlib.sha1()).update(data), state.digest()),
    "blake2": lambda data: ((state := hashlib.blake2b()).update(data), state.digest()),
    "hmac": lambda data: hmac.new(b"key", data, hashlib.sha256).digest(),
    "hmac at once": lambda data: hmac.digest(b"key", data, "sha256"),
    "crc32": lambda data: binascii.crc32(memoryview(data)),
    "adler32": lambda data: zlib.adler32(bytearray(data), 7),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs ELF")
def test_every_module_that_releases_the_gil_is_accounted_for():
    files = Path(
        sysconfig.get_path("platstdlib", vars={"platbase": sys.base_prefix}), "lib-dynload"
    )
    found = {
        path.name.partition(".")[0]
        for path in files.glob("*.so")
        if not WAITING.isdisjoint(elf.read(str(path)).imports)
    }
    gated = {name for name in found if classification.of_standard_module(name).needs_gate}
    rest = found - gated - known_calls.CALLS.keys() - PATCHED_ELSEWHERE - ONLY_BRIEFLY
    assert found and not {name for name in rest if "test" not in name and "xx" not in name}


@pytest.mark.parametrize("name", DIGESTS)
def test_only_a_large_hash_is_compensated(alone, compensated, name):
    for count, data in enumerate([bytes(LARGE_HASH - 1), bytes(LARGE_HASH)]):
        assert alone(DIGESTS[name], data).result(PATIENCE) == DIGESTS[name](data)
        assert len(compensated) == count
    with pytest.raises(TypeError):
        alone(DIGESTS[name], "text").result(PATIENCE)


def test_openssl_still_recognises_its_constructors():
    openssl = pytest.importorskip("_hashlib")
    assert openssl.hmac_new(b"key", digestmod=hashlib.sha256).name == "hmac-sha256"


def test_a_look_up_or_a_request_to_a_device_is_compensated(alone, compensated):
    def ask(fn, *args):
        compensated.clear()
        return alone(fn, *args).result(PATIENCE), len(compensated)

    assert ask(pwd.getpwuid, 0) == (pwd.getpwuid(0), 1)
    assert ask(grp.getgrgid, 0) == (grp.getgrgid(0), 1)
    with pytest.raises(OSError):
        ask(socket.getservbyname, "no such service")
    assert len(compensated) == 1
    near, far = os.pipe()
    os.write(far, b"abc")
    count = bytearray(4)
    assert ask(fcntl.ioctl, near, termios.FIONREAD, count) == (0, 1)
    assert int.from_bytes(count, sys.byteorder) == 3
    os.close(near), os.close(far)


def test_curses_waits_for_keys_that_a_sibling_types():
    pytest.importorskip("curses")

    def main():
        import curses
        import os
        import threading

        import vthreads
        from tests.support import until_parked

        keyboard, terminal = os.openpty()
        os.dup2(terminal, 0)
        os.dup2(terminal, 1)
        vthreads.patch_all()

        def type_keys(reader):
            until_parked(reader)
            os.write(keyboard, b"abcd\n")

        def read(screen):
            vthreads.spawn(type_keys, threading.current_thread())
            return screen.getch(), screen.getkey(), screen.get_wch(), screen.getstr()

        with vthreads.Scheduler(1) as scheduler:
            scheduler._pool._add_spare = lambda: None
            start = vthreads.Thread.of_virtual().scheduler(scheduler).start
            assert start(curses.wrapper, read).result(10) == (ord("a"), "b", "c", b"d")

    program(main, TERM="vt100")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs concurrent.interpreters")
def test_a_subinterpreter_waits_for_a_sibling():
    @program
    def _():
        import os
        import threading
        from concurrent import interpreters

        import vthreads
        from tests.support import until_parked

        vthreads.patch_all()
        (near, far), other = os.pipe(), interpreters.create()

        def wait_there():
            waiter = threading.current_thread()
            vthreads.spawn(lambda: (until_parked(waiter), os.write(far, b"x")))
            other.exec(f"import os; os.read({near}, 1)")

        with vthreads.Scheduler(1) as scheduler:
            scheduler._pool._add_spare = lambda: None
            vthreads.Thread.of_virtual().scheduler(scheduler).start(wait_there).result(10)
        other.close()
