"""The short way from an ordinary request's bytes to its `environ`, on gunicorn's C parser.

A request is ordinary if its whole head has arrived, the parser accepts it, its target is a plain
path, and no header is repeated or asks something of the server. Nothing is refused here: any other
request goes to gunicorn's own code, byte for byte.

Beyond the target, only a few facts decide what gunicorn makes of an ordinary request: its method,
version and peer, and headers such as `Host` and `X-Forwarded-Proto`. So gunicorn is shown a request
with those alone, once, and its result is the template for all that share them.
"""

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
_MOST_REMEMBERED = 1024  # It bounds the header names, and also the templates.
_UNUSUAL = ""  # This stands in for the key of a header that gunicorn must see.
_ASKS_THE_SERVER = {"EXPECT", "TRANSFER_ENCODING", "UPGRADE"}
# The target is printable ASCII with no fragment. The C parser alone would allow more spaces.
_PLAIN_LINE = re.compile(rb'[!-~]+ /[!"$-~]* HTTP/1\.[01]\r\n')
_LONGEST_LENGTH = 18  # A `Content-Length` of more digits is unusual.


def has_parser() -> bool:
    version = re.findall(r"\d+", getattr(gunicorn_h1c, "__version__", ""))
    return [*map(int, version)] >= _OLDEST_PARSER


def are_possible(cfg: Any) -> bool:
    """Whether the settings leave any request ordinary. A `pre_request` hook may change anything."""
    return (
        getattr(cfg, "protocol", "http") == "http"
        and getattr(cfg, "http_parser", "auto") != "python"
        and cfg.pre_request is config.PreRequest.default
        and not logging.getLogger("gunicorn.error").isEnabledFor(logging.DEBUG)  # That hook logs.
        and not is_customized()
    )


class _Keys(dict[bytes, str]):
    """The key in `environ` for each header's name."""

    def __missing__(self, name: bytes) -> str:
        key = name.decode().upper().replace("-", "_")
        if b"_" in name or key in _ASKS_THE_SERVER:
            key = _UNUSUAL
        elif key not in ("CONTENT_LENGTH", "CONTENT_TYPE"):
            key = f"HTTP_{key}"
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        self[name] = key
        return key


class _ErrorStream(io.RawIOBase):
    """`wsgi.errors`. It looks for the log's files at each write, since they may be reopened."""

    def __init__(self, cfg: object) -> None:
        self._cfg = cfg

    def write(self, data: object) -> None:
        wsgi.WSGIErrorsWrapper(self._cfg).write(data)

    def close(self) -> None:
        """It stays open, because requests share it."""


class OrdinaryRequests:
    def __init__(self, cfg: Any, answerer: Answerer) -> None:
        self._cfg, self._answerer, self._keys = cfg, answerer, _Keys()
        self._deciding_names = ["HOST", "CONNECTION", *cfg.secure_scheme_headers]
        self._deciding_keys = [self._keys[name.encode()] for name in self._deciding_names]
        self._template = functools.lru_cache(_MOST_REMEMBERED)(self._make_template)
        self._limits = _limits_of(cfg)

    def serve(self, peer: Peer, data: bytes) -> bool | None:
        """Return whether the connection may stay open, or None if the request is not ordinary."""
        try:
            head = gunicorn_h1c.parse_request(data, 0, *self._limits)
        except (gunicorn_h1c.ParseError, gunicorn_h1c.IncompleteError):
            return None
        method, target, headers, keys = head["method"], head["path"], head["headers"], self._keys
        fields = {keys[name]: value.decode("latin-1") for name, value in headers}
        length = fields.get("CONTENT_LENGTH", "0")
        if not (
            len(fields) == len(headers)
            and _UNUSUAL not in fields
            and length.isdecimal()
            and len(length) <= _LONGEST_LENGTH
            and _PLAIN_LINE.match(data)
        ):
            return None
        sock, address = peer.sock, peer.address
        has_port = type(address) is tuple
        request, environ = self._template(
            method,
            head["minor_version"],
            peer.server,
            (address[0], 0) if has_port else address,
            *map(fields.get, self._deciding_keys),
        )
        if request is None:
            return None

        environ = environ | fields
        environ["RAW_URI"] = uri = target.decode()
        path, _, environ["QUERY_STRING"] = uri.partition("?")
        environ["PATH_INFO"] = util.unquote_to_wsgi_str(path) if "%" in path else path
        environ["gunicorn.socket"] = sock
        if has_port:
            environ["REMOTE_PORT"] = str(address[1])
        peer.unread, unreader = data[head["consumed"] :], None
        if length != "0":
            unreader = SocketUnreader(sock)
            unreader.unread(peer.unread)
        environ["wsgi.input"] = body = Body(LengthReader(unreader, int(length)))

        answerer = self._answerer
        if answerer.shows_request or peer.proxy:
            request = _whole_request(request, peer, head, body)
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
            peer.request = _whole_request(request, peer, head, body)
            raise

    def _make_template(
        self, method: bytes, minor: int, server: object, address: object, *values: str | None
    ) -> tuple[Any, dict[str, Any]]:
        """gunicorn's request and `environ` for these facts. The request is None if it refuses."""
        lines = [f"{method.decode()} / HTTP/1.{minor}"]
        headers = dict(zip(self._deciding_names, values, strict=True))
        lines += [f"{name}: {value}" for name, value in headers.items() if value is not None]
        head = "\r\n".join([*lines, "\r\n"]).encode("latin-1")
        try:
            parser = RequestParser(self._cfg, [head], address)
            request = next(parser)
            _, environ = wsgi.create(request, None, address, server, self._cfg)
        except ParseException:
            return None, {}
        if environ["SCRIPT_NAME"]:
            return None, {}
        environ["wsgi.multithread"] = True
        environ["wsgi.errors"] = _ErrorStream(self._cfg)
        return request, environ


def _limits_of(cfg: Any) -> tuple[int, ...]:
    """The parser's limits on the request line, the number of headers, and the size of each."""
    try:
        sample = next(RequestParser(cfg, [b"GET / HTTP/1.0\r\n\r\n"], ""))
    except ParseException:
        return 1, 1, 1  # They leave no request ordinary.
    limits = sample.limit_request_line, sample.limit_request_fields, sample.limit_request_field_size
    return tuple(limit or sys.maxsize for limit in limits)


def _whole_request(template: Any, peer: Peer, head: dict[str, Any], body: object) -> Any:
    """The request as gunicorn would have made it, for logs and hooks."""
    request = copy.copy(template)
    request.uri = head["path"].decode()
    request.path, _, request.query = request.uri.partition("?")
    request.headers = [
        (name.decode().upper(), value.decode("latin-1")) for name, value in head["headers"]
    ]
    request.peer_addr = request.remote_addr = peer.address
    request.body, request.trailers = body, []
    request.req_number, request.proxy_protocol_info = peer.request_count, peer.proxy
    return request
