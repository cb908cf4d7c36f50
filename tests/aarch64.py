"""Build the compiled parts for aarch64, and run their tests. Arguments choose other tests.

On any other processor the tests run under qemu, and all that they need is unpacked in
`build/aarch64`, so nothing is installed on the machine. qemu is Debian's, and micromamba fetches a
cross compiler, glibc and a Python of this one's series. A script stands for that Python as
`sys.executable`, so child processes need no `binfmt_misc`.

qemu does not reorder memory accesses as ARM processors do, so it cannot show a missing barrier.
"""

import compileall
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SERIES = "{}.{}".format(*sys.version_info)
IS_NATIVE = platform.machine() == "aarch64"
TOOLS = ROOT / "build" / "aarch64" / "tools"
HOME = TOOLS.with_name(SERIES)  # It holds all that depends on the series of Python.
LIBRARY, SCRIPTS = HOME / "lib" / f"python{SERIES}", HOME / "scripts"

TRIPLE = "aarch64-conda-linux-gnu"
TOOL_PACKAGES = ["gcc_impl_linux-aarch64=14", "sysroot_linux-aarch64=2.39"]
TEST_PACKAGES = ["hypothesis", "pytest", "pytest-timeout", "setuptools", "trustme"]
WHEEL_PLATFORMS = ["manylinux_2_28_aarch64", "manylinux2014_aarch64"]
# Return addresses are signed, as in distributions' builds. qemu's own signature is the quick one.
CFLAGS = "-mbranch-protection=standard"
PROCESSOR = "max,pauth-impdef=on,sve=off"

TESTS = [
    "tests/core/test_garbage.py::test_a_wait_that_cannot_be_made_safe_keeps_its_carrier_and_says_so",
    "tests/core/test_garbage.py::test_what_a_parked_finalizer_has_resurrected_can_be_freed",
    "tests/gates",
    "tests/os/binaries/test_c_stack.py",
    "tests/os/binaries/test_classification.py",
    "tests/properties/test_fast_paths.py",
    "tests/threads/test_floating_point.py",
]
# Each of these is part of the name of a test, or of its file.
NEED_OTHER_LIBRARIES = ["test_a_platform_that_shows_less", "test_real_libraries", "test_tkinter"]
UNFIT_FOR_QEMU = [
    "test_a_shadows_stack_is_as_large",  # qemu ignores a change to the stack's limit.
    "test_random_calls_have_the_same",  # It needs a turn to end within one round of the scheduler.
    # These take over ten seconds each, and have nothing of their own for a processor.
    "test_a_library_imported_before_the_patch",
    "test_the_audit_lists",
    "test_thousands_of_threads",
]


def fetch(prefix, *arguments):
    done = prefix / "fetched"
    if not done.exists() or done.read_text() != shlex.join(arguments):
        shutil.rmtree(prefix, ignore_errors=True)
        command = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        subprocess.run([*command, "--prefix", prefix, *arguments], check=True)
        done.write_text(shlex.join(arguments))


def fetch_qemu():
    """Builds that can load plugins abort when a forked child starts a thread. This one cannot."""
    qemu = TOOLS / "qemu" / "usr" / "bin" / "qemu-aarch64-static"
    if not qemu.exists():
        with tempfile.TemporaryDirectory() as folder:
            # From Debian 13 on, the first of these has only links to the second.
            command = ["apt-get", "download", "-qq", "qemu-user-static", "qemu-user"]
            subprocess.run(command, cwd=folder, check=True)
            for package in Path(folder).glob("*.deb"):
                subprocess.run(["dpkg", "--extract", package, TOOLS / "qemu"], check=True)
    return qemu


def write_script(path, *command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


def emulated_python():
    for tool in ("micromamba", "apt-get"):
        if not shutil.which(tool):
            sys.exit(f"{tool} is needed to fetch qemu, a compiler and Python for aarch64.")
    fetch(TOOLS, *TOOL_PACKAGES)
    fetch(HOME, "--platform", "linux-aarch64", "--no-pyc", f"python={SERIES}")
    write_script(SCRIPTS / "cc", TOOLS / "bin" / f"{TRIPLE}-gcc", CFLAGS)
    script = HOME / "bin" / "emulated-python"  # Python looks for its library beside this.
    options = ["-cpu", PROCESSOR, "-0", script, "-L", TOOLS / TRIPLE / "sysroot"]
    # glib's own allocator, which qemu would use, can deadlock in the child of a fork.
    write_script(
        script, "env", "G_SLICE=always-malloc", fetch_qemu(), *options, HOME / "bin/python"
    )
    return script


def install_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    if not IS_NATIVE:
        command += ["--upgrade", "--target", LIBRARY / "site-packages"]
        command += [f"--platform={name}" for name in WHEEL_PLATFORMS]
    subprocess.run([*command, *project["dependencies"], *TEST_PACKAGES], check=True)


def main(arguments):
    python = sys.executable if IS_NATIVE else emulated_python()
    install_packages()
    # Gates that are off must fail the tests, and not skip them.
    variables = os.environ | {"CI": "true", "VTHREADS_STRICT_BUILD": "1"}
    if not IS_NATIVE:
        variables |= {"CC": "cc", "PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
        # Bytecode is the same on every processor, and qemu would take ten times as long over it.
        for folder in (LIBRARY, ROOT / "vthreads"):
            compileall.compile_dir(folder, quiet=2, rx=re.compile(r"/(idlelib|test)/"))
    build = [python, "setup.py", "--quiet", "build_ext", "--inplace", "--parallel=2"]
    subprocess.run(build, cwd=ROOT, env=variables, check=True)
    left_out = NEED_OTHER_LIBRARIES + ([] if IS_NATIVE else UNFIT_FOR_QEMU)
    usual = [*TESTS, "-k", f"not ({' or '.join(left_out)})"]
    # pytest would otherwise rewrite all of hypothesis, which takes long under qemu.
    plugins = ["--disable-plugin-autoload", "-p", "pytest_timeout"]
    test = [python, "-m", "pytest", "-q", *plugins, *(arguments or usual)]
    return subprocess.run(test, cwd=ROOT, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
