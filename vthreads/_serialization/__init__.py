"""Saving a running thread as bytes, and resuming it, perhaps in another process.

    threads     where a thread's own frames begin, and the thread that resumes them
    functions   finding a function's code by its name
    slots       what each value in a frame is for
    managers    which open `with` blocks may be saved
    pickling    the objects that frames hold
    makers      what the pickle calls to make them again
    envelope    the header and the checksum
    snapshot    all of those, put together

Only this file loads with vthreads. The rest, and cloudpickle, load at the first call.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vthreads._errors import SerializationError
from vthreads._threads.thread import Thread


def _snapshot() -> ModuleType:
    try:
        importlib.import_module("cloudpickle")
    except ImportError as error:
        raise SerializationError(
            "Saving and resuming threads needs cloudpickle; install vthreads[serialize]."
        ) from error
    return importlib.import_module("vthreads._serialization.snapshot")


def park_and_serialize(write: Callable[[bytes], object], keep_running: bool = False) -> Any:
    """Save the current thread, and call `write` with the bytes.

    The thread then ends, without running its `finally` blocks or `__exit__` methods, and its
    `result()` raises `Serialized`. With `keep_running` it goes on, and this call returns None. In a
    thread that `unpark_serialized` has made from the bytes, it returns the value given there.

    If saving fails with `SerializationError`, or `write` raises, the thread is as it was.
    """
    if not callable(write):
        raise TypeError(f"park_and_serialize() needs a function to take the bytes, not {write!r}")
    _snapshot().park(write, keep_running)


def unpark_serialized(data: bytes | bytearray | memoryview, value: object = None) -> Thread[Any]:
    """Start a virtual thread that goes on from where `data` was saved, with `value` as the result.

    As with pickle, loading runs code that the bytes choose. Never load bytes that you do not trust.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"unpark_serialized() needs bytes, not {type(data).__name__}")
    thread: Thread[Any] = _snapshot().unpark(bytes(data), value)
    return thread
