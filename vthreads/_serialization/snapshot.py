"""From a thread's frames to bytes, and back.

The pickle holds a tuple: the frames, outermost first; the exception that is being handled; and a
list with the `Thread` object, if anything refers to it. A frame is a tuple too:

    function    a position in the manifest's list of functions, or else a whole function
    offset      where its call is, in its bytecode
    kinds       a letter for each slot: "o" for an object, "i" for a raw number, "-" for nothing
    values      what the slots hold
"""

import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import NoReturn

from vthreads._core import atomic
from vthreads._cpython.frames import continuation
from vthreads._cpython.frames.call_path import NotResumableError, describe
from vthreads._cpython.frames.continuation import FrameState
from vthreads._cpython.frames.frame_slots import EMPTY, RawInt
from vthreads._errors import SerializationError
from vthreads._serialization import envelope, functions, managers, slots, threads
from vthreads._serialization.envelope import FunctionName, Manifest
from vthreads._serialization.pickling import Pickler
from vthreads._threads.thread import Thread

StoredFrame = tuple[int | FunctionType, int, str, list[object]]

_MOST_FAULTS = 5  # that one message lists


def park(write: Callable[[bytes], object], keep_running: bool) -> None:
    """The body of `park_and_serialize`, which is its caller."""
    try:
        frames = threads.own_frames(sys._getframe(1))
        data = _save(frames, sys.exception())
    except NotResumableError as error:
        raise SerializationError(f"Cannot save the thread: {error}.") from None
    write(data)
    if not keep_running:
        _end(frames)


@atomic
def _end(frames: Sequence[FrameType]) -> NoReturn:
    """This is atomic, or an exception could leave only some frames without their handlers."""
    continuation.disown(frames)
    raise threads.outcome(frames[0])


def _save(frames: Sequence[FrameType], handled: BaseException | None) -> bytes:
    states = continuation.capture(frames)
    slots.name_globals(states)
    names: list[FunctionName] = []
    known: dict[tuple[int, int], int | FunctionType] = {}
    stored: list[StoredFrame] = []
    for state in states:
        key = id(state.code), id(state.globals)
        if key not in known:
            known[key] = _refer_to(state, names)
        stored.append((known[key], state.offset, *_pack(state.slots)))
    pickler = Pickler(state.globals for state in states)
    try:
        pickler.dump((stored, handled, pickler.own_thread))
    except Exception as error:
        faults = "; ".join(_faults(frames, states, stored, handled)) or repr(error)
        raise SerializationError(f"Cannot save the thread: {faults}.") from error
    managers.refuse_those_of_libraries(frames, states)
    thread = threading.current_thread()
    manifest = Manifest(thread.name, bool(thread.daemon), names)
    return envelope.seal(manifest, pickler.output.getvalue())


def _refer_to(state: FrameState, names: list[FunctionName]) -> int | FunctionType:
    name = functions.name_of(state.code, state.globals)
    if name is None:
        return continuation.blank_function(state.code, state.globals)
    names.append(name)
    return len(names) - 1


def _pack(held: Sequence[object]) -> tuple[str, list[object]]:
    kinds = "".join("-" if s is EMPTY else "i" if type(s) is RawInt else "o" for s in held)
    return kinds, [int(s) if type(s) is RawInt else s for s in held if s is not EMPTY]


def _unpack(kinds: str, values: list[object]) -> list[object]:
    rest = iter(values)
    held = [EMPTY if kind == "-" else next(rest) for kind in kinds]
    return [
        RawInt(slot) if kind == "i" and isinstance(slot, int) else slot
        for kind, slot in zip(kinds, held, strict=True)
    ]


def _faults(
    frames: Sequence[FrameType],
    states: Sequence[FrameState],
    stored: Sequence[StoredFrame],
    handled: BaseException | None,
) -> list[str]:
    """Pickle the parts one by one, the innermost frame's first, to tell which are at fault."""
    parts: list[tuple[str, object]] = []
    for frame, state, (function, *_) in reversed(list(zip(frames, states, stored, strict=False))):
        place = describe(frame)
        parts += [
            (f"{role} {place}", value)
            for role, value in zip(slots.roles(state), state.slots, strict=True)
        ]
        parts.append((f"a global that is used by {place}", function))
    parts.append(("the exception that is being handled", handled))
    namespaces = [state.globals for state in states]
    pickler = Pickler(namespaces)
    faults: dict[str, None] = {}
    for title, value in parts:
        try:
            pickler.dump(value)
        except Exception as error:
            faults[f"{title} cannot be saved ({error})"] = None
            if len(faults) == _MOST_FAULTS:
                break
            pickler = Pickler(namespaces)  # the last one remembers objects that it did not finish
    return list(faults)


def unpark(data: bytes, value: object) -> Thread[object]:
    thread, resume = _load(data, value)  # so that only the frames hold their objects as they run
    threads.start(thread, resume)
    return thread


def _load(data: bytes, value: object) -> tuple[Thread[object], Callable[[], object]]:
    manifest, pickled = envelope.unseal(data)
    named = [functions.load(name, manifest.python) for name in manifest.functions]
    try:
        stored, handled, own_thread = pickle.loads(pickled)
    except Exception as error:
        raise envelope.refusal(f"an object that it holds cannot be loaded ({error!r})") from error
    try:
        states = [_state(each, named) for each in stored]
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
        raise envelope.refusal("the bytes are damaged: their frames and manifest differ") from error
    try:
        resume = continuation.rebuild(states, handled, value)
    except NotResumableError as error:
        raise envelope.refusal(str(error)) from None
    thread: Thread[object] = (
        own_thread[0] if own_thread else threads.blank(None, manifest.name, manifest.daemon)
    )
    return thread, resume


def _state(frame: StoredFrame, named: Sequence[tuple[CodeType, dict[str, object]]]) -> FrameState:
    function, offset, kinds, values = frame
    if isinstance(function, int):
        code, namespace = named[function]
    else:
        code, namespace = function.__code__, function.__globals__
    return FrameState(code, namespace, offset, _unpack(kinds, values))
