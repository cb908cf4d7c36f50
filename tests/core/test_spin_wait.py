"""A carrier spins for a platform thread's answer only while that pays."""

import pytest

import vthreads
from tests.support import PATIENCE, program
from vthreads._core import spin_wait
from vthreads._speedups import fast_paths


def test_spins_in_vain_become_rare_and_one_answer_brings_them_back():
    @program
    def _():
        from vthreads._core import spin_wait

        def spins_in(turns):
            spins = 0
            for _ in range(turns):
                spin_wait.answer_expected = True
                spins += spin_wait.as_carrier()
            return spins

        spin_wait.spin_in_c = lambda seconds: False
        assert not spin_wait.as_carrier()  # It has woken nobody.
        assert 5 < spins_in(1000) < 15
        spin_wait.spin_in_c = lambda seconds: True
        assert spins_in(1000) > 700


def test_a_spin_ends_when_another_thread_begins_one():
    vthreads.run(int)
    if not fast_paths.is_on():
        pytest.skip("the fast paths are off")
    spinner = vthreads.Thread.of_platform().start(spin_wait.spin_in_c, float(PATIENCE))
    while spinner.is_alive():
        spin_wait.spin_in_c(0.001)
    assert spinner.result() is True
