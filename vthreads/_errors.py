"""The exceptions that vthreads adds."""


class Interrupted(BaseException):
    """Raised from a call that must wait, after `interrupt()` or when a `timeout()` runs out.

    Like `KeyboardInterrupt` it is no `Exception`, so retry loops in libraries let it through.
    """

    __module__ = "vthreads"

    _alarm: object = None  # This is the block that will turn it into its own error, if any.
    _forced = False  # This says whether it may also be raised in a computation.


def interruption(force: bool) -> Interrupted | type[Interrupted]:
    """What to give a task so that it is interrupted."""
    if not force:
        return Interrupted
    error = Interrupted()
    error._forced = True
    return error


def is_forced(error: object) -> bool:
    return isinstance(error, Interrupted) and error._forced


class Serialized(Exception):  # noqa: N818 (an outcome, like `Interrupted`)
    """The outcome of a thread that `park_and_serialize` has saved and ended."""

    __module__ = "vthreads"


class SerializationError(Exception):
    """A thread cannot be saved, or saved bytes cannot be resumed. The message says why."""

    __module__ = "vthreads"
