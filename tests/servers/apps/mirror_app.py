"""A WSGI app that notes all that it sees, and answers in the way that its path's digits choose."""

import os
import sys
from pathlib import Path

notes = os.open("notes", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
Path("file").write_bytes(b"from a file\n" * 100)
TEXT = ("Content-Type", "text/plain")


def note(*facts):
    os.write(notes, f"{facts!a}\n".encode())


def sized(body, *headers, status="200 OK", length=None):
    def answer(environ, start):
        start(status, [TEXT, ("Content-Length", length or str(len(body))), *headers])
        return [body]

    return answer


def unsized(*pieces, status="200 OK"):
    def answer(environ, start):
        start(status, [TEXT])
        try:
            for piece in pieces:
                if isinstance(piece, Exception):
                    raise piece
                yield piece
        finally:
            note("closed")

    return answer


def by_write(environ, start):
    start("200 OK", [TEXT])(b"written")
    return [b" and returned"]


def from_file(environ, start):
    start("200 OK", [TEXT])
    return environ["wsgi.file_wrapper"](open("file", "rb"))


def with_hints(environ, start):
    environ.get("wsgi.early_hints", list)([("Link", "</a.css>; rel=preload")])
    return sized(b"hinted")(environ, start)


def changing_its_mind(environ, start):
    start("200 OK", [("X-First", "1")])
    try:
        raise ValueError
    except ValueError:
        start("500 Oops", [TEXT], sys.exc_info())
    return [b"sorry"]


def starting_twice(environ, start):
    start("200 OK", [])
    return sized(b"twice")(environ, start)


def giving(status, headers):
    def answer(environ, start):
        start(status, headers)
        return [b"given"]

    return answer


ANSWERS = [
    *[sized(b"ok")] * 12,
    sized(b""),
    sized(b"x" * 70_000),
    sized(b"cut short", length="3"),
    sized(b"ok", length=" 2 "),
    sized(b"ok", length="+2"),
    sized(b"ok", length="two"),
    sized(b"ok", ("content-length", "1")),
    sized(b"ok", ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("X-Empty", "")),
    sized(b"ok", ("X-Padded", " \ta b\t "), ("X-Latin", "caf\xe9")),
    sized(b"ok", ("X-Padded", " a ")),
    sized(b"ok", ("Connection", "close"), ("Server", "mine"), ("Transfer-Encoding", "gzip")),
    sized(b"ok", ("Connection", "upgrade"), ("Upgrade", "websocket"), status="101 Switching"),
    *[sized(b"ok", ("X-Split", f"a{end}Set-Cookie: b")) for end in ("\r\n", "\n", "\r", "\0")],
    *[sized(b"ok", (name, "a")) for name in ("X\r\nY", "X Y", "", "X:", b"X")],
    *[sized(b"ok", ("X", value)) for value in ("a\n", "\u20ac", "\x7f", 1, b"a", None)],
    *[sized(b"ok", status=status) for status in ("204 No Content", "304 Same", "404 No", "200")],
    *[sized(b"ok", status=status) for status in ("200 OK\r\nX: y", "OK", b"200 OK")],
    sized("text"),
    sized(bytearray(b"ok")),
    unsized(),
    unsized(b"", b"a", b"", b"bc"),
    unsized(b"a", status="204 No Content"),
    unsized(ValueError("early")),
    unsized(b"a", ValueError("late")),
    giving("200 OK", (("Content-Length", "5"),)),
    giving("200 OK", [["Content-Length", "5"]]),
    giving("200 OK", [("Content-Length", "5", "more")]),
    by_write,
    from_file,
    with_hints,
    changing_its_mind,
    starting_twice,
    lambda environ, start: 1 / 0,
]
READS = [
    lambda body: body.read(),
    lambda body: None,
    lambda body: body.read(3),
    lambda body: list(body),
]


def app(environ, start):
    seen = {key: value for key, value in environ.items() if isinstance(value, str | int | tuple)}
    seen["REMOTE_PORT"] = seen.get("REMOTE_PORT", "").isdigit()
    own = environ["gunicorn.socket"].getsockname()  # This differs between the two servers.
    if seen["SERVER_NAME"] == own:
        seen["SERVER_NAME"] = "own"
    if seen["SERVER_PORT"] == str(own[1]):
        seen["SERVER_PORT"] = "own"
    note(sorted(seen.items()), sorted(environ))
    if type(environ["wsgi.errors"]).__module__.startswith("vthreads"):
        note("the short way")
    number = int("".join(c for c in environ["PATH_INFO"] if c in "0123456789")[:4] or 0)
    note(READS[number % len(READS)](environ["wsgi.input"]))
    return ANSWERS[number // len(READS) % len(ANSWERS)](environ, start)
