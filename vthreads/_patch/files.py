"""`os` and `io`, and so `open` and `pathlib`. Files that are already open are reached too."""

import io
import os
import sys
from functools import partial

from vthreads._cpython.patching import rebind, replace, wrap
from vthreads._io.files import buffered, os_calls, raw_files
from vthreads._io.net import sendfile
from vthreads._speedups import fast_paths

_READING = ("read", "read1", "readinto", "readinto1", "peek")
_LINES = ("readline", "__next__")
_WRITING = ("write", "flush", "truncate")
_GUARDED = {
    io.BufferedReader: ("close", "seek", *_READING),
    io.BufferedWriter: ("close", "seek", *_WRITING),
    io.BufferedRandom: ("close", "seek", *_READING, *_LINES, *_WRITING),
}


def install(all_files: bool) -> None:
    # Sockets and child processes need these, whatever is chosen for files.
    for kind, names in _GUARDED.items():
        rebind(kind, buffered.GUARD, None)
        for name in names:
            wrap(kind, name, buffered.guarded)
    if sys.version_info < (3, 12, 4):  # a write drops what others wrote while it waited
        rebind(io.TextIOWrapper, buffered.GUARD, None)
        wrap(io.TextIOWrapper, "write", buffered.guarded)
    for name in _LINES:
        wrap(io.BufferedReader, name, buffered.guarded_lines)
    buffered.allow_unguarded_lines()
    replace(os, "close", os_calls.close)
    replace(os, "dup2", os_calls.dup2)
    if not all_files:
        return

    replace(os, "read", fast_paths.instead_of(os_calls.read, "read"))
    wrap(os, "write", partial(os_calls.directly, "write", os_calls.write))
    for name in ("pread", "readv", "preadv", "writev"):
        replace(os, name, getattr(os_calls, name))
    replace(os, "sendfile", sendfile.os_sendfile)
    replace(os, "open", os_calls.open_)
    wrap(os, "readinto", os_calls.readinto)
    wrap(os, "fsync", os_calls.sync)
    wrap(os, "fdatasync", os_calls.sync)
    for name in ("pwrite", "pwritev"):
        wrap(os, name, os_calls.write_at)
    rebind(io.FileIO, buffered.READER, None)
    rebind(io.FileIO, buffered.OPENER, None)
    rebind(io.FileIO, raw_files.SIZE, -1)
    replace(io.FileIO, "__init__", raw_files.init)
    wrap(io.FileIO, "write", partial(os_calls.directly, "write", raw_files.write))
    for name in ("read", "readall", "readinto", "close"):
        replace(io.FileIO, name, getattr(raw_files, name))
