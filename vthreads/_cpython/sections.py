"""Atomic sections: code that runs to its end, whatever happens to its thread meanwhile.

In C, taking a lock or waking a thread is one step. Ours are Python code, in which an exception can
come from a signal handler, a trace hook or the recursion limit, and in which a thread can be
preempted. Inside a function marked `@atomic`, and all that it calls:

- The thread is not preempted, and gets no forced exception.
- Signal handlers wait until the section has ended (see `signals.py`).
- Trace, profile and `sys.monitoring` hooks are off.
- Without the GIL, objects that other threads drop are not finalized (see `merge_queues.py`).
- There is room for `HEADROOM` more calls, whatever the recursion limit.

So an exception can land only before a section begins, after it has ended, and inside `call_out`,
through which it waits. The section is recorded in the thread state's count of hook calls in
progress, because CPython runs no hook while that is not 0.

A section costs about five calls. A function that makes only one change, in one C call, can use
`@atomic_step` instead. That is free, but it covers just the function's own frame, and it holds back
only signals and preemption.
"""

import _thread
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from mmap import MAP_PRIVATE, mmap
from types import CodeType, FrameType, FunctionType
from typing import ParamSpec, TypeVar, cast

from vthreads._config import FREE_THREADED
from vthreads._cpython import buffers, capi, merge_queues
from vthreads._cpython.layout import THREAD_STATE, THREAD_STATE_SIZE
from vthreads._cpython.patching import original

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])

INSIDE = 1 << 8  # A section adds this to the count. The bits below it remain CPython's.
HEADROOM = 50
get_ident: Callable[[], int] = original(_thread.get_ident)
_RLock, _acquire, _release = _thread.RLock, _thread.RLock.acquire, _thread.RLock.release

# These index a thread state's ints.
TRACING = THREAD_STATE.tracing // 4
_ROOM = THREAD_STATE.recursion_remaining // 4
_C_ROOM = (THREAD_STATE.c_recursion_remaining or THREAD_STATE.recursion_remaining) // 4
_PROFILE, _TRACE = THREAD_STATE.profile_function // 4, THREAD_STATE.profile_function // 4 + 2

_ALL_INTS = capi.memory(4, 1 << 56).cast("i")  # Int n - 1 is at address 4 * n.
_marked: dict[int, CodeType] = {}  # This is by id, since hashing a code object is slow.
# Asking CPython for the thread state costs as much as a section, so it is remembered for threads
# that say when they end. The second table is emptied during a fork, which ends threads unannounced.
_registered: dict[int, memoryview] = {}
_cached: dict[int, memoryview] = {}


def atomic_step(function: F) -> F:
    """Let no signal handler run, and no preemption happen, in this function's own frame."""
    code = function.__code__
    _marked[id(code)] = code
    return function


atomic_step(merge_queues.MergeQueue.divert)
atomic_step(merge_queues.MergeQueue.undivert)


def is_marked(code: CodeType) -> bool:
    return id(code) in _marked


@atomic_step
def is_atomic_at(frame: FrameType | None) -> bool:
    """Whether the calling thread, which was stopped in `frame`, must be left to go on."""
    return (frame is not None and id(frame.f_code) in _marked) or _ints()[TRACING] >= INSIDE


@atomic_step
def _thread_state_despite_audit_hooks() -> int:
    """From 3.14 a ctypes call runs audit hooks. A section inside such a hook gets a blank state,
    since asking again would recurse without end."""
    ident = get_ident()
    if ident in _asking:
        return _BLANK_STATE
    # Without the GIL a finalizer may run after any call, and must not be taken for such a hook.
    answers = map(operator.call, [capi.current_thread_state])
    try:
        _asking[ident] = None
        [state] = answers
    finally:
        del _asking[ident]
    return int(state)


thread_state = (
    _thread_state_despite_audit_hooks if sys.version_info >= (3, 14) else capi.current_thread_state
)
_asking: dict[int, None] = {}
_BLANK_STATE = buffers.hold_forever(mmap(-1, THREAD_STATE_SIZE, flags=MAP_PRIVATE))


