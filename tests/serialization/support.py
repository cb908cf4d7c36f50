"""Saving and resuming within the test process."""

import pytest

import vthreads
from tests.support import PATIENCE, quiet

written = []  # a global, so that no frame holds it and it is not saved


def write(data):
    written.append(data)


def pause(**options):
    return vthreads.park_and_serialize(write, **options)


def bytes_of(thread):
    with pytest.raises(vthreads.Serialized):
        thread.result(PATIENCE)
    return written.pop()


def save(fn, /, *args, **kwargs):
    """The bytes of a thread that has run `fn` as far as its first `pause`."""
    return bytes_of(quiet().start(fn, *args, **kwargs))


def resume(data, value=None):
    return vthreads.unpark_serialized(data, value).result(PATIENCE)


def hop(fn, /, *args, value=None):
    """What `fn` returns when it moves to a new thread at every `pause`, of which it has some."""
    data = save(fn, *args)
    while True:
        try:
            return resume(data, value)
        except vthreads.Serialized:
            data = written.pop()


def refusal(fn, /, *args):
    with pytest.raises(vthreads.SerializationError) as caught:
        quiet().start(fn, *args).result(PATIENCE)
    assert not written
    return str(caught.value)
