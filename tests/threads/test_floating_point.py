"""Threads that share a carrier do not share its floating-point settings."""

import ctypes
import platform
import sys
import threading

import pytest

from tests.support import results

libm = ctypes.PyDLL(None)
NEAREST = 0
UPWARD, DOWNWARD, DIVISION_BY_ZERO = (
    (0x800, 0x400, 4) if platform.machine() == "x86_64" else (0x400000, 0x800000, 2)
)


@pytest.fixture(params=["plain", "profiled"])
def thread(request, alone):
    """Starts a thread on the one carrier. The fast paths leave a profiled one to the Python."""

    def run(function, *args):
        if request.param == "profiled":
            sys.setprofile(lambda *event: None)
        return function(*args)

    return lambda *call: alone(run, *call)


def test_each_thread_keeps_its_own_rounding_over_a_wait(thread):
    modes = [UPWARD, NEAREST, DOWNWARD]
    meeting = threading.Barrier(len(modes))

    def work(mode):
        seen = [libm.fegetround()]
        libm.fesetround(mode)
        for _ in range(3):
            meeting.wait()
            seen.append(libm.fegetround())
        return seen

    expected = [[NEAREST, mode, mode, mode] for mode in modes]
    assert results([thread(work, mode) for mode in modes]) == expected


def test_each_thread_keeps_its_own_exception_flags_over_a_wait(thread):
    meeting = threading.Barrier(2)

    def work(change):
        meeting.wait()
        change(DIVISION_BY_ZERO)
        meeting.wait()
        return libm.fetestexcept(DIVISION_BY_ZERO)

    threads = [thread(work, libm.feraiseexcept), thread(work, libm.feclearexcept)]
    assert results(threads) == [DIVISION_BY_ZERO, 0]
