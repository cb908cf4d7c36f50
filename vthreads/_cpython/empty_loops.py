"""`while True: pass` on one line, which Python 3.11 compiles to a jump that no hook ever sees."""

import ctypes
import sys
from opcode import opmap
from types import FrameType

from vthreads._cpython import capi

_JUMP_TO_ITSELF = bytes([opmap["JUMP_BACKWARD"], 1])
_raise_in = capi.function(
    "PyThreadState_SetAsyncExc", ctypes.c_int, ctypes.c_ulong, ctypes.py_object
)


def is_caught_in_one(frame: FrameType) -> bool:
    at = frame.f_lasti
    return sys.version_info < (3, 12) and frame.f_code.co_code[at : at + 2] == _JUMP_TO_ITSELF


def break_out(os_ident: int, error: type[BaseException]) -> None:
    """The OS thread cannot leave the loop by itself, so `error` is raised just there."""
    _raise_in(os_ident, error)
