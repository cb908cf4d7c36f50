"""The short way from an ordinary request's bytes to its `environ`, on gunicorn's C parser.

A request is ordinary if its whole head has arrived, the parser accepts it, its target is a plain
path, and no header is repeated or asks something of the server. Nothing is refused here: any other
request goes to gunicorn's own code, byte for byte.

Beyond the target, only a few facts decide what gunicorn makes of an ordinary request: its method,
version and peer, and headers such as `Host` and `X-Forwarded-Proto`. So gunicorn is shown a request
with those alone, once, and its result is the template for all that share them.
"""

import contextlib
import copy
import functools
import io
import logging
import re
import sys
from typing import Any

from gunicorn import config, util
from gunicorn.http import RequestParser, wsgi
from gunicorn.http.body import Body, LengthReader
from gunicorn.http.errors import ParseException
from gunicorn.http.unreader import SocketUnreader

from vthreads._servers.answering import Answerer
from vthreads._servers.isolation import name_thread
from vthreads._servers.peer import Peer
from vthreads._servers.response import Response, is_customized

try:
    import gunicorn_h1c
except ImportError:
    gunicorn_h1c = None

_OLDEST_PARSER = [0, 6, 14]  # Earlier ones let through some of what gunicorn refuses.
_MOST_TEMPLATES = 1024
_ASKS_THE_SERVER = frozenset({"HTTP_EXPECT", "HTTP_TRANSFER_ENCODING", "HTTP_UPGRADE"})
_NO_HEADERS = b"GET / HTTP/1.0\r\n\r\n"
# The target is printable ASCII with no fragment. The C parser alone would allow more spaces, and
# an empty first line.
_PLAIN_LINE = re.compile(rb'[!-~]+ (/[!"$-~]*) HTTP/1\.[01]\r\n')
_LONGEST_LENGTH = 18  # A `Content-Length` of more digits is unusual.
_error_log = logging.getLogger("gunicorn.error")


def has_parser() -> bool:
    version = re.findall(r"\d+", getattr(gunicorn_h1c, "__version__", ""))
    return [*map(int, version)] >= _OLDEST_PARSER


def are_possible(cfg: Any) -> bool:
    """Whether the settings leave any request ordinary. A `pre_request` hook may change anything."""
    return (
        getattr(cfg, "protocol", "http") == "http"
        and getattr(cfg, "http_parser", "auto") != "python"
        and cfg.pre_request is config.PreRequest.default
        and not _error_log.isEnabledFor(logging.DEBUG)  # That hook logs.
        and not is_customized()
    )


class _ErrorStream(io.RawIOBase):
    """`wsgi.errors`. It looks for the log's files at each write, since they may be reopened."""

    def __init__(self, cfg: object) -> None:
        self._cfg = cfg

    def write(self, data: object) -> None:
        with contextlib.ExitStack() as locks:  # A handler has no file while it is being reopened.
            for handler in _error_log.handlers:
                handler.acquire()
                locks.callback(handler.release)
            wsgi.WSGIErrorsWrapper(self._cfg).write(data)

    def close(self) -> None:
        """It stays open, because requests share it."""


