"""Without the GIL, what one OS thread lets go is freed by the one that made it, at any moment."""

import threading

from tests.support import PATIENCE, until, until_parked


def test_a_finalizer_on_an_idle_carrier_can_wait_for_a_parked_thread(alone, no_collection):
    lock, finalizing, finalized = threading.Lock(), threading.Event(), threading.Event()

    class Noisy:
        def __del__(self):
            finalizing.set()
            with lock:
                finalized.set()

    def hold():
        with lock:
            finalizing.wait()

    box = []
    alone(lambda: box.append(Noisy())).join()
    holder = alone(hold)
    until_parked(holder)
    until(lambda: holder._vthreads_task.carrier.state.name == "DOZING")
    box.clear()
    alone(int)
    assert finalized.wait(PATIENCE)
