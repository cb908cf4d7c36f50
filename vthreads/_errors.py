"""The exceptions that vthreads adds."""


class Interrupted(BaseException):
    """Raised from a call that must wait, after `interrupt()` or when a `timeout()` runs out.

    Like `KeyboardInterrupt` it is no `Exception`, so retry loops in libraries let it through.
    """

    __module__ = "vthreads"

    _alarm: object = None  # the block that will turn this into its own error, if any


class Serialized(Exception):  # noqa: N818 (an outcome, like `Interrupted`)
    """The outcome of a thread that `park_and_serialize` has saved and ended."""

    __module__ = "vthreads"


class SerializationError(Exception):
    """A thread cannot be saved, or saved bytes cannot be resumed. The message says why."""

    __module__ = "vthreads"
