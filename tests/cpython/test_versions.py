"""An interpreter whose layout is unchecked is refused before any of its memory is touched."""

import pytest

from tests.support import program

PRETENDING = """
import ctypes, os, sys
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and os.write(1, b"touched "))
{}
import vthreads
vthreads.patch_all()
os.write(1, b"ran %d " % vthreads.run(int))
"""
UNCHECKED = {
    "Python 3.16": "sys.version_info = (3, 16, 0, 'final', 0)",
    "a preview of Python": "sys.version_info = (*sys.version_info[:3], 'beta', 1)",
    "free-threaded Python 3.13": "sys.version_info, sys.abiflags = (3, 13, 0, 'final', 0), 't'",
    "Python 3.14.4 or later": "sys.version_info, sys.abiflags = (3, 14, 3, 'final', 0), 't'",
    "traces references": "sys.getobjects = None",
}


@pytest.mark.parametrize("name", UNCHECKED)
def test_an_unchecked_python_is_refused(name):
    done = program(PRETENDING.format(UNCHECKED[name]), check=False)
    assert not done.stdout
    assert "ImportError" in done.stderr and name in done.stderr
    assert "VTHREADS_UNCHECKED_PYTHON=1" in done.stderr


def test_the_override_lets_it_run():
    source = PRETENDING.format(UNCHECKED["traces references"])
    output = program(source, VTHREADS_UNCHECKED_PYTHON=1).stdout
    assert output.startswith("touched") and "ran 0" in output


def test_a_wrong_layout_is_found_before_anything_is_written():
    def script():
        import importlib.util
        import sys

        spec = importlib.util.find_spec("vthreads")
        sys.modules["vthreads"] = importlib.util.module_from_spec(spec)
        from vthreads._cpython import layout

        layout.THREAD_STATE = layout.THREAD_STATE._replace(tracing=layout.THREAD_STATE.tracing - 4)
        spec.loader.exec_module(sys.modules["vthreads"])

    assert "not laid out as vthreads expects" in program(script, check=False).stderr
