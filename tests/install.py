"""Install as users do, and run the demo outside the checkout. `tox -e install` runs this.

Its argument is another patch release of this Python, on which a wheel is run.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import build_wheels

ROOT = build_wheels.ROOT
IS_INSTALLED = """
import pathlib, sys, vthreads
from vthreads import _native
from vthreads._gates import gating

package = pathlib.Path(vthreads.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
vthreads.patch_all()
if sys.argv[1] == "compiled":
    _native.load("fast")
    assert gating.status().why_off is None, gating.status()
else:
    assert not list(package.rglob("*.so"))
"""
USER = {k: v for k, v in os.environ.items() if not k.startswith(("VTHREADS_", "PYTHONPATH"))}


def run(folder, program, *arguments, check=True, **variables):
    command = [folder / "bin" / program, *arguments]
    done = subprocess.run(command, cwd=folder, env=USER | variables, capture_output=True, text=True)
    assert done.returncode == 0 or not check, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def install(folder, *sources, **variables):
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    subprocess.run([*pip, "install", "--quiet", *sources], env=USER | variables, check=True)


def check(source, folder, python=sys.executable, kind="compiled", **variables):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    install(folder, source, **variables)
    shutil.copy(ROOT / "examples" / "demo.py", folder)
    run(folder, "python", "-c", IS_INSTALLED, kind)
    print(f"{folder.name}:", run(folder, "python", "demo.py", "--only=virtual", "--clients=1000"))
    run(folder, "vthreads", "run", "demo.py", "--only=os", "--clients=100")


def from_a_wheel(sdist, folder):
    other = shutil.which(sys.argv[1])
    assert other, f"{sys.argv[1]} cannot be found"
    version = subprocess.check_output([other, "--version"], text=True).split()[1]
    assert version != platform.python_version(), "the wheel must run on another release"
    build_wheels.build_wheel(sdist, sys.executable, platform.machine(), folder)
    (wheel,) = folder.glob("*manylinux*.whl")
    check(wheel, folder, other)

    (folder / "test_plain.py").write_text("def test_it(): pass")
    install(folder, "pytest==6.2.5")
    assert "1 passed" in run(folder, "pytest", "--assert=plain", "test_plain.py")
    refusal = run(folder, "pytest", "--assert=plain", "--vthreads", check=False)
    assert "this is pytest 6.2.5" in refusal, refusal


def from_git(sdist, folder):
    check(f"git+{ROOT.as_uri()}", folder)


def without_a_compiler(sdist, folder):
    check(sdist, folder, PATH=str(folder / "bin"))


def without_a_compiler_or_zig(sdist, folder):
    constraints = folder.with_suffix(".txt")
    constraints.write_text("ziglang<0")
    check(sdist, folder, kind="pure", PATH=str(folder / "bin"), PIP_CONSTRAINT=str(constraints))


def for_other_systems(sdist, folder):
    """The fast paths are only compiled and linked, with this Python's headers."""
    for target, system in (("aarch64-macos", "darwin"), ("x86_64-linux-musl", "x86_64-linux-musl")):
        variables = build_wheels.cross_variables(sys.executable, target, system)
        options = ["--quiet", "--no-deps", f"--wheel-dir={folder / system}"]
        build_wheels.run("pip", "wheel", *options, sdist, **variables)
        (wheel,) = (folder / system).iterdir()
        (extension,) = (name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so"))
        assert "_fast" in extension and system in extension, extension


CHECKS = [without_a_compiler, from_a_wheel, for_other_systems, from_git, without_a_compiler_or_zig]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as pool:
        sdist = build_wheels.build_sdist(Path(name))
        list(pool.map(lambda each: each(sdist, Path(name, each.__name__)), CHECKS))
