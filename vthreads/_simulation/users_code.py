"""Which code is the user's own: all but the stdlib, installed packages and vthreads."""

import functools
import os
from types import FrameType

from vthreads._config import PACKAGE

_NOT_USERS = (PACKAGE, os.path.dirname(os.__file__) + os.sep, "<frozen ")
_INSTALLED = {"site-packages", "dist-packages"}


@functools.cache
def is_users_file(file: str) -> bool:
    return not file.startswith(_NOT_USERS) and _INSTALLED.isdisjoint(file.split(os.sep))


def is_users(frame: FrameType) -> bool:
    """Generated code, such as a dataclass's methods, goes with the module that it was made for."""
    file = frame.f_code.co_filename
    if file == "<string>":
        names = frame.f_globals
        if str(names.get("__name__")).startswith("namedtuple_"):
            return False
        file = str(names.get("__file__", file))
    return is_users_file(file)
