"""Whether a carrier's recent tasks were so brief that it should keep new ones to itself.

The carrier keeps a locality credit, in seconds. A task that ends in its first turn adds the time by
which it was shorter than `BRIEF`, or subtracts its excess. A task that outlives its first turn
cancels the credit. The carrier keeps new tasks from when the credit is full until it has run out.
"""

BRIEF = 1e-5  # This is about what it costs to run a task on another core.
_FULL_CREDIT = 1e-3


class Locality:
    """Only its carrier uses it. Both methods return whether that should keep new tasks."""

    __slots__ = ("_credit", "_is_newest_alive", "_keeps")

    def __init__(self) -> None:
        self._credit = 0.0
        self._keeps = self._is_newest_alive = False

    def before_start(self) -> bool:
        if self._is_newest_alive:
            self._credit, self._keeps = 0.0, False
        self._is_newest_alive = True
        return self._keeps

    def after_only_turn(self, seconds: float) -> bool:
        self._is_newest_alive = False
        # One long turn alone may be a collection, or the kernel running something else.
        credit = self._credit + BRIEF - min(seconds, _FULL_CREDIT / 2)
        self._credit = min(max(credit, 0.0), _FULL_CREDIT)
        self._keeps = credit >= _FULL_CREDIT or (self._keeps and credit > 0)
        return self._keeps
