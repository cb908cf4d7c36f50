"""setuptools' build backend, which on Linux fetches a C compiler if the machine has none.

The compiler is PyPI's `ziglang`, and it is kept only for the build. It is not declared as a build
requirement, because an installer that cannot get one of those gives up, and vthreads should then
be installed as pure Python.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import zig
from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def _needs_zig() -> bool:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")[0]
    return (
        sys.platform == "linux"
        and shutil.which(compiler) is None
        and Path(sysconfig.get_path("include"), "Python.h").exists()
    )


def _fetch_zig(folder: Path) -> Path:
    """The installer hides its own pip from a build, if it has one, so this makes another."""
    venv.create(folder, with_pip=True, symlinks=True)
    pip = [str(folder / "bin" / "python"), "-I", "-m", "pip", "install", "--retries=1"]
    options = ["--no-user", "--no-compile", "--only-binary=:all:", f"--target={folder / 'zig'}"]
    subprocess.run([*pip, *options, zig.REQUIREMENT], check=True)
    return folder / "zig" / "ziglang" / "zig"


@contextlib.contextmanager
def _some_compiler() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        if _needs_zig():
            try:
                os.environ.update(zig.variables(_fetch_zig(Path(folder))))
            # On Debian without its package of ensurepip, `venv` exits.
            except (OSError, subprocess.CalledProcessError, SystemExit) as error:
                print(f"There is no C compiler, and Zig could not be fetched: {error}")
            os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", f"{folder}/cache")
        yield


def build_wheel(*args: Any, **kwargs: Any) -> str:
    with _some_compiler():
        return build_meta.build_wheel(*args, **kwargs)


def build_editable(*args: Any, **kwargs: Any) -> str:
    with _some_compiler():
        return build_meta.build_editable(*args, **kwargs)
