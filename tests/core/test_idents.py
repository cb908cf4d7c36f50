"""A virtual thread's ident is safe to hand to pthreads, and is reused only after its thread."""

import sys

import pytest

from tests.support import program
from vthreads._core.idents import Idents


@pytest.mark.skipif(sys.platform != "linux", reason="it calls glibc's own functions")
def test_pthreads_can_be_given_an_ident():
    def script():
        import ctypes
        import threading

        import vthreads

        vthreads.patch_all()
        libc, room = ctypes.CDLL(None), ctypes.create_string_buffer(256)

        def work():
            me = ctypes.c_void_p(threading.get_ident())
            libc.pthread_setname_np(me, b"worker")
            libc.pthread_getname_np(me, room, 256)
            libc.pthread_getcpuclockid(me, room)
            libc.pthread_getschedparam(me, room, room)
            libc.pthread_getaffinity_np(me, 128, room)
            libc.pthread_kill(me, 0)
            return threading.current_thread().name

        print(*[vthreads.spawn(work).result() for _ in range(2)])

    assert program(script).stdout == "VirtualThread-1 VirtualThread-2\n"


def test_address_space_is_reused_but_never_a_live_threads_ident():
    live = []
    idents = Idents(lambda: live, bits=4)
    live.append(idents.next())
    later = [idents.next() for _ in range(1000)]
    assert live[0] not in later
    assert len(set(later)) <= 3 * 16
    assert idents.used == 1001 and idents.number_of(live[0]) == 1


def test_threads_get_the_same_idents_whoever_starts_them():
    @program
    def _():
        import itertools

        import vthreads
        from vthreads._core import next_ident, runtime

        def start_some():
            next(itertools.islice(runtime.idents._count, 2**20 - 10, None))  # near a mapping's end
            return [each for _ in range(10) for each in (vthreads.spawn(int).ident, next_ident())]

        numbers = list(map(runtime.idents.number_of, vthreads.run(start_some)))
        assert numbers == list(range(numbers[0], numbers[0] + 20)) and 2**20 in numbers
