"""gunicorn's response, with fewer sends and less repeated work. Every rule stays gunicorn's."""

import functools
from collections.abc import Iterable
from typing import Any

from gunicorn.http import wsgi

from vthreads._os.unpatched import time

_LARGEST_JOIN = 65536  # Copying a larger body would cost more than a send of its own.
_Base = wsgi.Response


class _Buffer(list[bytes]):
    """It stands in for the socket, and keeps what is sent."""

    __slots__ = ()

    sendall = list.append


class _Openings(dict[tuple[object, ...], list[str]]):
    """The lines that heads begin with, for the one second that their `Date` names."""

    second = 0


_openings = _Openings()


@functools.lru_cache(maxsize=1024, typed=True)
def _effect_of(name: str, value: str) -> Any:
    """A response to which gunicorn has applied this header alone. Most recur in every answer."""
    response = _Base(None, None, None)
    response.process_headers([(name, value)])
    return response


class Response(_Base):  # type: ignore[misc, valid-type]
    sock: Any
    headers: list[tuple[str, str]]

    def process_headers(self, headers: Iterable[tuple[str, str]]) -> None:
        for name, value in headers:
            effect = _effect_of(name, value)
            self.headers += effect.headers
            if effect.response_length is not None:
                self.response_length = effect.response_length
            if effect.upgrade:
                self.upgrade = True

    def is_chunked(self) -> bool:
        # The first test only saves reading gunicorn's settings, which is slow.
        return self.response_length is None and bool(_Base.is_chunked(self))

    def default_headers(self) -> list[str]:
        second = int(time.time())
        if second != _openings.second:
            _openings.clear()
            _openings.second = second
        key = self.status, self.req.version, self.chunked, self.upgrade, self.should_close()
        lines = _openings.get(key)
        if lines is None:
            lines = _openings[key] = _Base.default_headers(self)
        return lines.copy()

    def write(self, data: bytes) -> None:
        """Send the head along with the first piece of the body."""
        if self.headers_sent or type(data) is not bytes or len(data) > _LARGEST_JOIN:
            _Base.write(self, data)
            return
        sock = self.sock
        self.sock = buffer = _Buffer()
        try:
            _Base.write(self, data)
        finally:
            self.sock = sock
        sock.sendall(b"".join(buffer))

    def send_early_hints(self, headers: object) -> None:
        wsgi._make_early_hints_callback(self.req, self.sock, self)(headers)


def is_customized() -> bool:
    """Whether the user has changed gunicorn's response, as some do to hide the `Server` header."""
    return not (
        wsgi.Response is _Base
        and _Base.default_headers.__module__ == _Base.process_headers.__module__ == wsgi.__name__
    )
