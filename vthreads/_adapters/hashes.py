"""Hashes and checksums. They release the GIL for a large input, so that call is compensated."""

import gc
from types import ModuleType

from vthreads._core import Shield, blocking
from vthreads._cpython.buffers import view_of
from vthreads._cpython.fast_wrappers import direct_call
from vthreads._io.calls import Call, Policy

LARGE = 1 << 21  # Hashing so many bytes takes a few milliseconds.


def _size(data: object) -> int:
    try:
        return view_of(data).nbytes  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return 0


def input_at(position: int) -> Policy:
    """For a call whose input is the argument at `position`, unless it is given by name."""

    def policy(original: Call) -> Call:
        def call(*args: object, **kwargs: object) -> object:
            if len(args) > position:
                data = args[position]
            else:
                data = kwargs.get("data", kwargs.get("string", kwargs.get("msg", b"")))
            if (len(data) if type(data) is bytes else data is not None and _size(data)) < LARGE:
                return original(*args, **kwargs) if kwargs else original(*args)
            with Shield():  # `gzip` adds to its checksum after it has written the data.
                return blocking(original, *args, **kwargs)

        return direct_call("if_small", original, call, position, LARGE, ())

    return policy


def rehash_constructors(module: ModuleType) -> None:
    """`hmac` looks a constructor up in this table, and patching a built-in changes its hash."""
    for table in gc.get_referents(module._constructors):
        entries = list(table.items())
        table.clear()
        table.update(entries)
