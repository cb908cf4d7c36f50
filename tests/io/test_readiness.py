"""Calls that end, or go on waiting, when `poll` would suggest otherwise."""

import contextlib
import ctypes
import os
import select
import socket
import struct
import subprocess
import sys
import termios
import threading
import time
import tty

import pytest

import vthreads
from tests.io.net.support import BULK, clog, outcome, parked, read_exactly
from tests.support import PATIENCE, program, until, until_parked
from vthreads._core import BlockingCall, FileWaiter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's rules")
BRIEFLY = struct.pack("ll", 0, 20_000)
IP_RECVERR = 11


@pytest.fixture
def waits(monkeypatch):
    """An entry for each wait for a descriptor. A call that spins makes thousands."""
    made, wait = [], FileWaiter.wait
    monkeypatch.setattr(FileWaiter, "wait", lambda *args: made.append(None) or wait(*args))
    return made


@pytest.fixture
def opened(keep):
    """`opened(fd)` closes it after the test."""
    return lambda fd: keep(open(fd, "rb", 0)).fileno()


def is_compensated(thread):
    return isinstance(getattr(thread._vthreads_task.waiter, "on", None), BlockingCall)


@pytest.mark.parametrize("kind", ["epoll", "poll"])
def test_a_tiny_timeout_lasts_a_millisecond(alone, keep, kind):
    if kind == "poll" and sys.version_info >= (3, 15):
        pytest.skip("poll takes finer timeouts from 3.15")
    poller = keep(select.epoll()) if kind == "epoll" else select.poll()

    def shortest():
        lengths = []
        for _ in range(10):
            began = time.monotonic()
            poller.poll(1e-6)
            lengths.append(time.monotonic() - began)
        return min(lengths)

    assert alone(shortest).result(PATIENCE) >= 0.001


def test_a_hang_up_that_select_ignores_does_not_spin(run, keep, pair, waits):
    hung_up, peer = map(keep, socket.socketpair())
    peer.close()
    assert run(select.select, [pair[0]], [], [hung_up], 0.1).result(PATIENCE) == ([], [], [])
    assert len(waits) == 1


def test_a_select_past_a_hang_up_sees_data_and_interrupts(alone, keep, pair):
    hung_up, peer = map(keep, socket.socketpair())
    peer.close()
    stopped, served = (alone(select.select, [pair[0]], [], [hung_up]) for _ in range(2))
    until(lambda: is_compensated(stopped))
    stopped.interrupt()
    assert isinstance(outcome(stopped), vthreads.Interrupted)
    pair[1].send(b"x")
    assert served.result(PATIENCE) == ([pair[0]], [], [])


def test_a_change_that_is_reported_once_reaches_each_kind_of_wait(tmp_path):
    def watch_mounts():
        import ctypes
        import select
        import sys
        import time

        libc = ctypes.CDLL(None)
        # This makes a user and a mount namespace, so that nothing outside the process changes.
        if libc.unshare(0x10000000 | 0x20000) or libc.mount(None, b"/", None, 0x44000, None):
            sys.exit(77)
        import vthreads

        vthreads.patch_all()

        def by_object(make, timeout):
            def wait(file):
                poller = make()
                poller.register(file, select.POLLPRI)
                return poller.poll(timeout)

            return wait

        for wait in (
            lambda file: select.select([], [], [file], 10)[2],
            by_object(select.poll, 10_000),
            by_object(select.epoll, 10),
        ):
            with open("/proc/self/mountinfo") as mounts:
                watcher = vthreads.spawn(wait, mounts)
                while watcher._vthreads_task.waiter is None:
                    time.sleep(0.001)
                assert libc.mount(b"/proc", sys.argv[1].encode(), None, 0x5000, None) == 0
                assert watcher.result()

    done = program(watch_mounts, tmp_path, check=False, VTHREADS_MAX_SHADOWS=0)
    if done.returncode == 77:
        pytest.skip("this process may not make a mount namespace")
    assert done.returncode == 0, done.stderr


RECEIVES = [socket.socket.recv, lambda sock, size: os.read(sock.fileno(), size)]


@pytest.mark.parametrize("receive", RECEIVES, ids=["recv", "read"])
def test_shutting_a_datagram_socket_down_ends_its_reader(alone, keep, receive):
    near, _ = map(keep, socket.socketpair(type=socket.SOCK_DGRAM))
    reader = parked(alone(receive, near, 8))
    near.shutdown(socket.SHUT_RD)
    assert reader.result(PATIENCE) == b""


@pytest.mark.parametrize("receive", RECEIVES, ids=["recv", "read"])
def test_an_unread_error_queue_does_not_spin(alone, keep, waits, receive):
    near, gone = (keep(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2))
    near.setsockopt(socket.IPPROTO_IP, IP_RECVERR, 1)
    near.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 100_000))
    gone.bind(("127.0.0.1", 0))
    near.connect(gone.getsockname())
    gone.close()
    near.send(b"x")
    assert isinstance(outcome(alone(receive, near, 8)), ConnectionRefusedError)
    assert isinstance(outcome(alone(receive, near, 8)), BlockingIOError)
    assert len(waits) < 30


def test_reads_and_writes_obey_a_sockets_kernel_timeouts(run, keep, pair):
    near, far = pair
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        near.setsockopt(socket.SOL_SOCKET, option, BRIEFLY)
    file = keep(open(near.fileno(), "r+b", 0, closefd=False))  # noqa: SIM115
    assert isinstance(outcome(run(os.read, near.fileno(), 1)), BlockingIOError)
    assert results_of(run, lambda: file.read(1), file.readall) == [None, None]
    far.send(b"part")
    assert run(file.readall).result(PATIENCE) == b"part"
    assert 0 < run(os.write, near.fileno(), BULK).result(PATIENCE) < len(BULK)
    clog(near)
    assert isinstance(outcome(run(os.write, near.fileno(), b"x")), BlockingIOError)
    assert run(file.write, b"x").result(PATIENCE) is None