class OrdinaryRequests:
    def __init__(self, cfg: Any, answerer: Answerer) -> None:
        self._cfg, self._answerer = cfg, answerer
        names = ["HOST", "CONNECTION", *cfg.secure_scheme_headers]
        self._deciding_names = [name.upper() for name in names if "_" not in name]
        self._deciding_keys = [f"HTTP_{name.replace('-', '_')}" for name in self._deciding_names]
        self._template = functools.lru_cache(_MOST_TEMPLATES)(self._make_template)
        self._limits = _limits_of(cfg)
        # The parser gives this many more fields than a head has lines, unless it joins headers that
        # are repeated, or drops those with an underscore.
        self._surplus = len(gunicorn_h1c.parse_to_wsgi_environ(_NO_HEADERS)) - 2

    def serve(self, peer: Peer, data: bytes) -> bool | None:
        """Return whether the connection may stay open, or None if the request is not ordinary."""
        try:
            fields = gunicorn_h1c.parse_to_wsgi_environ(data, None, None, "", *self._limits)
        except (gunicorn_h1c.ParseError, gunicorn_h1c.IncompleteError):
            return None
        line, length = _PLAIN_LINE.match(data), fields.get("CONTENT_LENGTH", "0")
        if not (
            line
            and len(fields) - self._surplus == data.count(b"\n", 0, fields["_consumed"])
            and fields.keys().isdisjoint(_ASKS_THE_SERVER)
            and length.isdecimal()
            and len(length) <= _LONGEST_LENGTH
        ):
            return None
        sock, address = peer.sock, peer.address
        has_port = type(address) is tuple
        request, environ = self._template(
            fields["REQUEST_METHOD"],
            fields["SERVER_PROTOCOL"],
            peer.server,
            (address[0], 0) if has_port else address,
            *map(fields.get, self._deciding_keys),
        )
        if request is None:
            return None

        peer.unread, unreader = data[fields.pop("_consumed") :], None
        environ, path = environ | fields, fields["PATH_INFO"]
        environ["wsgi.url_scheme"] = request.scheme
        environ["RAW_URI"], environ["gunicorn.socket"] = line[1].decode(), sock
        if "%" in path:
            environ["PATH_INFO"] = util.unquote_to_wsgi_str(path)
        if has_port:
            environ["REMOTE_PORT"] = str(address[1])
        if length != "0":
            unreader = SocketUnreader(sock)
            unreader.unread(peer.unread)
        environ["wsgi.input"] = body = Body(LengthReader(unreader, int(length)))

        answerer = self._answerer
        if answerer.shows_request or peer.proxy:
            request = self._whole_request(request, peer, data, body)
            environ.update(wsgi.proxy_environ(request))
        response = Response(request, sock, self._cfg)
        if "wsgi.early_hints" in environ:
            environ["wsgi.early_hints"] = response.send_early_hints
        name_thread(request.method, path)
        try:
            return answerer.answer(request, environ, response) and (
                unreader is None or peer.finish_body(body, unreader, answerer.keepalive)
            )
        except BaseException:
            peer.request = self._whole_request(request, peer, data, body)
            raise

    def _make_template(
        self, method: str, protocol: str, server: object, address: object, *values: str | None
    ) -> tuple[Any, dict[str, Any]]:
        """gunicorn's request and `environ` for these facts. The request is None if it refuses."""
        lines = [f"{method} / {protocol}"]
        headers = dict(zip(self._deciding_names, values, strict=True))
        lines += [f"{name}: {value}" for name, value in headers.items() if value is not None]
        head = "\r\n".join([*lines, "\r\n"]).encode("latin-1")
        try:
            request = next(RequestParser(self._cfg, [head], address))
            _, environ = wsgi.create(request, None, address, server, self._cfg)
        except ParseException:
            return None, {}
        if environ["SCRIPT_NAME"]:
            return None, {}
        environ["wsgi.multithread"] = True
        environ["wsgi.errors"] = _ErrorStream(self._cfg)
        return request, environ

    def _whole_request(self, template: Any, peer: Peer, data: bytes, body: object) -> Any:
        """The request as gunicorn would have made it, for logs and hooks."""
        request, head = copy.copy(template), gunicorn_h1c.parse_request(data, 0, *self._limits)
        request.uri = head["path"].decode()
        request.path, _, request.query = request.uri.partition("?")
        request.headers = [
            (name.decode().upper(), value.decode("latin-1")) for name, value in head["headers"]
        ]
        request.peer_addr = request.remote_addr = peer.address
        request.body, request.trailers = body, []
        request.req_number, request.proxy_protocol_info = peer.request_count, peer.proxy
        return request


def _limits_of(cfg: Any) -> tuple[int, ...]:
    """The parser's limits on the request line, the number of headers, and the size of each."""
    try:
        sample = next(RequestParser(cfg, [_NO_HEADERS], ""))
    except ParseException:
        return 1, 1, 1  # They leave no request ordinary.
    limits = sample.limit_request_line, sample.limit_request_fields, sample.limit_request_field_size
    return tuple(limit or sys.maxsize for limit in limits)
