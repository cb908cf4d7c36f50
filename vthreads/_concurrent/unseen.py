"""A failure that is kept for whoever asks, and is reported if in the end nobody has."""

import logging
from collections.abc import Callable

Reporter = Callable[[BaseException], object]
_logger = logging.getLogger("vthreads")


class Unseen:
    """It lives as long as the handle through which `error` could still be asked for."""

    __slots__ = ("__weakref__", "_errors", "_reporter", "_source")

    def __init__(self, source: str, error: BaseException, reporter: Reporter | None = None) -> None:
        self._source = source
        self._errors = [error]  # An atomic pop takes it, so it is reported only once.
        self._reporter = reporter

    def dismiss(self) -> None:
        self._errors.clear()

    def report(self) -> None:
        try:
            error = self._errors.pop()
        except IndexError:
            return
        if self._reporter is None:
            _logger.error(
                "%s failed, and nobody asked for its result", self._source, exc_info=error
            )
            return
        try:
            self._reporter(error)
        except Exception:
            _logger.exception("the exception handler failed on %r from %s", error, self._source)

    __del__ = report
