"""A carrier and a platform thread that take turns spin briefly, and so save two OS wake-ups.

That happens when the main thread hands out one job at a time and waits for each result, which the
spin-wait makes four times as fast. A carrier that has woken a platform thread, and has nothing
else to do, spins for its answer. A platform thread that begins to wait meanwhile ends that spin,
and spins in its turn. On one core a spin is pure loss, so failed spins back off exponentially.

A spin only puts off a sleep, so it can lose no wake-up. A race on these variables costs only time.
"""

from collections.abc import Callable

_SPIN = 50e-6
_MOST_SKIPS = 256

spin_in_c: Callable[[float], bool] | None = None  # It tells whether another thread began to spin.
answer_expected = False  # A platform thread has been woken since a carrier was last idle.
_is_carrier_spinning = False
_skips = _skips_left = 0  # Each failed spin doubles the number that are then left out.


def as_carrier() -> bool:
    """Call it before sleeping. Return whether the carrier has spun."""
    global answer_expected, _is_carrier_spinning, _skips, _skips_left
    if spin_in_c is None or not answer_expected:
        return False
    answer_expected = False
    if _skips_left > 0:
        _skips_left -= 1
        return False
    _is_carrier_spinning = True
    was_answered = spin_in_c(_SPIN)
    _is_carrier_spinning = False
    _skips = _skips_left = 0 if was_answered else min(2 * _skips + 1, _MOST_SKIPS)
    return True


def as_platform_thread() -> None:
    """Call it before sleeping."""
    if spin_in_c is not None and _is_carrier_spinning:
        spin_in_c(_SPIN)
