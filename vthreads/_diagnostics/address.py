"""Where a process's inspection socket is, and what is said on it.

The path depends on the user and the PID alone, never on the environment, which the two ends need
not share. A client sends one line, a key of `REQUESTS`. The process sends `ACCEPTED` at once, then
the length of its answer on a line, then the answer in UTF-8. To a request for a profile it
sends `ACCEPTED`, and then a line for each batch of samples until the client hangs up.
"""

import contextlib
import stat

from vthreads._os.unpatched import os

BASES = ("/tmp", "/dev/shm")  # a container with a read-only root has only the second
REQUESTS = {"text": b"text\n", "json": b"json\n", "summary": b"summary\n"}
REQUESTS |= {"wall profile": b"wall profile\n", "cpu profile": b"cpu profile\n"}
ACCEPTED = b"vthreads 1\n"


def folder_in(base: str) -> str:
    return f"{base}/vthreads-{os.geteuid()}"


def socket_in(folder: str, pid: int) -> str:
    return f"{folder}/{pid}.sock"


def check_private(folder: str) -> None:
    """Anybody can make a folder of this name first, and so could pose as either end."""
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder that only this user can open; remove it")


def make_folder() -> str:
    problems = []
    for base in BASES:
        folder = folder_in(base)
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            check_private(folder)
        except OSError as error:
            problems.append(str(error))
        else:
            return folder
    raise OSError("; ".join(problems))
