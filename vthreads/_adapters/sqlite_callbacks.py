"""A user's SQL functions, aggregates and collations, which may wait or compute for long.

A statement that names one is always compensated. But a view, a trigger or an index can hide one in
a statement that runs in place. If it waits there, its thread parks above SQLite's frames, as it
does in the progress handler. The call is noted, and that statement is compensated from then on.
"""

import functools

from vthreads._adapters.sqlite import takes_turn
from vthreads._adapters.sqlite_state import ConnectionState, note_callback, state_of
from vthreads._core import yield_if_overrun
from vthreads._io.calls import Call, Policy


def _noted(callback: Call, state: ConnectionState) -> Call:
    def call(*args: object) -> object:
        state.called_back = True
        if state.is_calling_in_place:
            yield_if_overrun()
        return callback(*args)

    return functools.update_wrapper(call, callback, updated=())  # Error reports name the callback.


def defines(position: int, keyword: str) -> Policy:
    """For a method whose argument at `position`, or with this name, SQLite will call."""

    def policy(original: Call) -> Call:
        in_turn = takes_turn(original)

        def call(connection: object, /, *args: object, **kwargs: object) -> object:
            name, state = args[0] if args else kwargs.get("name"), state_of(connection)
            state.has_callbacks = True
            if isinstance(name, str):
                note_callback(name)
            if len(args) > position and callable(callback := args[position]):
                args = (*args[:position], _noted(callback, state), *args[position + 1 :])
            elif callable(callback := kwargs.get(keyword)):
                kwargs[keyword] = _noted(callback, state)
            return in_turn(connection, *args, **kwargs)

        return call

    return policy
