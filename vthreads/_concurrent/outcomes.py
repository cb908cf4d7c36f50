"""What a scope's block raises, once its children have ended.

`stop` is what the block itself raised or its owner's wait was ended by, unless that was the scope's
own doing. `failures` are the children's, and `late` is the error for a deadline that passed.
"""

from collections.abc import Sequence

from vthreads._core import postpone
from vthreads._errors import Interrupted

Error = BaseException | None


def group(errors: Sequence[Error]) -> Error:
    # One error can come twice: from its child, and from whoever asked for that child's result.
    distinct = {id(error): error for error in errors if error is not None}
    return BaseExceptionGroup("failures in a TaskScope", [*distinct.values()]) if distinct else None


def _because_of(error: BaseException, others: Sequence[Error]) -> BaseException:
    cause = group([other for other in others if other is not error])
    if cause is not None:
        error.__cause__ = cause
    return error


def of_all(stop: Error, failures: Sequence[BaseException], late: Error) -> Error:
    for error in (stop, *failures):
        if isinstance(error, (KeyboardInterrupt, SystemExit)):
            return _because_of(error, [stop, *failures])  # These do not work from inside a group.
    if not failures:
        return late if stop is None else stop
    if isinstance(stop, Interrupted):
        postpone(stop)  # Whoever handles the failures is still to be interrupted.
    if isinstance(stop, (Interrupted, GeneratorExit)):
        stop = None
    return group([*failures, stop, late])


def of_first_success(
    stop: Error, failures: Sequence[BaseException], late: Error, cancelled: bool
) -> Error:
    """Ordinary failures matter only if they are why there is no result."""
    if not all(isinstance(error, Exception) for error in failures):
        return of_all(stop, failures, late)
    if stop is not None:
        return stop
    if late is not None:
        return _because_of(late, failures)
    return None if cancelled else group(failures)
