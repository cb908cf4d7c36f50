"""Run these tests under the address and undefined-behaviour sanitizers, in a copy of the checkout.

A shadow's stack and thread-locals change together, so to those two it is simply another thread.
Checks of stack variables are off, because greenlet copies whole stacks. ThreadSanitizer cannot
follow a context from one kernel thread to another.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FLAGS = "-g -fsanitize=address,undefined -fno-sanitize-recover=all --param asan-stack=0"
# `raw_memory.py` has the kernel read addresses that may be anything, by writing to a pipe. The
# sanitizer's own `write` crashes if such an address lies in its tables, so this one goes before it.
PLAIN_WRITE = """
#include <sys/syscall.h>
#include <unistd.h>
ssize_t write(int fd, const void *data, size_t size) { return syscall(SYS_write, fd, data, size); }
"""


def main(arguments):
    # The sanitizer needs the C++ library from the start, or greenlet's exceptions abort it.
    runtime = ":".join(
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("vthreads", "tests"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so"))
        for file in ("setup.py", "pyproject.toml", "README.md"):
            shutil.copy(ROOT / file, copy)
        build = {"CC": "gcc", "CFLAGS": FLAGS, "LDFLAGS": FLAGS, "VTHREADS_STRICT_BUILD": "1"}
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(command, cwd=copy, env=os.environ | build, check=True)
        command = ["gcc", "-shared", "-fPIC", "-o", "plain_write.so", "-x", "c", "-"]
        subprocess.run(command, cwd=copy, input=PLAIN_WRITE, text=True, check=True)
        run = {
            "CI": "true",  # Gates that are off must fail the tests, and not skip them.
            "LD_PRELOAD": f"{copy / 'plain_write.so'}:{runtime}",
            "PYTHONPATH": name,
            # CPython does not free everything at exit.
            "ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0",
        }
        command = [sys.executable, "-m", "pytest", "--capture=sys", "tests/gates", *arguments]
        return subprocess.run(command, cwd=copy, env=os.environ | run).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
