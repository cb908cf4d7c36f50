"""The inspection socket: who may use it, what it puts up with, and its life with the process."""

import json
import os
import socket
import stat

import pytest

import vthreads
from tests.support import PATIENCE, program, until
from vthreads._cli import client
from vthreads._diagnostics import address, inspection, server
from vthreads._os import unpatched


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    base = str(tmp_path_factory.mktemp("s"))
    monkeypatch.setattr(address, "BASES", (base,))
    yield address.folder_in(base)
    vthreads.configure(inspect=False)


@pytest.fixture
def path(folder):
    vthreads.configure(inspect=True)
    return address.socket_in(folder, os.getpid())


def connect(path):
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(path)
    sock.settimeout(PATIENCE)
    return sock


def answers():
    return json.loads(client.ask(os.getpid(), "json", PATIENCE))["pid"] == os.getpid()


def is_dropped(sock):
    with sock:
        try:
            return sock.recv(1) == b""
        except ConnectionResetError:
            return True


def test_it_is_private_and_follows_the_setting(folder, path):
    assert [stat.S_IMODE(os.stat(each).st_mode) for each in (folder, path)] == [0o700, 0o600]
    assert answers()
    vthreads.configure(inspect=False)
    assert not os.listdir(folder)
    vthreads.configure(inspect=True)
    assert answers()


@pytest.mark.parametrize("flaw", ["open to all", "a link"])
def test_a_folder_that_is_not_private_is_not_used(folder, flaw, caplog, monkeypatch):
    monkeypatch.setattr(inspection.notices, "_said", set())
    if flaw == "a link":
        os.mkdir(folder + "-real", 0o700)
        os.symlink(folder + "-real", folder)
    else:
        os.mkdir(folder)
        os.chmod(folder, 0o777)
    vthreads.configure(inspect=True)
    until(lambda: "only this user can open" in caplog.text)
    assert not os.listdir(folder)


@pytest.mark.skipif(not hasattr(socket, "SO_PEERCRED"), reason="only the folder guards it here")
def test_another_user_is_dropped(path, monkeypatch):
    listener = inspection._server.listener
    monkeypatch.setattr(listener, "is_sound", lambda: True)
    monkeypatch.setattr(unpatched.os, "geteuid", (os.geteuid() + 1).__int__)
    monkeypatch.setattr(server, "_REQUEST_TIME", 1000)
    assert is_dropped(connect(path))


@pytest.mark.parametrize("words", [b"\xff\0", b"text\nmore", b"t" * 10_000], ids=len)
def test_a_malformed_or_oversized_request_is_dropped_at_once(path, words, monkeypatch):
    monkeypatch.setattr(server, "_REQUEST_TIME", 1000)
    sock = connect(path)
    sock.sendall(words)
    assert is_dropped(sock) and answers()


def test_a_silent_request_is_dropped(path, monkeypatch):
    monkeypatch.setattr(server, "_REQUEST_TIME", 0.05)
    assert is_dropped(connect(path))


def test_silent_clients_and_slow_readers_hold_up_nobody(path, monkeypatch):
    monkeypatch.setattr(server, "_REQUEST_TIME", 1000)
    monkeypatch.setattr(server, "_STALL", 2000)
    monkeypatch.setitem(server._REPORTS, b"text\n", lambda: "x" * 5_000_000)
    with connect(path) as slow:
        slow.sendall(b"text\n")
        assert slow.recv(1)
        silent = [connect(path) for _ in range(50)]
        assert answers() and is_dropped(silent[0])
        assert len(slow.makefile("rb").read()) > 5_000_000
    for sock in silent:
        sock.close()


def test_a_deleted_socket_is_made_again(path):
    with connect(path):  # closing this has the server look
        os.unlink(path)
    until(lambda: os.path.exists(path) and inspection._server.listener.is_sound())
    assert answers()


def test_fork_crash_and_exit_leave_the_right_sockets(folder):
    def life():
        import json
        import os
        import signal
        import subprocess
        import sys
        import time

        import vthreads
        from vthreads._cli.client import ask
        from vthreads._diagnostics import address, inspection

        address.BASES = (os.path.dirname(sys.argv[1]),)

        def listening():
            return {int(name.removesuffix(".sock")) for name in os.listdir(sys.argv[1])}

        def names(pid):
            return {thread["name"] for thread in json.loads(ask(pid, "json", 20))["threads"]}

        def fork(then):
            readable, writable = os.pipe()
            pid = os.fork()
            if not pid:
                then()
                os.write(writable, b"x")
                time.sleep(30)
            os.close(writable)
            os.read(readable, 1)
            return pid

        me = os.getpid()
        assert not os.path.exists(sys.argv[1]), "importing opens nothing"
        vthreads.Thread.of_virtual().name("old").daemon(True).start(vthreads.park)
        assert listening() == {me}, "the first thread opens it"

        os.waitpid(fork(sys.exit), 0)
        subprocess.run(["true"], preexec_fn=int)
        assert listening() == {me}

        child = fork(int)
        assert listening() == {me, child}
        assert (names(me), names(child)) == ({"MainThread", "old"}, {"MainThread"})
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        assert listening() == {me, child}

        heir = fork(int)
        assert listening() == {me, heir}, "the next to listen clears up after a crash"
        os.kill(heir, signal.SIGKILL)
        os.waitpid(heir, 0)

        number = inspection._server.listener.fd
        os.dup2(0, number)  # a daemon closes every descriptor, and then reuses the numbers
        vthreads.configure(inspect=True)
        assert "old" in names(me) and os.path.sameopenfile(0, number)

    program(life, folder, VTHREADS_INSPECT=1)
    assert not os.listdir(folder)
