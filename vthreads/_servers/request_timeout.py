"""`VTHREADS_REQUEST_TIMEOUT`: WSGI middleware that gives a request so long to begin its answer."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from threading import current_thread
from typing import Any

from gunicorn.workers.base_async import ALREADY_HANDLED

from vthreads._core import Alarm
from vthreads._os.unpatched import monotonic

_VARIABLE = "VTHREADS_REQUEST_TIMEOUT"
_PAGE = b"The server did not answer in time.\n"
_HEADERS = [("Content-Type", "text/plain"), ("Content-Length", str(len(_PAGE)))]
_NO_RESULT: list[bytes] = []

App = Callable[[dict[str, Any], Any], Iterable[bytes]]


def setting() -> float | None:
    text = os.environ.get(_VARIABLE, "").strip()
    try:
        seconds = float(text or 0)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        message = f"{_VARIABLE} is {text!r}; set it to a number of seconds, or 0 for no limit."
        raise RuntimeError(message)  # gunicorn prints this kind without a traceback.
    return seconds or None


class _Deadline(Alarm):
    """It stops a computation too, and is withdrawn once the answer's head is on its way."""

    __slots__ = ("_response",)

    def __init__(self, seconds: float, response: Any) -> None:
        super().__init__(monotonic() + seconds, force=True)
        self._response = response

    def due_at(self) -> float | None:
        return None if self._response.headers_sent else super().due_at()

    def is_missed(self) -> bool:
        return not (self.remaining() or self._response.headers_sent)


class _Begun:
    """An app's result, of which the first piece has been made already."""

    def __init__(self, result: Iterable[bytes]) -> None:
        self._result, pieces = result, iter(result)
        self._pieces = itertools.chain(list(itertools.islice(pieces, 1)), pieces)

    def __iter__(self) -> Iterator[bytes]:
        return self._pieces

    def close(self) -> None:
        _close(self._result)


def _close(result: object) -> None:
    if hasattr(result, "close"):
        result.close()


def limited(app: App, seconds: float, log: Any) -> App:
    def call(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ.get("HTTP_UPGRADE", "").lower() == "websocket":
            return app(environ, start_response)  # It answers on the socket, where we cannot see.
        response = start_response.__self__
        result: Iterable[bytes] = _NO_RESULT
        deadline = _Deadline(seconds, response)
        try:
            with deadline:
                result = app(environ, start_response)
                is_file = isinstance(result, environ["wsgi.file_wrapper"])
                if not is_file and result is not ALREADY_HANDLED:
                    result = _Begun(result)
            if result is ALREADY_HANDLED or not deadline.is_missed():
                return result
            log.error("Request timed out after %g s: %s", seconds, current_thread().name)
        except BaseException:
            if not deadline.is_missed():
                _finish(result)
                raise
            log.exception("Request timed out after %g s: %s", seconds, current_thread().name)
        _finish(result)
        # gunicorn adds the headers of a second call to those of the first.
        response.status, response.response_length, response.headers = None, None, []
        response.force_close()  # A part of the request's body may have been lost.
        start_response("504 Gateway Timeout", _HEADERS)
        return [_PAGE]

    return call


def _finish(result: object) -> None:
    """Django gives back its database connections when a response is closed, if it has made one."""
    if result is _NO_RESULT and (signals := sys.modules.get("django.core.signals")):
        signals.request_finished.send(sender=None)
    _close(result)
