"""The file that a profile goes to. Until there is a profile to write, it is left as it was."""

import errno

from vthreads._cli.failure import Failure
from vthreads._cli.profile_formats import Profile
from vthreads._diagnostics.text import printable
from vthreads._os.unpatched import os


def _failure(path: str, error: OSError) -> Failure:
    return Failure(f"cannot write {printable(path)}: {error.strerror}.")


def check(path: str) -> None:
    """Fail now, and not after the time that a profile takes."""
    try:
        try:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
            os.unlink(path)
        except FileExistsError:  # Opening and closing a named pipe would end its reader.
            if os.path.isdir(path):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR)) from None
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES)) from None
    except OSError as error:
        raise _failure(path, error) from None


def write(path: str, profile: Profile) -> None:
    data = profile.for_file(path).encode(errors="backslashreplace")
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            while data:
                data = data[os.write(fd, data) :]
        finally:
            os.close(fd)
    except OSError as error:
        raise _failure(path, error) from None
