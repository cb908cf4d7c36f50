"""A user's SQL functions, aggregates and collations: no thread is switched out inside one.

A statement that names one is always compensated, so that it may wait as on any OS thread. But a
view, a trigger or an index can hide one in a statement that runs in place, and there it is pinned.
"""

import functools

from vthreads._core import Pinned
from vthreads._io.calls import Call
from vthreads._libraries.sqlite import takes_turn
from vthreads._libraries.sqlite_state import note_callback


def _named_as(callback: Call, stand_in: Call) -> Call:
    """Error reports name the callback."""
    return functools.update_wrapper(stand_in, callback, updated=())


def _pinned(callback: Call) -> Call:
    def call(*args: object) -> object:
        with Pinned():
            return callback(*args)

    return _named_as(callback, call)


class _PinnedAggregate:
    def __init__(self, make: Call) -> None:
        self._aggregate = _pinned(make)()

    def __getattr__(self, name: str) -> Call:
        return _pinned(getattr(self._aggregate, name))


def _pinned_aggregate(make: Call) -> Call:
    return _named_as(make, lambda: _PinnedAggregate(make))


def _defines(original: Call, keyword: str, position: int, pin: Call) -> Call:
    in_turn = takes_turn(original)

    def call(connection: object, /, *args: object, **kwargs: object) -> object:
        name = args[0] if args else kwargs.get("name")
        if isinstance(name, str):
            note_callback(name)
        if len(args) > position and callable(args[position]):
            args = (*args[:position], pin(args[position]), *args[position + 1 :])
        elif callable(kwargs.get(keyword)):
            kwargs[keyword] = pin(kwargs[keyword])
        return in_turn(connection, *args, **kwargs)

    return call


def defines_function(original: Call) -> Call:
    return _defines(original, "func", 2, _pinned)


def defines_collation(original: Call) -> Call:
    return _defines(original, "callback", 1, _pinned)


def defines_aggregate(original: Call) -> Call:
    return _defines(original, "aggregate_class", 2, _pinned_aggregate)
