"""Compiling with Zig, whose package on PyPI holds a C compiler and the headers of many systems."""

import shlex
from pathlib import Path

REQUIREMENT = "ziglang>=0.17,<0.18"  # Keep the group `wheels` in pyproject.toml in step.


def variables(zig: Path, target: str | None = None) -> dict[str, str]:
    """The environment in which setuptools uses this program, for a target or for this machine."""
    compiler = [str(zig), "cc", "-mcpu=baseline", *(["-target", target] if target else [])]
    linking = ["-undefined", "dynamic_lookup"] if "macos" in (target or "") else []
    return {
        "CC": shlex.join(compiler),
        "LDSHARED": shlex.join([*compiler, "-shared", "-s", *linking]),
        # These replace Python's own flags, which were chosen for another compiler. Debian keeps
        # part of Python's headers under /usr/include, where Zig may not look.
        "CFLAGS": "-DNDEBUG -fwrapv -idirafter /usr/include",
    }
