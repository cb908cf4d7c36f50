"""The asking end of the inspection socket, and what to say when nobody answers."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeVar

import psutil

from vthreads._cli.failure import Failure
from vthreads._diagnostics import address

T = TypeVar("T")
_REPORT_TIME = 600.0  # once the process has responded; millions of threads take minutes


class Ended(Failure):
    """The process is gone."""


def find_process(pid: int) -> psutil.Process:
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(pid)
        if process.uids().effective != os.geteuid():
            raise Failure(
                f"process {pid} belongs to another user, and answers that user alone;"
                f" run this with: sudo -u '#{process.uids().effective}'"
            )
    except psutil.NoSuchProcess:
        raise Ended(f"there is no process {pid}.") from None
    except psutil.AccessDenied:
        raise Failure(f"process {pid} belongs to another user; run this as that user.") from None
    return process


def _folders(pid: int) -> list[str]:
    """The process may have a `/tmp` of its own, as under systemd's `PrivateTmp`."""
    return [
        root + address.folder_in(b) for root in ("", f"/proc/{pid}/root") for b in address.BASES
    ]


def _has_socket(pid: int) -> bool:
    return any(os.path.exists(address.socket_in(folder, pid)) for folder in _folders(pid))


def _children_listening(pid: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        children = sorted(child.pid for child in psutil.Process(pid).children())
        return list(filter(_has_socket, children))
    return []


def ask_family(pid: int, question: Callable[[int], T]) -> tuple[dict[int, T], list[Failure]]:
    """The answers of a process and its listening children, by PID, and why any gave none.

    A master need not listen, nor be this user's. If nobody answers, the first failure is raised.
    """
    children = _children_listening(pid)
    members = [pid, *children] if _has_socket(pid) or not children else children
    answers, failures = {}, []
    for member in members:
        try:
            answers[member] = question(member)
        except Failure as failure:
            if member == pid or not isinstance(failure, Ended):
                failures.append(failure)
    if not answers:
        raise failures[0] if failures else Failure(f"the workers of process {pid} have just ended.")
    return answers, failures


def _connect(pid: int, timeout: float) -> socket.socket:
    for folder in _folders(pid):
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(timeout)
        try:
            address.check_private(folder)
            sock.connect(address.socket_in(folder, pid))
        except (FileNotFoundError, NotADirectoryError, PermissionError, ConnectionRefusedError):
            sock.close()
        except BaseException:
            sock.close()
            raise
        else:
            return sock
    find_process(pid)
    children = ", ".join(map(str, _children_listening(pid)))
    raise Failure(
        f"process {pid} is not listening. To turn its inspection socket on, start it with"
        " `vthreads run`, set VTHREADS_INSPECT=1 for it, or call vthreads.configure(inspect=True)."
        + (f" These children of it are listening: {children}." if children else "")
    )


@contextlib.contextmanager
def answer(pid: int, request: str, timeout: float, patience: float) -> Iterator[BinaryIO]:
    """What the process sends once it has accepted the request. It may pause for `patience`."""
    process = find_process(pid)
    try:
        with _connect(pid, timeout) as sock, sock.makefile("rb") as stream:
            sock.sendall(address.REQUESTS[request])
            if stream.readline(64) != address.ACCEPTED:
                raise _hung_up(pid)
            sock.settimeout(timeout := max(timeout, patience))
            yield stream
    except (TimeoutError, BlockingIOError):  # the second, when its backlog is full
        raise Failure(_why_silent(process, timeout)) from None
    except ConnectionError:
        raise _hung_up(pid) from None


def ask(pid: int, report: str, timeout: float) -> str:
    with answer(pid, report, timeout, _REPORT_TIME) as stream:
        length, body = stream.readline(32), stream.read()
    if length != b"%d\n" % len(body):
        raise _hung_up(pid)
    return body.decode(errors="backslashreplace")


def _hung_up(pid: int) -> Failure:
    find_process(pid)
    return Failure(
        f"process {pid} hung up without a whole answer. It may be exiting or run another version"
        " of vthreads; its log may say more."
    )


def _why_silent(process: psutil.Process, timeout: float) -> str:
    with contextlib.suppress(psutil.Error):
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return f"process {process.pid} is stopped; resume it with: kill -CONT {process.pid}"
    return (
        f"process {process.pid} did not respond in {timeout:g} s. Most likely a call into C is"
        f" keeping the GIL, which `py-spy dump --pid {process.pid}` can show; or raise --timeout."
    )
