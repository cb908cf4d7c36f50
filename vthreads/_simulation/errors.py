"""How a simulation fails, and how its threads are stopped."""


class Deadlock(Exception):  # noqa: N818 (It is the field's word.)
    """Every simulated thread waits, and nothing is left that could wake one."""

    __module__ = "vthreads.testing"


class Counterexample(AssertionError):  # noqa: N818
    """A schedule that fails. `__cause__` is the failure, and `simulate(fn, seed)` repeats it."""

    __module__ = "vthreads.testing"

    def __init__(self, message: str, seed: int) -> None:
        super().__init__(message, seed)
        self.seed = seed

    def __str__(self) -> str:
        return str(self.args[0])


class LimitError(RuntimeError):
    """A simulation has gone on for so long that it seems never to end."""


class Unwind(SystemExit):
    """It ends a thread that outlives its run. No hook reports a `SystemExit`."""
