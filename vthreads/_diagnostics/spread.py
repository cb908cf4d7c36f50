"""Picks a few threads that stand for them all."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_GOLDEN = 0.6180339887


def scatter(number: int) -> float:
    """A fraction. Those of any run of numbers are spread evenly from 0 to 1, with no period."""
    return number * _GOLDEN % 1


def spread(items: Sequence[T], most: int, turn: int = 0) -> Iterator[tuple[T, float]]:
    """One item from each of `most` equal stretches, with how many items it stands for.

    Every nth item could fall in step with how threads were started. Over successive turns, all
    items are picked equally often. One turn may pick an item twice.
    """
    size = min(len(items), most)
    for n in range(size):
        step = len(items) / size
        yield items[int((n + scatter(n + turn)) * step)], step
