"""Per-thread interpreter state that greenlet does not swap, moved with its virtual thread.

That is `threading.local` data, C extensions' per-thread data, the repr guard, trace and profile
functions, async-generator hooks and asyncio's running loop. All but the last are pointers in
CPython's `PyThreadState`, which is blank on a carrier. A thread that has used any of them takes the
pointers with it when it unmounts; the others pay for one comparison.

The offsets differ between releases, so they are found by setting each field through its public
function and looking for the value.
"""

import _thread
import ctypes
import functools
import gc
import sys
from typing import Any, NamedTuple

from vthreads._os import capi
from vthreads._os.sections import atomic_step

_SEARCHED_WORDS = 64
_enter_tracing = capi.function("PyThreadState_EnterTracing", None, ctypes.c_void_p)
_leave_tracing = capi.function("PyThreadState_LeaveTracing", None, ctypes.c_void_p)
_get_dict = capi.function("PyThreadState_GetDict", ctypes.c_void_p)
_REFRESH_TRACING = sys.version_info < (3, 12)  # 3.11 caches whether any hook is set


class Layout(NamedTuple):
    """Indexes into `PyThreadState`: `tracing` counts in ints, the others in words."""

    tracing: int
    profile_function: int
    trace_function: int
    data: tuple[int, ...]  # the dict; from 3.13, the key and sentinel of `threading.local` too
    generator_hooks: tuple[int, int]

    @property
    @atomic_step
    def hooks(self) -> tuple[int, ...]:
        first = self.profile_function  # then the trace function, and an object for each
        return (first, first + 1, first + 2, first + 3, *self.generator_hooks)


@functools.cache
@atomic_step
def layout() -> Layout:
    """Find the fields. Call it first on a new OS thread, whose state it leaves used."""
    address = capi.current_thread_state()
    words = capi.words(address, _SEARCHED_WORDS)

    @atomic_step
    def find(*values: int) -> int:
        return next(index for index, word in enumerate(words) if word in values)

    @atomic_step
    def marker(*args: object) -> None:
        pass

    ints = words.cast("B").cast("i")[:24]
    before = ints.tolist()
    for _ in range(77):
        _enter_tracing(address)
    tracing = next(i for i, value in enumerate(ints.tolist()) if (before[i], value) == (0, 77))
    for _ in range(77):
        _leave_tracing(address)

    sys.set_asyncgen_hooks(firstiter=marker)
    first_iteration = find(id(marker))
    sys.set_asyncgen_hooks(firstiter=None)
    sys.setprofile(marker)
    profile_object = find(id(marker))
    sys.setprofile(None)

    data = [find(_get_dict())]
    if sys.version_info >= (3, 13):
        local = _thread._local()
        tables = [each for each in gc.get_referents(local) if type(each) is dict]
        key = find(*[id(key) for table in tables for key in table])
        data += key, key + 1
    hooks = (first_iteration, first_iteration + 1)
    return Layout(tracing, profile_object - 2, profile_object - 1, tuple(data), hooks)


@atomic_step
def hide_from_tools() -> None:
    """Keep the calling OS thread's events from profilers, which from 3.12 see every thread's."""
    _enter_tracing(capi.current_thread_state())


Saved = tuple[tuple[int, int, int], Any]
_BLANK = (0, 0, 0)


class ThreadState:
    """The calling OS thread's state. Only that thread may use this object."""

    @atomic_step
    def __init__(self) -> None:
        self.address: int = capi.current_thread_state()
        self.layout = fields = layout()
        self.words = capi.words(self.address, _SEARCHED_WORDS)
        self.ints = self.words.cast("B").cast("i")
        self._dict, self._hooks = fields.data[0], fields.hooks
        self._local: Any = self.words[fields.data[1] :] if fields.data[1:] else [0, 0]
        # Each mark is true while its field is set; testing one costs no call.
        profile, trace = self._mark(fields.profile_function), self._mark(fields.trace_function)
        if ctypes.sizeof(ctypes.c_longdouble) == 2 * capi.WORD:  # one test covers both
            profile, trace = ctypes.c_longdouble.from_address(ctypes.addressof(profile)), False
        self._hooked = profile, trace, self._mark(fields.generator_hooks[0])
        local_key = len(fields.data) > 1 and self._mark(fields.data[-1])
        self.marks = (*self._hooked, self._mark(fields.data[0]), local_key)
        # 3.11 only: the runtime's trace function, and the user's one that it stands in for.
        self.tripwire = -1
        self.displaced = 0

    @atomic_step
    def _mark(self, index: int) -> Any:
        return ctypes.c_void_p.from_address(self.address + index * capi.WORD)

    @atomic_step
    def _swap_data(self, new: tuple[int, int, int]) -> tuple[int, int, int]:
        # No call or loop, where a finalizer could run and find a key without its sentinel.
        words, local = self.words, self._local
        old = words[self._dict], local[0], local[1]
        words[self._dict], local[0], local[1] = new
        return old

    @atomic_step
    def take(self) -> Saved:
        """Blank the state and return what it held. Each result must be `put` exactly once."""
        hooks = self._take_hooks() if any(self._hooked) else None
        return self._swap_data(_BLANK), hooks

    @atomic_step
    def put(self, saved: Saved) -> None:
        data, hooks = saved
        if (strays := self._swap_data(data)) != _BLANK:
            _release(strays)
        if hooks is not None:
            self._put_hooks(*hooks)

    @atomic_step
    def _take_hooks(self) -> tuple[list[int], int, Any, Any]:
        loop = task = None
        asyncio = sys.modules.get("_asyncio")
        if asyncio is not None and (loop := asyncio._get_running_loop()) is not None:
            if sys.version_info >= (3, 14):
                task = asyncio._swap_current_task(loop, None)
            asyncio._set_running_loop(None)
        words = self.words
        pointers = []
        for index in self._hooks:
            word, words[index] = words[index], 0
            pointers.append(self.displaced if word == self.tripwire else word)
        depth, self.ints[self.layout.tracing] = self.ints[self.layout.tracing], 0
        if _REFRESH_TRACING:
            _enter_tracing(self.address)
            _leave_tracing(self.address)
        return pointers, depth, loop, task

    @atomic_step
    def _put_hooks(self, pointers: list[int], depth: int, loop: Any, task: Any) -> None:
        if loop is not None:
            asyncio = sys.modules["_asyncio"]
            asyncio._set_running_loop(loop)
            if task is not None:
                asyncio._swap_current_task(loop, task)
        self.ints[self.layout.tracing] = depth
        for index, word in reversed(list(zip(self._hooks, pointers, strict=True))):
            self.words[index] = word  # each object before its function
        if _REFRESH_TRACING:  # in this frame, so that a profiler sees as many returns as calls
            _enter_tracing(self.address)
            _leave_tracing(self.address)

    @atomic_step
    def clear(self) -> None:
        """Release what an ending thread leaves behind. This runs its locals' finalizers."""
        if any(self._hooked):
            sys.settrace(None)
            sys.setprofile(None)
            sys.set_asyncgen_hooks(None, None)
        while (data := self._swap_data(_BLANK)) != _BLANK:
            _release(data)


@atomic_step
def _release(pointers: tuple[int, ...]) -> None:
    for pointer in filter(None, reversed(pointers)):
        capi.decref(pointer)
