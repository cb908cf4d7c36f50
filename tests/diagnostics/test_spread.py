"""Picking a few threads that stand for them all."""

from collections import Counter

import pytest

from vthreads._diagnostics.spread import spread


def test_a_few_items_are_each_picked_once():
    assert list(spread("abc", 24, turn=7)) == [("a", 1), ("b", 1), ("c", 1)]
    assert list(spread("", 24)) == []


def test_over_many_turns_every_item_counts_equally():
    weights = Counter()
    for turn in range(2000):
        for item, weight in spread(range(250), 24, turn):
            weights[item] += weight / 2000
    assert [weights[item] for item in range(250)] == pytest.approx([1] * 250, rel=0.05)


def test_one_turn_does_not_fall_in_step_with_a_pattern():
    picked = Counter(item for item, _ in spread("abcd" * 100, 100))
    assert [picked[item] for item in "abcd"] == pytest.approx([25] * 4, abs=2)
