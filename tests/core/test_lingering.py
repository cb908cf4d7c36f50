"""A carrier spins for a platform thread's answer only while that pays."""

import pytest

import vthreads
from tests.support import PATIENCE, program
from vthreads._core import lingering
from vthreads._speedups import fast_paths


def test_spins_in_vain_become_rare_and_one_answer_brings_them_back():
    @program
    def _():
        from vthreads._core import lingering

        def spins_in(turns):
            spins = 0
            for _ in range(turns):
                lingering.answer_expected = True
                spins += lingering.as_carrier()
            return spins

        lingering.spin_in_c = lambda seconds: False
        assert not lingering.as_carrier()  # It has woken nobody.
        assert 5 < spins_in(1000) < 15
        lingering.spin_in_c = lambda seconds: True
        assert spins_in(1000) > 700


def test_a_spin_ends_when_another_thread_begins_one():
    vthreads.run(int)
    if not fast_paths.is_on():
        pytest.skip("the fast paths are off")
    spinner = vthreads.Thread.of_platform().start(lingering.spin_in_c, float(PATIENCE))
    while spinner.is_alive():
        lingering.spin_in_c(0.001)
    assert spinner.result() is True
