"""Per-thread interpreter state that greenlet does not swap, moved with its virtual thread.

That is `threading.local` data, C extensions' per-thread data, the repr guard, trace and profile
functions with the event that they are handling, async-generator hooks, the depth of coroutine
origin tracking, asyncio's running loop, and the lazy imports in progress. These fields of CPython's
`PyThreadState` are blank on a carrier. A thread that has used any of them takes them with it when
it unmounts.

To keep that test short, it looks at only five fields. The functions that set the others put a mark
in the thread's dictionary, which is one of the five.

greenlet swaps the frames, the recursion depth, the exception being handled, the context, and the
lists of objects being freed. The remaining fields belong to the OS thread, or are caches.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType
from typing import Any, NamedTuple

from vthreads._cpython import capi, dead_locals, lazy_imports
from vthreads._cpython.layout import THREAD_STATE, THREAD_STATE_SIZE
from vthreads._cpython.patching import built_in, original, wrap
from vthreads._cpython.sections import INSIDE, TRACING, atomic_step

# These index a thread state's words.
PROFILE_FUNCTION = THREAD_STATE.profile_function // capi.WORD
TRACE_FUNCTION = PROFILE_FUNCTION + 1
_DICTIONARY = THREAD_STATE.dictionary // capi.WORD
_GENERATOR_HOOKS = THREAD_STATE.generator_hooks // capi.WORD
_LOCAL_KEY = THREAD_STATE.local_key and THREAD_STATE.local_key // capi.WORD
_HOOKS = (*range(PROFILE_FUNCTION, PROFILE_FUNCTION + 4), _GENERATOR_HOOKS, _GENERATOR_HOOKS + 1)

set_trace, _setprofile = built_in(sys, "settrace"), original(sys.setprofile)
_set_asyncgen_hooks = original(sys.set_asyncgen_hooks)
_get_origin_depth = original(sys.get_coroutine_origin_tracking_depth)
_set_origin_depth = original(sys.set_coroutine_origin_tracking_depth)
_dictionary_address = capi.function("PyThreadState_GetDict", ctypes.c_void_p)
_EVENT = TRACING + 1  # This int says which event a hook is handling. A debugger's jump needs it.
_MARK = "vthreads.has_rare_fields"
_any_marked = False
_SHADOW = "vthreads.shadow"  # A thread keeps its C thread-locals while its dictionary has this key.
NOTHING: Iterator[None] = iter(())  # `next(NOTHING, None)` raises an error that C has left set.

_Data = tuple[int, int, int]  # The dictionary, and the key and sentinel of `threading.local`.
_BLANK = (0, 0, 0)


class _Hooks(NamedTuple):
    pointers: list[int]
    loop: object
    task: object
    event: int
    origin_depth: int
    resolving: int  # The set of lazy imports, or 0.


Saved = tuple[_Data, _Hooks | None]


class _Either(tuple[object, object]):
    def __bool__(self) -> bool:
        return any(self)


def own_dictionary() -> dict[object, object]:
    """Where C code keeps its data for the current thread."""
    dictionary: dict[object, object] = capi.object_at(_dictionary_address())
    return dictionary


def mark_on_call(owner: object, name: str) -> None:
    """Patch a function that sets a field which `MovableState.in_use` does not cover."""

    def marking(setter: Callable[..., None]) -> Callable[..., None]:
        def call(*args: object, **kwargs: object) -> None:
            global _any_marked
            if any(value is not None for value in (*args, *kwargs.values())):
                _any_marked = own_dictionary()[_MARK] = True
            setter(*args, **kwargs)

        return call

    wrap(owner, name, marking)


class MovableState:
    """The calling OS thread's state. Only that thread may use it, and in an atomic section."""

    def __init__(self) -> None:
        self.address = capi.current_thread_state()
        self.words = capi.words(self.address, THREAD_STATE_SIZE // capi.WORD)
        self.ints = self.words.cast("B").cast("i")
        # Its one item records whether the thread is inside a section or a hook.
        self.section = self.ints[TRACING : TRACING + 1]
        # While hooks are set, call this before entering a section: 3.11 caches whether they run.
        self.suspend_hooks = partial(capi.enter_tracing, self.address)
        self._cell = CellType()
        self._cell_word = capi.words(id(self._cell) + capi.HEADER, 1)
        self._local = self.words[_LOCAL_KEY:] if _LOCAL_KEY else [0, 0]
        # Each of these is true while its field is set, and testing one costs no call.
        profile: object = self._flag(PROFILE_FUNCTION)
        trace: object = self._flag(TRACE_FUNCTION)
        if ctypes.sizeof(ctypes.c_longdouble) == 2 * capi.WORD:  # One test covers both.
            at = self.address + THREAD_STATE.profile_function
            profile, trace = ctypes.c_longdouble.from_address(at), False
        self._lazy = capi.words(self.address + lazy_imports.WORD * capi.WORD, 1)
        if lazy_imports.WORD:
            lazy = self._flag(lazy_imports.WORD)
            trace = lazy if trace is False else _Either((trace, lazy))
        self._hooked = profile, trace, self._flag(_GENERATOR_HOOKS)
        local = _LOCAL_KEY and self._flag(_LOCAL_KEY + 1)
        self.in_use = (*self._hooked, self._flag(_DICTIONARY), local)
        # On 3.11 the preemption request is a trace function, which stands in for the user's own.
        self.preemption_hook = -1
        self.displaced = 0

    def _flag(self, index: int) -> object:
        return ctypes.c_void_p.from_address(self.address + index * capi.WORD)

    def is_current(self) -> bool:
        """It is not while the thread runs a subinterpreter."""
        return capi.current_thread_state() == self.address

    @atomic_step
    def _swap_data(self, new: _Data) -> _Data:
        # There is no call or loop here, where a finalizer could find a key without its sentinel.
        words, local = self.words, self._local
        old = words[_DICTIONARY], local[0], local[1]
        words[_DICTIONARY], local[0], local[1] = new
        return old

    def _has_hooks(self) -> bool:
        if any(self._hooked):
            return True
        dictionary = _any_marked and self.words[_DICTIONARY]
        return bool(dictionary) and _MARK in capi.object_at(dictionary)

    def take(self) -> Saved:
        """Blank the state and return what it held. Each result must be `put` exactly once."""
        is_in_hook = self.section[0] % INSIDE
        hooks = self._take_hooks() if is_in_hook or self._has_hooks() else None
        return self._swap_data(_BLANK), hooks

    def put(self, saved: Saved) -> None:
        data, hooks = saved
        if (strays := self._swap_data(data)) != _BLANK:
            self._release(strays)
        if dead_locals.CAN_REMAIN and data[0]:
            dead_locals.sweep(self._object_at(data[0]))
        if hooks is not None:
            self._put_hooks(hooks)

    def _take_hooks(self) -> _Hooks:
        loop = task = None
        asyncio = sys.modules.get("_asyncio")
        if asyncio is not None and (loop := asyncio._get_running_loop()) is not None:
            if sys.version_info >= (3, 14):
                task = asyncio._swap_current_task(loop, None)
            asyncio._set_running_loop(None)
        words = self.words
        pointers = []
        for index in _HOOKS:
            word, words[index] = words[index], 0
            pointers.append(self.displaced if word == self.preemption_hook else word)
        if THREAD_STATE.cframe is not None:  # This clears 3.11's flag that some hook is set.
            capi.enter_tracing(self.address)
            capi.leave_tracing(self.address)
        origin_depth = _get_origin_depth()
        _set_origin_depth(0)
        return _Hooks(pointers, loop, task, self.ints[_EVENT], origin_depth, self._swap_lazy(0))

    def _swap_lazy(self, new: int) -> int:
        """An empty set is released, so that later switches need not move it."""
        if not lazy_imports.WORD:
            return 0
        old, self._lazy[0] = self._lazy[0], new
        if self._object_at(old):
            return old
        self._release((old, 0, 0))
        return 0

    def _put_hooks(self, hooks: _Hooks) -> None:
        # A hook that was set on all threads is also on an idle carrier, and must not leak.
        if self.words[TRACE_FUNCTION] not in (0, self.preemption_hook):
            set_trace(None)
        if self.words[PROFILE_FUNCTION]:
            _setprofile(None)
        if hooks.loop is not None:
            asyncio = sys.modules["_asyncio"]
            asyncio._set_running_loop(hooks.loop)
            if hooks.task is not None:
                asyncio._swap_current_task(hooks.loop, hooks.task)
        self.ints[_EVENT] = hooks.event
        _set_origin_depth(hooks.origin_depth)
        self._swap_lazy(hooks.resolving)
        # Each object goes back before its function.
        for index, word in reversed(list(zip(_HOOKS, hooks.pointers, strict=True))):
            self.words[index] = word

    def clear_hooks(self) -> None:
        if self._has_hooks():
            set_trace(None)
            _setprofile(None)
            _set_asyncgen_hooks(None, None)
            self._swap_lazy(0)
            _set_origin_depth(0)
            if (asyncio := sys.modules.get("_asyncio")) is not None:
                asyncio._set_running_loop(None)

    @atomic_step
    def _object_at(self, address: int) -> Any:
        """As `capi.object_at`, but quicker, and with None for NULL."""
        if not address:
            return None
        self._cell_word[0] = address
        found = self._cell.cell_contents
        self._cell_word[0] = 0
        return found

    def storage(self) -> tuple[dict[object, object] | None, object]:
        """The dictionary, and the sentinel whose death tells each `threading.local` of the end."""
        return self._object_at(self.words[_DICTIONARY]), self._object_at(self._local[1])

    # These end a thread. Those that release anything run finalizers, so call them in no section.

    @atomic_step
    def has_locals(self) -> bool:
        dictionary = self._object_at(self.words[_DICTIONARY]) or {}
        return bool(self._local[1]) or len(dictionary) > (_SHADOW in dictionary)

    @atomic_step
    def release_locals(self) -> None:
        """The dictionary stays in place meanwhile, so that finalizers find the thread's shadow."""
        local = self._local
        key, sentinel = local[0], local[1]
        local[0] = local[1] = 0
        self._release((0, key, sentinel))
        for name in list(self._object_at(self.words[_DICTIONARY]) or ()):
            if type(name) is not str or name != _SHADOW:
                self._drop(name)

    @atomic_step
    def release_shadow(self) -> None:
        if self.words[_DICTIONARY]:
            self._drop(_SHADOW)

    @atomic_step
    def _drop(self, name: object) -> None:
        try:
            self._object_at(self.words[_DICTIONARY]).pop(name, None)
            next(NOTHING, None)
        except BaseException:  # A C destructor has left it set, and CPython would drop it too.
            pass

    @atomic_step
    def blank(self) -> None:
        """Anything that is still stored is leaked, since its finalizers may only store more."""
        is_leaked = self.has_locals()
        data = self._swap_data(_BLANK)
        if not is_leaked:
            self._release(data)

    @atomic_step
    def _release(self, pointers: _Data) -> None:
        """A cell takes each reference over. From 3.14 a ctypes call would run audit hooks, and one
        that used a `threading.local` would leave more to release each time."""
        for pointer in filter(None, reversed(pointers)):
            self._cell_word[0] = pointer
            del self._cell.cell_contents


def _check_layout() -> None:
    """Compare the table with what CPython's own functions say, before anything is written."""
    address = capi.current_thread_state()
    words = capi.words(address, THREAD_STATE_SIZE // capi.WORD)
    ints = words.cast("B").cast("i")
    dictionary = _dictionary_address()
    before = ints[TRACING]
    capi.enter_tracing(address)
    during = ints[TRACING]
    capi.leave_tracing(address)
    limit = ints[THREAD_STATE.recursion_remaining // 4 + 1]
    if (limit, during, words[_DICTIONARY]) != (sys.getrecursionlimit(), before + 1, dictionary):
        raise ImportError("this Python's thread state is not laid out as vthreads expects.")


_check_layout()
