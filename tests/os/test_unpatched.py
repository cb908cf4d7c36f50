"""The runtime's own timed sleeps always end."""

from tests.support import program


def test_a_timeout_that_runs_out_as_the_wait_begins_still_ends_it():
    def main():
        from vthreads._os.unpatched import Signal

        signal = Signal()
        for _ in range(3000):
            signal.send()
            assert signal.wait(1)
            assert not signal.wait(1e-6)

    program(main, timeout=15)
