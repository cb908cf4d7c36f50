"""Signal handlers wait for atomic sections, and are otherwise as they always were."""

import signal

import pytest

from tests.support import program
from vthreads._config import FREE_THREADED

IN_A_SECTION = """
import signal, sys, vthreads
from vthreads._core import atomic

def stop(number, frame):
    steps.append("handler")
    raise TimeoutError

@atomic
def section():
    signal.raise_signal(signal.SIGALRM)
    if sys.argv[2] == "restored":
        vthreads._cpython.signals._set_in_c(signal.SIGALRM, 0)
    steps.append("section")

steps = []
if sys.argv[1] == "early":
    signal.signal(signal.SIGALRM, stop)
    vthreads.patch_all()
elif sys.argv[1] == "late":
    vthreads.patch_all()
    signal.signal(signal.SIGALRM, stop)
else:
    import threading
    signal.signal(signal.SIGALRM, stop)
    patcher = threading.Thread(target=vthreads.patch_all)
    patcher.start()
    patcher.join()
    vthreads.yield_now()
assert signal.getsignal(signal.SIGALRM) is stop
try:
    section()
    print("too late")
except TimeoutError:
    print(*steps)
"""


@pytest.mark.parametrize("installed", ["early", "late", "early, patched by another thread"])
def test_a_handler_runs_as_the_section_ends(installed):
    assert program(IN_A_SECTION, installed, "kept").stdout.endswith("section handler\n")


def test_a_signal_is_not_sent_again_to_a_default_action():
    assert program(IN_A_SECTION, "late", "restored").stdout.endswith("section handler\n")


def test_a_signal_is_handled_at_the_first_turn_of_a_loop_that_makes_no_calls():
    def script():
        import _thread
        import itertools

        import vthreads

        vthreads.patch_all()
        turns = 0
        try:
            for _ in itertools.starmap(_thread.interrupt_main, [()] * 100):
                turns += 1
        except KeyboardInterrupt:
            print(turns)

    assert int(program(script).stdout) <= 1


@pytest.mark.parametrize("lines", [1, 200])
def test_a_handlers_exception_is_caught_by_the_block_around_a_loop(lines):
    """The jump at the end of this loop is outside the block on 3.13 and 3.14."""
    source = f"""
import _thread, vthreads
vthreads.patch_all()

class Signaller:
    __getitem__ = staticmethod(_thread.interrupt_main)

def loop(signaller, turns):
    try:
        while turns < 1000:
            turns += 1
            if turns == 1:
                {"signaller[2]; " * lines}
            if turns > 1:
                int()
    except KeyboardInterrupt:
        print("caught")

loop(Signaller(), 0)
"""
    assert program(source).stdout == "caught\n"


def test_a_handler_from_before_patching_keeps_what_c_put_in_front_of_it():
    def script():
        import faulthandler
        import signal

        import vthreads

        signal.signal(signal.SIGUSR1, lambda number, frame: print("handler"))
        faulthandler.register(signal.SIGUSR1, chain=True)
        vthreads.patch_all()
        signal.raise_signal(signal.SIGUSR1)

    done = program(script)
    assert done.stdout == "handler\n" and "most recent call first" in done.stderr


def test_ctrl_c_ends_a_read_that_blocks_in_c():
    def script():
        import os
        import signal

        import vthreads

        vthreads.patch_all()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        open(os.pipe()[0], "rb").readline()  # noqa: SIM115

    done = program(script, check=False)
    assert "KeyboardInterrupt" in done.stderr and done.returncode in (
        -signal.SIGINT,
        -signal.SIGALRM,
    )


@pytest.mark.skipif(not FREE_THREADED, reason="with the GIL no other thread clears the reminder")
def test_a_pending_call_that_cpython_forgets_does_not_hold_up_later_signals():
    def script():
        import signal

        import vthreads
        from vthreads._core import atomic
        from vthreads._cpython import capi

        vthreads.patch_all()
        seen = []
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(True))
        eval_breaker, calls_to_do = capi.words(capi.current_thread_state(), 4), 1 << 2

        @atomic
        def receive(forgotten):
            signal.raise_signal(signal.SIGUSR1)
            eval_breaker[3] &= ~forgotten

        for forgotten in (calls_to_do, 0):
            receive(forgotten)
            (lambda: None)()  # CPython looks for pending calls on entering a function.
            print(len(seen))

    assert program(script).stdout.split() == ["0", "2"]
