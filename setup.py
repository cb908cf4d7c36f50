"""Builds the two optional C extensions: the fast paths and the gates.

A build that fails is skipped, and vthreads then runs as pure Python. With VTHREADS_STRICT_BUILD=1
every compiler warning is an error, and every error stops the build.
"""

import importlib.util
import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

FOLDERS = {"fast": Path("vthreads/_speedups/native"), "gates": Path("vthreads/_gates/native")}
STRICT = os.environ.get("VTHREADS_STRICT_BUILD") == "1"
# An extension's suffix names the processor and the system, also in a build for another machine.
TARGET = os.environ.get("SETUPTOOLS_EXT_SUFFIX") or sysconfig.get_config_var("EXT_SUFFIX")
FLAGS = ["-std=gnu11", "-O2", "-fvisibility=hidden", "-Wall", "-Wextra"]
if "linux" in TARGET:
    FLAGS.append("-fno-plt")
# The shadow stack of x86 (CET) cannot follow a switch of stacks, so the gates must not be marked as
# fit for it.
FLAGS_BY_PART = {"gates": ["-fcf-protection=none"]} if "x86_64" in TARGET else {}
GATES_TARGETS = ("-x86_64-linux-gnu.so", "-aarch64-linux-gnu.so")
GATES_FIT = TARGET.endswith(GATES_TARGETS) and "t" not in sys.abiflags
LEFT_OUT = () if GATES_FIT else ("gates",)


def files(folder, *patterns):
    return sorted(path.as_posix() for pattern in patterns for path in folder.glob(pattern))


def extension(part):
    folder = FOLDERS[part]
    greenlet = importlib.util.find_spec("greenlet")
    return Extension(
        f"vthreads._native._{part}",
        sources=files(folder, "*.c", "*.S"),
        depends=files(folder, "*.h"),
        include_dirs=list(greenlet.submodule_search_locations) if greenlet else [],
        extra_compile_args=FLAGS + FLAGS_BY_PART.get(part, []) + ["-Werror"] * STRICT,
        optional=not STRICT,
    )


class BuildWithAssembly(build_ext):
    def build_extensions(self):
        self.compiler.src_extensions = [*self.compiler.src_extensions, ".S"]
        super().build_extensions()


class WithDataWhenEditable(Distribution):
    """setuptools asks by this name whether an editable install has data files: here, a `.pth`."""

    has_data = Distribution.has_data_files


setup(
    distclass=WithDataWhenEditable,
    ext_modules=[extension(part) for part in FOLDERS if part not in LEFT_OUT],
    cmdclass={"build_ext": BuildWithAssembly},
)
