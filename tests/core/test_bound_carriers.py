"""Without gates, threads are bound from birth once a library that needs real ones is loaded."""

import pytest

from tests.core import bound_programs
from tests.services import package  # noqa: F401
from tests.support import program

_COUNT_OS_THREADS = """
{before}
import vthreads; vthreads.patch_all()
{after}
from tests.core.bound_programs import os_threads_of
print(os_threads_of(20))
"""


def os_threads(before="", after="", **settings):
    source = _COUNT_OS_THREADS.format(before=before, after=after)
    done = program(source, VTHREADS_NATIVE=0, VTHREADS_PARALLELISM=1, **settings)
    assert done.stderr == ""
    return int(done.stdout)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_library_that_keeps_state_has_threads_bound(moment):
    assert os_threads(**{moment: "import ctypes; libc = ctypes.CDLL(None)"}) == 20


def test_so_does_an_extension(package):  # noqa: F811
    package("lxml")
    assert os_threads(after="import lxml.etree") == 20


def test_threads_share_if_the_user_asks():
    assert os_threads(after="import ctypes; ctypes.CDLL(None)", VTHREADS_MAX_SHADOWS=0) == 1


def test_the_runtime_and_the_stdlib_bind_no_thread():
    assert os_threads(after="import asyncio, ctypes, sqlite3, ssl, uuid; vthreads.dump()") == 1


def test_nor_do_libraries_that_keep_nothing(package):  # noqa: F811
    package("numpy"), package("pydantic_core"), package("bcrypt")
    assert os_threads(after="import bcrypt, numpy, pydantic_core") == 1


@pytest.mark.parametrize("name", bound_programs.PROGRAMS)
def test_without_gates(name):
    source = f"from tests.core.bound_programs import run; run({name!r})"
    assert program(source, VTHREADS_NATIVE=0, VTHREADS_PARALLELISM=1).stderr == ""
