"""A carrier and a platform thread that take turns spin briefly, and so spare two OS wake-ups.

That is how a script starts and joins one thread at a time. A carrier that has woken a platform
thread, and has nothing else to do, lingers for its answer. A platform thread that begins to wait
meanwhile relieves it, and lingers in its turn. Lingering only puts off a sleep, so it can lose no
wake-up, and a race on these variables costs only time.
"""

from collections.abc import Callable

_SPIN = 50e-6
_MOST_SKIPS = 256

spin_in_c: Callable[[float], bool] | None = None  # It tells whether another thread began to spin.
answer_expected = False  # A platform thread has been woken since a carrier was last idle.
_carrier_lingers = False
_skips = _skips_left = 0  # Each spin in vain doubles the number that are then left out.


def as_carrier() -> bool:
    """Call it before sleeping. Return whether the carrier has lingered."""
    global answer_expected, _carrier_lingers, _skips, _skips_left
    if spin_in_c is None or not answer_expected:
        return False
    answer_expected = False
    if _skips_left > 0:
        _skips_left -= 1
        return False
    _carrier_lingers = True
    was_relieved = spin_in_c(_SPIN)
    _carrier_lingers = False
    _skips = _skips_left = 0 if was_relieved else min(2 * _skips + 1, _MOST_SKIPS)
    return True


def as_platform_thread() -> None:
    """Call it before sleeping."""
    if spin_in_c is not None and _carrier_lingers:
        spin_in_c(_SPIN)
