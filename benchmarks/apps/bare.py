"""The least that an app can do, for WSGI and for ASGI: two bytes, or a megabyte at `/large`."""

from collections.abc import Awaitable, Callable
from typing import Any

_SMALL, _LARGE = b"ok", bytes(1_000_000)


def wsgi(environ: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
    if length := environ.get("CONTENT_LENGTH"):
        assert len(environ["wsgi.input"].read(int(length))) == int(length)
    body = _LARGE if environ["PATH_INFO"] == "/large" else _SMALL
    start_response("200 OK", [("Content-Type", "text/plain"), ("Content-Length", str(len(body)))])
    return [body]


async def asgi(
    scope: dict[str, Any],
    receive: Callable[[], Awaitable[dict[str, Any]]],
    send: Callable[[dict[str, Any]], Awaitable[None]],
) -> None:
    if scope["type"] != "http":
        return
    while scope["method"] == "POST" and (await receive()).get("more_body"):
        pass
    body = _LARGE if scope["path"] == "/large" else _SMALL
    headers = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
