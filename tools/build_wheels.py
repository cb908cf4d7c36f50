"""Build manylinux wheels for x86-64 and aarch64, on either. `tox -e wheels` runs this.

A wheel serves every patch release of its Python. Zig compiles against an old glibc, and auditwheel
checks the result and tags it.
"""

import argparse
import importlib.resources
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import zig

ROOT = Path(__file__).resolve().parent.parent
MACHINES = ["x86_64", "aarch64"]
PYTHONS = [f"python{series}" for series in ("3.11", "3.12", "3.13", "3.14", "3.14t", "3.15")]
GLIBC = "2.28"


def run(*command: object, **variables: str) -> None:
    arguments = [sys.executable, "-m", *map(str, command)]
    subprocess.run(arguments, env=os.environ | variables, check=True)


def cross_variables(python: str, target: str, system: str) -> dict[str, str]:
    """The environment in which `python` builds for Zig's `target`, which Python calls `system`."""
    ask = "import sys; print(sys.implementation.cache_tag + sys.abiflags)"
    abi = subprocess.check_output([python, "-c", ask], text=True).strip()
    return {
        **zig.variables(Path(str(importlib.resources.files("ziglang")), "zig"), target),
        "SETUPTOOLS_EXT_SUFFIX": f".{abi}-{system}.so",
        "VTHREADS_STRICT_BUILD": "1",
    }


def build_sdist(folder: Path) -> Path:
    """Wheels are built from this, so that nothing which lies about in the checkout gets in."""
    with tempfile.TemporaryDirectory() as scratch:
        run("build", "--quiet", "--sdist", "--outdir", scratch, ROOT)
        (sdist,) = Path(scratch).iterdir()
        return Path(shutil.copy(sdist, folder))


def build_wheel(sdist: Path, python: str, machine: str, folder: Path) -> None:
    variables = cross_variables(python, f"{machine}-linux-gnu.{GLIBC}", f"{machine}-linux-gnu")
    tag = f"--config-settings=--build-option=--plat-name=linux_{machine}"
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--quiet", "--no-deps", tag, f"--wheel-dir={scratch}"]
        run("pip", "--python", python, "wheel", *options, sdist, **variables)
        (wheel,) = Path(scratch).iterdir()
        run("auditwheel", "repair", "--wheel-dir", folder, wheel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=PYTHONS, help="default: %(default)s")
    parser.add_argument("--folder", type=Path, default=ROOT / "dist")
    options = parser.parse_args()
    if missing := [python for python in options.pythons if not shutil.which(python)]:
        parser.error(f"{', '.join(missing)} cannot be found; name the interpreters to build for")
    options.folder.mkdir(parents=True, exist_ok=True)
    sdist = build_sdist(options.folder)
    for python in options.pythons:
        for machine in MACHINES:
            build_wheel(sdist, str(shutil.which(python)), machine, options.folder)


if __name__ == "__main__":
    main()
