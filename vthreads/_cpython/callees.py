"""The name by which a frame is calling something, read from its bytecode.

A function of cffi or pybind11 does not tell its name to the gate that it is called through.
"""

import dis
import functools
from types import CodeType, FrameType

_EXIT_ARGUMENTS = 3


def name_called_by(frame: FrameType) -> str:
    """`close` for `a.close(b)`, `f` for `f(b)` and `f[0](b)`, and "" for what is not a call."""
    return _name_called_at(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _name_called_at(code: CodeType, offset: int) -> str:
    *earlier, call = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if call.opname == "WITH_EXCEPT_START":
        return "__exit__"
    if "CALL" not in call.opname:
        return ""
    earlier = [each for each in earlier if each.opname not in ("PRECALL", "EXTENDED_ARG")]
    # The end of a `with` block calls its method with three Nones that are not in the source.
    if all(
        "CONST" in each.opname and each.argval is None and each.positions == call.positions
        for each in earlier[-_EXIT_ARGUMENTS:]
    ):
        return "__exit__"
    # The expression for the callable begins where the call does, and no argument begins there.
    for each in reversed(earlier):
        if _start_of(each) == _start_of(call) and each.opname.startswith("LOAD_"):
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            return str(names[0])
    return ""


def _start_of(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    where = instruction.positions
    return where and (where.lineno, where.col_offset)
