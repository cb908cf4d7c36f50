"""Plays scripts of file calls and records all that they give.

Run as a program, it does so on the unpatched stdlib for each script pickled to its standard input.
"""

import array
import contextlib
import io
import os
import pickle
import sys
import tempfile
import warnings


def outcome(fn, *args, **kwargs):
    try:
        return fn(*args, **kwargs)
    except Exception as error:
        return type(error).__name__, getattr(error, "errno", None)


def _read_into(method, size):
    buffer = bytearray(size)
    return method(buffer), buffer


def _append(path, data):
    with open(path, "ab") as file:
        file.write(data)


SPECIAL = {
    "readinto": lambda file, size: _read_into(file.readinto, size),
    "lines": lambda file, count: [line for _, line in zip(range(count), file, strict=False)],
    "os.read": lambda file, size: os.read(file.fileno(), size),
    "os.pread": lambda file, size, offset: os.pread(file.fileno(), size, offset),
    "os.write": lambda file, data: os.write(file.fileno(), data),
    "grow": lambda file: _append(file.name, b"0123456789" * 9),
    "write": lambda file, text: file.write(text if hasattr(file, "encoding") else text.encode()),
}


def play(target, content, options, calls):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = where = os.path.join(folder, "file")
        if content is not None:
            with open(path, "wb") as file:
                file.write(content)
        if target == "full disk":
            where = "/dev/full"
        elif target == "closed pipe":
            read_end, where = os.pipe()
            os.close(read_end)
        file = outcome(open, where, **options)
        if isinstance(file, tuple):
            if target == "closed pipe":
                with contextlib.suppress(OSError):
                    os.close(where)
            return file
        record = [file.__class__.__name__]
        for name, *args in [*calls, ("close",)]:
            if name in SPECIAL:
                record.append(outcome(SPECIAL[name], file, *args))
            else:
                record.append(outcome(lambda n, a: getattr(file, n)(*a), name, args))
        if os.path.exists(path):
            with open(path, "rb") as file:
                record.append(file.read())
        return record


def misuse():
    """What each call gives for arguments that are wrong or unusual."""
    record = {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = os.path.join(folder, "file")
        with open(path, "wb") as file:
            file.write(b"0123456789\n" * 9)
        odd = [None, -1, 0, 3, 1.5, "3", 1 << 70, -(1 << 70), b"ab", bytearray(2), [], [b"ab"], [1]]
        odd += [memoryview(bytearray(8))[::2], array.array("i", [1, 2]), [bytearray(2)], "a\0"]
        for index, value in enumerate(odd):
            with open(path, "r+b", buffering=0) as raw, open(path, "r+b") as buffered:
                fd = raw.fileno()
                calls = [(os.read, fd, value), (os.write, fd, value), (os.readv, fd, value)]
                calls += [
                    (os.writev, fd, value),
                    (os.pread, fd, 2, value),
                    (os.pread, fd, value, 0),
                ]
                calls += [(os.pwrite, fd, value, 0), (os.preadv, fd, value, 0), (os.read, fd)]
                calls += [(io.FileIO, path, value), (os.open, path + "/", value), (io.FileIO,)]
                if value not in (0, 3, "3", b"ab"):  # which are descriptors or paths
                    calls += [(os.read, value, 1), (os.write, value, b"a"), (os.close, value)]
                    calls += [(os.fsync, value), (os.stat, value), (os.open, value, os.O_RDONLY)]
                    calls += [(io.FileIO, value), (os.pwrite, value, b"a", 0)]
                for stream in (raw, buffered):
                    names = ("read", "readinto", "write", "readline", "seek", "close")
                    calls += [(getattr(stream, name), value) for name in names]
                for number, call in enumerate(calls):
                    record[index, number, call[0].__name__] = outcome(*call)
        with open(path, "rb", buffering=0) as reader, open(path, "ab", buffering=0) as writer:
            record["read only"] = (
                outcome(reader.write, b"a"),
                outcome(os.write, reader.fileno(), b"a"),
            )
            record["write only"] = outcome(writer.read), outcome(writer.read, 1)
        record["closed"] = outcome(reader.read), outcome(writer.write, b"a"), outcome(reader.close)
        record["paths"] = outcome(open, folder), outcome(open, path + "x"), outcome(open, path, "x")
    return record


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        while True:
            name, args = pickle.load(sys.stdin.buffer)
            pickle.dump(globals()[name](*args), sys.stdout.buffer)
            sys.stdout.flush()