def results_of(run, *calls):
    return [run(call).result(PATIENCE) for call in calls]


def test_connecting_to_a_full_unix_listener_obeys_the_send_timeout(run, keep, tmp_path):
    server, first, second = (keep(socket.socket(socket.AF_UNIX)) for _ in range(3))
    server.bind(str(tmp_path / "s"))
    server.listen(0)
    first.connect(server.getsockname())
    second.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, BRIEFLY)
    assert isinstance(outcome(run(second.connect, server.getsockname())), BlockingIOError)


def test_options_from_another_process_and_a_low_water_mark_are_obeyed():
    def receive():
        import ctypes
        import socket
        import time

        import vthreads

        vthreads.patch_all()
        near, far = socket.socketpair()
        limit = (ctypes.c_long * 2)(0, 20_000)
        ctypes.CDLL(None).setsockopt(near.fileno(), 1, socket.SO_RCVTIMEO, limit, 16)
        adopted = socket.socket(fileno=near.detach())
        try:
            vthreads.run(adopted.recv, 1)
        except BlockingIOError:
            print("timed out")

        far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 4)
        adopted.send(b"ab")
        reader = vthreads.spawn(far.recv, 8)
        while reader.is_alive() and reader._vthreads_task.waiter is None:
            time.sleep(0.001)
        adopted.send(b"cd")
        print(reader.result())

    assert program(receive, VTHREADS_MAX_SHADOWS=0).stdout == "timed out\nb'abcd'\n"


@pytest.fixture
def fifo(tmp_path, opened):
    """A blocking reader of a FIFO that has never had a writer."""
    os.mkfifo(tmp_path / "fifo")
    fd = opened(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK))
    os.set_blocking(fd, True)
    return fd


def test_a_fifo_that_has_had_no_writer_is_at_its_end(run, fifo):
    assert run(os.read, fifo, 1).result(PATIENCE) == b""


def test_a_fifo_takes_small_writes_until_its_last_page_is_full(alone, fifo, opened, tmp_path):
    fd = opened(os.open(tmp_path / "fifo", os.O_WRONLY))
    fill = alone(lambda: sum(os.write(fd, bytes(1024)) for _ in range(64)))
    assert fill.result(PATIENCE) == 1 << 16


@pytest.fixture
def terminal(opened):
    """`terminal(least, timer)` gives the master and the slave of a pty in noncanonical mode."""

    def make(least, timer):
        master, slave = map(opened, os.openpty())
        tty.setraw(slave)
        attributes = termios.tcgetattr(slave)
        attributes[6][termios.VMIN], attributes[6][termios.VTIME] = least, timer
        termios.tcsetattr(slave, termios.TCSANOW, attributes)
        return master, slave

    return make


def test_a_terminals_timer_between_bytes_does_not_hold_the_carrier(alone, terminal):
    master, slave = terminal(3, 250)
    reader = parked(alone(os.read, slave, 8))
    os.write(master, b"a")
    until(lambda: is_compensated(reader))
    alone(os.write, master, b"bc")
    assert reader.result(PATIENCE) == b"abc"


def test_a_terminal_read_for_less_than_the_minimum_ends_when_it_is_full(alone, terminal):
    master, slave = terminal(5, 0)
    os.write(master, b"ab")
    assert alone(os.read, slave, 2).result(PATIENCE) == b"ab"


def test_a_ptys_master_parks_whatever_the_slaves_settings(alone, terminal):
    master, slave = terminal(0, 0)
    reader = parked(alone(os.read, master, 8))
    os.write(slave, b"x")
    assert reader.result(PATIENCE) == b"x"


def test_a_background_job_is_refused_its_terminal_at_once():
    def read_in_background():
        import errno
        import os
        import signal

        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        master, slave = os.openpty()
        os.close(os.open(os.ttyname(slave), os.O_RDWR))  # It becomes the controlling terminal.
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        signal.alarm(20)
        import vthreads

        vthreads.patch_all()
        try:
            vthreads.run(os.read, slave, 1)
        except OSError as error:
            print(errno.errorcode[error.errno])

    assert program(read_in_background).stdout == "EIO\n"


def test_waitpid_reports_a_traced_childs_stop(alone):
    if not hasattr(ctypes.CDLL(None), "ptrace"):
        pytest.skip("libc has no ptrace")
    source = "import ctypes, os; input(); ctypes.CDLL(None).ptrace(0, 0, 0, 0); os.abort()"
    with subprocess.Popen([sys.executable, "-S", "-c", source], stdin=subprocess.PIPE) as child:
        try:
            waiter = parked(alone(os.waitpid, child.pid, 0))
            os.write(child.stdin.fileno(), b"\n")
            assert os.WIFSTOPPED(waiter.result(PATIENCE)[1])
        finally:
            child.kill()


def test_an_interrupted_buffered_write_sends_nothing_twice(alone, keep, pair):
    near, far = pair
    stream = keep(open(near.fileno(), "wb", 2 * len(BULK), closefd=False))  # noqa: SIM115
    interrupted = threading.Event()

    def write():
        stream.write(BULK)
        with contextlib.suppress(vthreads.Interrupted):
            stream.flush()
        interrupted.set()
        stream.flush()
        near.shutdown(socket.SHUT_WR)

    writer = alone(write)
    until_parked(writer)
    writer.interrupt()
    assert interrupted.wait(PATIENCE)
    assert read_exactly(far, len(BULK)) == BULK
    assert far.recv(1) == b""
