"""Collections whose entries go stale unannounced are swept each time that they have doubled.

That keeps their size proportional to the live entries, at a constant cost for each addition.
"""

from collections.abc import Callable
from typing import Any, TypeVar

K = TypeVar("K")

FIRST_SWEEP = 64


def next_sweep(size: int) -> int:
    """The size at which to sweep again, given the size that a sweep has left."""
    return 2 * size + FIRST_SWEEP


def sweep(entries: dict[K, Any], is_stale: Callable[[K], bool]) -> int:
    """Remove stale keys, while other threads may add more. Return the size for the next sweep."""
    for key in filter(is_stale, entries.copy()):
        entries.pop(key, None)
    return next_sweep(len(entries))
