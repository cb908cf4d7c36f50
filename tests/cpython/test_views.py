"""Without the GIL, CPython miscounts the views that several threads make of one view."""

import pytest

import vthreads
from tests.support import results
from vthreads._config import FREE_THREADED
from vthreads._cpython import capi
from vthreads._io.files.os_calls import size_of

pytestmark = pytest.mark.skipif(not FREE_THREADED, reason="the GIL guards the count")


def count_of(view):
    managed_buffer = capi.words(id(view) + capi.HEADER, 2)[1]
    return capi.words(managed_buffer + capi.HEADER, 2)[1]


def test_the_runtimes_view_of_memory_is_far_from_being_released():
    assert count_of(capi.memory(1, 1)) > 1 << 40


def test_a_programs_view_can_be_written_from_by_many_threads():
    shared = memoryview(bytes(100))

    def measure():
        return {size_of([shared], writable=False) for _ in range(100_000)}

    threads = [vthreads.Thread.of_platform().start(measure) for _ in range(2)]
    assert results(threads) == [{100}, {100}]
    assert count_of(shared) == 1
    shared.release()