@atomic_step
def _ints() -> memoryview:
    return _cached.get(get_ident()) or _ALL_INTS[capi.current_thread_state() // 4 - 1 :]


# The wrapper has its function's own parameters, because `*args` would double its cost and put C
# frames on the stack of every parked thread. It calls no Python code until it has made room.
_WRAPPER = """
def wrap(_body):
    def wrapper({parameters}):
        _state = _cached(_get_ident()) or _ALL_INTS[_current_thread_state() // 4 - 1 :]
        _outer = _state[{TRACING}]
        if _outer >= {INSIDE}:
            return _body({arguments})
        _room = None
        try:
            if _state[{ROOM}] < {HEADROOM}{or_no_c_room}:
                _room = _state[{ROOM}], _state[{C_ROOM}]
                _state[{ROOM}], _state[{C_ROOM}] = _room[0] + {HEADROOM}, _room[1] + {HEADROOM}
            if {has_cached_flag} and (_state[{TRACE}] or _state[{PROFILE}]):
                _enter_tracing(_current_thread_state())
            if {FREE_THREADED} and (_queue := _merge_queue(_get_ident())):
                try:
                    _state[{TRACING}] = _outer + 1
                    _queue.divert()
                    _state[{TRACING}] = _outer + {INSIDE}
                    return _body({arguments})
                finally:
                    _state[{TRACING}] = _outer + 1
                    _queue.undivert()
            _state[{TRACING}] = _outer + {INSIDE}
            return _body({arguments})
        finally:
            if {has_cached_flag} and (_state[{TRACE}] or _state[{PROFILE}]):
                _state[{TRACING}] = _outer + 1
                _leave_tracing(_current_thread_state())
            if _room:
                _state[{ROOM}], _state[{C_ROOM}] = _room
            _state[{TRACING}] = _outer
    return wrapper
"""
_CONSTANTS = {
    "FREE_THREADED": FREE_THREADED,
    "TRACING": TRACING,
    "INSIDE": INSIDE,
    "HEADROOM": HEADROOM,
    "ROOM": _ROOM,
    "C_ROOM": _C_ROOM,
    "TRACE": _TRACE,
    "PROFILE": _PROFILE,
    "or_no_c_room": f" or _state[{_C_ROOM}] < {HEADROOM}" if _C_ROOM != _ROOM else "",
    # Python 3.11 caches whether hooks are on, and only its own functions keep that up to date.
    "has_cached_flag": THREAD_STATE.cframe is not None,
}
_GLOBALS = {
    "__name__": __name__,
    "_cached": _cached.get,
    "_get_ident": get_ident,
    "_merge_queue": merge_queues.by_section.get,
    "_ALL_INTS": _ALL_INTS,
    "_current_thread_state": thread_state,
    "_enter_tracing": capi.enter_tracing,
    "_leave_tracing": capi.leave_tracing,
}


def find_thread_state_with(function: Callable[[], int]) -> None:
    """The compiled part has a quicker way than ctypes, and one that runs no audit hook."""
    _GLOBALS["_current_thread_state"] = capi.current_thread_state = function


@functools.cache
def _wrapper_for(count: int) -> Callable[[object], FunctionType]:
    names = ", ".join(f"_{index}" for index in range(count))
    source = _WRAPPER.format(parameters=names, arguments=names, **_CONSTANTS)
    made: dict[str, Callable[[object], FunctionType]] = {}
    exec(compile(source, __file__, "exec"), _GLOBALS, made)
    return made["wrap"]


def atomic(function: F) -> F:
    """Make each call of `function` an atomic section. It may have only positional parameters."""
    code = function.__code__
    if code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        raise TypeError(f"{code.co_qualname} must have only positional parameters to be atomic")
    count = code.co_argcount
    wrapper = _wrapper_for(count)(function)
    wrapper.__code__ = wrapper.__code__.replace(
        co_varnames=code.co_varnames[:count] + wrapper.__code__.co_varnames[count:],
        co_posonlyargcount=code.co_posonlyargcount,
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=_WRAPPER_LINE,
    )
    wrapper.__defaults__ = function.__defaults__
    return cast(F, atomic_step(functools.update_wrapper(wrapper, function)))


_WRAPPER_LINE = _ints.__code__.co_firstlineno + 9  # Tracebacks show the lines of `_WRAPPER`.


@atomic_step
def call_out(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Make a call as though outside the present section, so that it may raise anything.

    It keeps the section's headroom, so it is for waits and not for code that may recurse.
    """
    state = _ints()
    inside = state[TRACING]
    queue = FREE_THREADED and inside >= INSIDE and merge_queues.by_section.get(get_ident())
    try:
        if queue:
            state[TRACING] = inside % INSIDE + 1
            queue.undivert()
        state[TRACING] = inside % INSIDE
        if THREAD_STATE.cframe is not None and (state[_TRACE] or state[_PROFILE]):
            state[TRACING] += 1
            capi.leave_tracing(capi.current_thread_state())
        return _unmarked(function, args, kwargs)
    finally:
        if THREAD_STATE.cframe is not None and (state[_TRACE] or state[_PROFILE]):
            capi.enter_tracing(capi.current_thread_state())
        if queue:
            state[TRACING] = inside % INSIDE + 1
            queue.divert()
        state[TRACING] = inside


def _unmarked(function: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]) -> T:
    """A frame in which signal handlers may run, even if `function` is written in C."""
    return function(*args, **kwargs)


class Mutex:
    """A short critical section between OS threads. Hold it only inside an atomic section.

    Nothing inside one may park. It is reentrant, because a finalizer may run inside it.
    """

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = _RLock()

    @atomic_step
    def __enter__(self) -> None:
        _acquire(self._lock)

    @atomic_step
    def __exit__(self, *exc_info: object) -> None:
        _release(self._lock)


def register_thread() -> None:
    """Make this OS thread's sections cheaper. It must call `unregister_thread` before it ends."""
    ints = capi.memory(capi.current_thread_state(), THREAD_STATE_SIZE).cast("i")
    _registered[get_ident()] = _cached[get_ident()] = ints


def unregister_thread() -> None:
    _registered.pop(get_ident(), None)
    _cached.pop(get_ident(), None)
    merge_queues.close_own()


def stay_inside() -> None:
    """Make the rest of this OS thread's life one section."""
    register_thread()
    if queue := merge_queues.open_own():
        queue.divert()
    _ints()[TRACING] = INSIDE


def wait_idly(wait: Callable[[float | None], object], timeout: float | None) -> None:
    """After `stay_inside`: call `wait(timeout)`, while other threads free what this one made."""
    if (queue := merge_queues.by_section.get(get_ident())) is None:
        wait(timeout)
        return
    state = _ints()
    while not queue.idle(wait, timeout):
        try:
            state[TRACING] = 1
            queue.undivert()
        finally:
            queue.divert()
            state[TRACING] = INSIDE


def muted(run: Callable[[], object]) -> Callable[[], object]:
    """A new OS thread's function, which turns hooks off before the thread has a Python frame.

    From 3.12 cProfile has one stack for all threads. It would take a call that begins or ends on
    one of the runtime's threads for one of the profiled thread's.
    """
    steps = [
        functools.partial(next, map(action, iter(source, None)))
        for action, source in [
            (being_muted.add, get_ident),
            (capi.enter_tracing, capi.current_thread_state),
            (being_muted.discard, get_ident),
        ]
    ]
    return functools.partial(list, map(operator.methodcaller("__call__"), [*steps, run]))


being_muted: set[int] = set()  # An audit hook that runs on one of these finds no frame of ours.


def before_fork() -> None:
    _cached.clear()


def after_fork_in_parent() -> None:
    _cached.update(_registered)


def after_fork_in_child() -> None:
    merge_queues.after_fork()
    being_muted.clear()
    _registered.clear()
    _cached.clear()
    register_thread()
