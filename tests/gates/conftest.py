import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import program
from vthreads import _config
from vthreads._gates import gating

HERE = Path(__file__).parent
BUILDS = {
    "probe": ["probe.c", "-lm"],
    "passing": ["passing.c", "-DINIT=PyInit_passing", "-DRELEASES"],
    "plain": ["passing.c", "-DINIT=PyInit_plain"],
}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Where the test libraries are. In CI a missing compiler or extension is a failure."""
    give_up = pytest.fail if os.environ.get("CI") and not _config.FREE_THREADED else pytest.skip
    if why_off := gating.status().why_off:
        give_up(f"gates are off because {why_off}")
    compiler = shutil.which("cc") or give_up("a C compiler is not installed")
    made = tmp_path_factory.mktemp("gates")
    flags = ["-shared", "-fPIC", "-Wl,-z,relro,-z,now", f"-I{sysconfig.get_path('include')}"]
    for name, arguments in BUILDS.items():
        command = [compiler, *flags, "-o", made / f"{name}.so", *arguments]
        subprocess.run(command, cwd=HERE, check=True)
    return made


def imported(name):
    @pytest.fixture(scope="session", name=name)
    def fixture(folder):
        sys.path.insert(0, str(folder))
        try:
            return importlib.import_module(name)
        finally:
            sys.path.remove(str(folder))

    return fixture


probe, passing, plain = map(imported, BUILDS)


@pytest.fixture
def run(folder):
    """As `program`, with the test libraries on the path."""

    def run_program(source, *args, **options):
        path = os.pathsep.join([str(HERE.parent.parent), str(folder)])
        return program(source, *args, PYTHONPATH=path, **options)

    return run_program


@pytest.fixture
def pipe():
    """`probe.wait(pipe.fd)` stays in C until `pipe.send()`."""

    class Pipe:
        fd, sink = os.pipe()

        def send(self, count=1):
            os.write(self.sink, bytes(count))

    yield Pipe()
    os.close(Pipe.sink)
    os.close(Pipe.fd)
