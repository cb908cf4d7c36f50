"""A lazy import that one virtual thread is resolving is no cycle for another."""

import sys

import pytest

from tests.support import program

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="there are no lazy imports")

PROGRAM = """
import sys, vthreads
vthreads.patch_all()
sys.path.insert(0, sys.argv[1])
lazy from slow import VALUE

def use():
    try:
        return VALUE
    except ImportError as error:
        return type(error).__name__

for thread in [vthreads.spawn(use) for _ in range(3)]:
    print(thread.result())
"""


def outcomes(module, folder):
    (folder / "slow.py").write_text(module)
    return program(PROGRAM, folder, VTHREADS_PARALLELISM=1).stdout.split()


@pytest.mark.parametrize("wait", ["time.sleep(0.05)", "ctypes.CDLL(None).usleep(50_000)"])
def test_threads_resolve_one_import_at_once(wait, tmp_path):
    assert outcomes(f"import ctypes, time; {wait}; VALUE = 7", tmp_path) == ["7"] * 3


def test_a_true_cycle_is_still_found_after_a_wait(tmp_path):
    module = "import __main__, time; time.sleep(0.05); VALUE = __main__.use()"
    assert outcomes(module, tmp_path) == ["ImportCycleError"] * 3
