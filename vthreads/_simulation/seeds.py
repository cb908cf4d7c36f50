"""Seeds. Any whole number names a schedule, and some numbers spell one out.

Shrinking gives a schedule that no random choice would, so its seed lists the departures. Such a
seed is a row of small numbers followed by a checksum, which tells it from one that a user chose.
"""

import zlib
from collections.abc import Iterable
from random import Random

from vthreads._simulation.strategies import (
    Ambush,
    Departures,
    Position,
    Priorities,
    RandomWalk,
    Replay,
    Strategy,
)

_LISTED, _RANDOM = 0, 1  # The row begins with one of these.
_CHECK_BITS = 16
_DIGIT_BITS, _MORE = 3, 8  # A number is written in octal, with a bit for "more digits follow".
_DEPTHS = (2, 3)  # Every third run uses PCT, at these depths in turn.
MOST_LISTED = 200  # A seed for more departures would be too long to paste.


def _checksum(body: int) -> int:
    return zlib.crc32(hex(body).encode()) % (1 << _CHECK_BITS)


def _pack(numbers: Iterable[int]) -> int:
    body = 1
    for number in numbers:
        *leading, last = (int(digit) for digit in f"{number:o}")
        for digit in (*(_MORE | digit for digit in leading), last):
            body = body << _DIGIT_BITS + 1 | digit
    return body << _CHECK_BITS | _checksum(body)


def _unpack(seed: int) -> list[int]:
    """The row is empty if `seed` was not packed."""
    body, check = divmod(seed, 1 << _CHECK_BITS)
    if body <= 0 or check != _checksum(body):
        return []
    numbers, number = [], 0
    for digit in (int(each, 16) for each in f"{body:x}"[1:]):
        number = number << _DIGIT_BITS | digit % _MORE
        if digit < _MORE:
            numbers.append(number)
            number = 0
    return numbers


def listing(departures: Departures) -> int:
    """The seed of exactly this schedule."""
    return _pack([_LISTED, *(n for at, thread in departures.items() for n in (*at, thread))])


def for_run(seed: int, run: int, choices: int) -> int:
    """The seed of one run of a search, in a program that makes about so many choices."""
    return _pack([_RANDOM, zlib.crc32(hex(seed).encode()), run, choices])


def strategy_of(seed: int) -> Strategy:
    row = _unpack(seed)
    if row[:1] == [_LISTED] and len(row) % 4 == 1:
        starts = range(1, len(row), 4)
        return Replay({Position(*row[at : at + 3]): row[at + 3] for at in starts})
    random = Random(hex(seed))
    if row[:1] == [_RANDOM] and len(row) == 4:
        run, choices = row[2:]
    else:
        run, choices = seed, int(2 ** (3 + 5 * random.random()))
    round_number, turn = divmod(run, 3)
    if turn == 0:
        return Priorities(random, _DEPTHS[round_number % len(_DEPTHS)], choices)
    return RandomWalk(random) if turn == 1 else Ambush(random)
