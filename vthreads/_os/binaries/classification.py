"""Classifies each loaded library by what it may keep for the OS thread that calls it.

Preemption, gates and `vthreads doctor` all go by this classification. It rests on the symbols that
a library imports, and takes in the libraries that it links or whose capsules it has imported. A
library that cannot be read, or that can reach code which none of those shows, is assumed to keep
state. The few libraries in `_KNOWN` are classified by name. Nothing here parks or takes a lock.
"""

import contextlib
import enum
import functools
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from vthreads._cpython import capsules
from vthreads._os.binaries import elf, loaded, pointer_search
from vthreads._os.binaries.loaded import Library


class Kind(enum.IntEnum):
    """From STATELESS on, each kind needs more care than the one before."""

    INTERPRETER = enum.auto()  # CPython, its standard modules, and our own compiled code
    SYSTEM = enum.auto()  # libc and the compiler's runtime, which every library links
    ADAPTED = enum.auto()  # may keep state, but has an adapter that makes its waits park
    STATELESS = enum.auto()  # holds the GIL throughout, and never asks which thread it is on
    PER_CALL = enum.auto()  # needs one OS thread during a call, and keeps nothing between calls
    PER_THREAD = enum.auto()  # needs the same OS thread for all of a thread's calls


class Classification(NamedTuple):
    kind: Kind
    reason: str  # completes a sentence that begins with the library's name

    @property
    def needs_gate(self) -> bool:
        return self.kind >= Kind.PER_CALL


_SYSTEM = re.compile(
    r"(ld-linux|ld-musl|ld64|ld)[-.]|libsystem_|libdyld\.|dyld$"
    r"|lib(c|m|mvec|dl|rt|util|pthread|thr|gcc_s|atomic|stdc\+\+|c\+\+|c\+\+abi|unwind)"
    r"(\.|-[\da-f.]+\.so)"  # the name may carry a version, or a wheel's hash
)
_INTERPRETER = re.compile(r"libpython\d|libffi[-.]")

# The calls of standard modules that wait are in `_adapters/known_calls.py`, which needs no gates.
# These modules also call back from inside a library, which may be linked into them.
_AROUND_A_LIBRARY = Classification(Kind.ADAPTED, "is a standard module around another library")
_STANDARD_MODULES = {
    "_sqlite3": _AROUND_A_LIBRARY,
    "_ssl": _AROUND_A_LIBRARY,
    "readline": _AROUND_A_LIBRARY,
    "_tkinter": Classification(
        Kind.PER_THREAD, "ties each Tcl interpreter to the OS thread that made it"
    ),
}
_PLAIN_STANDARD_MODULE = Classification(Kind.INTERPRETER, "is a standard module")

_PARKS = Classification(Kind.ADAPTED, "parks when it waits for the server")
_KEEPS_NOTHING = Classification(Kind.PER_CALL, "is known to keep nothing between calls")
# By the end of the path of the directory that holds the extension. Read a library's source before
# listing it, with that of all it links: a wrong entry lets threads see each other's state.
_KNOWN = {
    "/greenlet": Classification(Kind.INTERPRETER, "is what vthreads switches threads with"),
    "/vthreads/_native": Classification(Kind.INTERPRETER, "is part of vthreads"),
    "/psutil": Classification(Kind.ADAPTED, "is called by vthreads itself"),
    "/psycopg2": _PARKS,
    "/psycopg_binary": _PARKS,
    "/psycopg_c": _PARKS,
    "/wrapt": Classification(Kind.STATELESS, "is known to be a plain wrapper"),
    # Its codecs hold their locks only during a call, and Pillow has no thread-locals of its own.
    "/PIL": _KEEPS_NOTHING,
    # NumPy's thread-locals are scratch space and caches. `errstate` is in a context variable, or
    # before 2.0 in the thread state's dict, and both go with the virtual thread.
    "/numpy/core": _KEEPS_NOTHING,
    "/numpy/_core": _KEEPS_NOTHING,
    "/numpy/fft": _KEEPS_NOTHING,
    "/numpy/linalg": _KEEPS_NOTHING,
    "/numpy/random": _KEEPS_NOTHING,
    # These are in Rust. Their only thread-locals are the seeds of hash tables, and PyO3's and
    # Rust's own records of the call in progress. cryptography is not among them, because OpenSSL
    # keeps a queue of errors for each thread, which pyOpenSSL reads in a later call.
    "/bcrypt": _KEEPS_NOTHING,
    "/jiter": _KEEPS_NOTHING,
    "/orjson": _KEEPS_NOTHING,
    "/pydantic_core": _KEEPS_NOTHING,
    "/rpds": _KEEPS_NOTHING,
}
_NUMPY_WITH_STATE = "2.1."  # These releases alone keep their rules of promotion in a thread-local.

# What importing one of these symbols shows. The first row that matches decides.
_EVIDENCE = [
    (
        Kind.PER_THREAD,
        "uses thread-local storage",
        "__tls_get_addr __emutls_get_address pthread_getspecific tss_get PyThread_tss_get"
        " pthread_setspecific tss_set PyThread_tss_set PyThread_get_key_value"
        " PyThreadState_GetDict",
    ),
    (
        Kind.PER_THREAD,
        "asks which OS thread it is on",
        "pthread_self thrd_current gettid PyThread_get_thread_ident PyThread_get_thread_native_id",
    ),
    (
        Kind.PER_THREAD,
        "takes locks",
        "pthread_mutex_lock pthread_mutex_trylock pthread_mutex_timedlock pthread_mutex_clocklock"
        " pthread_rwlock_rdlock pthread_rwlock_tryrdlock pthread_rwlock_timedrdlock"
        " pthread_rwlock_clockrdlock pthread_rwlock_wrlock pthread_rwlock_trywrlock"
        " pthread_rwlock_timedwrlock pthread_rwlock_clockwrlock pthread_spin_lock"
        " pthread_spin_trylock mtx_lock mtx_trylock mtx_timedlock sem_wait sem_timedwait"
        " sem_clockwait flockfile ftrylockfile PyThread_acquire_lock PyThread_acquire_lock_timed"
        " PyThread_acquire_lock_timed_with_retries _PyRecursiveMutex_Lock",
    ),
    (
        Kind.PER_THREAD,
        "changes settings of its OS thread",
        "uselocale pthread_sigmask sigprocmask sigaltstack sched_setaffinity sched_setscheduler"
        " sched_setparam setpriority nice prctl setns unshare setfsuid setfsgid capset",
    ),
    (
        Kind.PER_THREAD,
        "calls code that its symbols do not show",
        "dlopen dlmopen dlsym dlvsym syscall",
    ),
    # Code that is compiled at run time, such as numba's, is reached by an address in an integer.
    (Kind.PER_THREAD, "takes addresses from Python", "PyLong_AsVoidPtr"),
    (
        Kind.PER_CALL,
        "releases the GIL",
        "PyEval_SaveThread PyEval_ReleaseThread PyEval_ReleaseLock PyThreadState_Swap",
    ),
    # Any thread may unlock these, so they can be held from one call to the next on any shadow.
    (
        Kind.PER_CALL,
        "takes locks",
        "PyMutex_Lock _PyMutex_LockTimed PyEvent_Wait PyEvent_WaitTimed _PyParkingLot_Park"
        " _PySemaphore_Wait _PyRWMutex_Lock _PyRWMutex_RLock _PyOnceFlag_CallOnceSlow",
    ),
    (
        Kind.PER_CALL,
        "keeps pointers into the C stack",
        "setjmp _setjmp __sigsetjmp sigsetjmp getcontext swapcontext",
    ),
    (
        Kind.PER_CALL,
        "may lend memory on its C stack",
        "PyMemoryView_FromMemory PyMemoryView_FromBuffer",
    ),
]
_SYMBOL_SETS = [(kind, meaning, frozenset(names.split())) for kind, meaning, names in _EVIDENCE]
_ALL_EVIDENCE = frozenset(name for *_, symbols in _SYMBOL_SETS for name in symbols)
# Every Cython module imports this to unpack its own constants, so there it shows nothing.
_USED_BY_CYTHON = frozenset({"PyMemoryView_FromMemory"})
_CAPSULE_CALLS = ("PyCapsule_Import", "PyCapsule_GetPointer")
_MODULE_MAKERS = ("PyModule_Create2", "PyModuleDef_Init")
_IMPORTS_LATER = Classification(Kind.PER_THREAD, "may import another library's capsule at any time")

_classified: dict[Library, Classification] = {}


def of(library: Library) -> Classification:
    return _classified.get(library) or _classify(library, ())


def of_extension(path: str) -> Classification:
    """The classification of an extension module whose import has finished.

    The import may have brought in capsules, so the extension is classified again.
    """
    library = loaded.named(path)
    earlier = _classified.get(library)
    found = earlier if earlier and earlier.kind is Kind.PER_THREAD else _classify(library, ())
    if found.kind is not Kind.PER_THREAD and not _by_name(library) and _imports_later(library):
        found = _classified[library] = _IMPORTS_LATER
    return found


def of_standard_module(name: str) -> Classification:
    """The classification of a module of CPython's own, by its name or that of its file."""
    return _STANDARD_MODULES.get(name.partition(".")[0], _PLAIN_STANDARD_MODULE)


def _imports_later(library: Library) -> bool:
    """Whether an extension can import a capsule, but shows none that it has imported so far.

    Cython imports its capsules at once, and a stub that makes no module has no functions.
    """
    described = library.read()
    imports = described.imports
    if (
        "PyCapsule_Import" not in imports
        or described.is_cython
        or imports.isdisjoint(_MODULE_MAKERS)
    ):
        return False
    return not any(
        pointer_search.places_of(pointer, span)
        for namespace in loaded.namespaces_of_c_modules()
        for pointer in capsules.pointers_among(namespace.values())
        for span in library.data()
    )


def forecast(path: str) -> Kind:
    """The worst classification of an extension that is loaded, but not yet imported."""
    return _forecast(loaded.named(path))


@functools.cache
def _forecast(library: Library) -> Kind:
    with contextlib.suppress(elf.ElfError):
        if not _by_name(library) and not library.read().imports.isdisjoint(_CAPSULE_CALLS):
            return Kind.PER_THREAD
    return of(library).kind


def is_runtime(name: str) -> bool:
    """Whether a link to `name` is one to the C runtime or the interpreter."""
    return bool(_SYSTEM.match(name) or _INTERPRETER.match(name))


def _classify(library: Library, dependents: tuple[Library, ...]) -> Classification:
    """`dependents` are the libraries whose classifications wait for this one."""
    try:
        found = _by_name(library) or _by_contents(library, dependents)
    except elf.ElfError as error:
        found = Classification(Kind.PER_THREAD, f"may keep state, for all that is known: {error}")
    # In a circle of links, a classification below the worst may have left out one of the
    # dependents.
    if not dependents or found.kind not in (Kind.STATELESS, Kind.PER_CALL):
        _classified[library] = found
    return found


@functools.cache
def _by_name(library: Library) -> Classification | None:
    if _SYSTEM.match(library.name):
        return Classification(Kind.SYSTEM, "is part of the C runtime")
    if library.directory.endswith("/lib-dynload"):
        return of_standard_module(library.name)
    if _INTERPRETER.match(library.name) or library is loaded.holding_interpreter():
        return Classification(Kind.INTERPRETER, "is part of the interpreter")
    if library.directory.endswith("/numpy/_core") and _numpy_keeps_state():
        return None
    return next((known for end, known in _KNOWN.items() if library.directory.endswith(end)), None)


def _numpy_keeps_state() -> bool:
    """NumPy imports the module that has its version before any of its extensions."""
    version = getattr(sys.modules.get("numpy.version"), "version", None)
    return not isinstance(version, str) or version.startswith(_NUMPY_WITH_STATE)


def _by_contents(library: Library, dependents: tuple[Library, ...]) -> Classification:
    described = library.read()
    found = _by_symbols_and_links(library, dependents)
    if described.imports.isdisjoint(_CAPSULE_CALLS):
        return found
    for kind in (Kind.PER_THREAD, Kind.PER_CALL):
        if found.kind < kind:
            makers = pointer_search.pointed_into(library, _capsule_makers(kind))
            found = _take_in(found, "imports a capsule of", makers, (*dependents, library), kind)
    return found


def _by_symbols_and_links(library: Library, dependents: tuple[Library, ...]) -> Classification:
    described = library.read()
    links = _linked_by(described)
    return _take_in(_by_symbols(described), "links", links, (*dependents, library), Kind.PER_THREAD)


def _take_in(
    found: Classification,
    relation: str,
    others: Iterator[Library],
    dependents: tuple[Library, ...],
    worst: Kind,
) -> Classification:
    """The worst of `found` and the classifications of `others`, which are at most `worst`."""
    while found.kind < worst and (other := next(others, None)):
        if other not in dependents:
            theirs = _classified.get(other) or _classify(other, dependents)
            if theirs.kind > found.kind:
                found = Classification(
                    theirs.kind, f"{relation} {other.name}, which {theirs.reason}"
                )
    return found


def _linked_by(described: elf.Elf) -> Iterator[Library]:
    for name in described.needed:
        if not is_runtime(name):
            if (other := loaded.linked(name)) is None:
                raise elf.ElfError(f"it links {name}, which cannot be found")
            yield other


def _capsule_makers(kind: Kind) -> Iterator[Library]:
    """The extensions that may be of this kind. Those already classified come first."""
    judged = _classified.copy()
    known = [each for each, found in judged.items() if found.kind is kind and _makes_capsules(each)]
    yield from known
    loaded_now = loaded.with_every_extension()
    rest = [each for each in loaded_now if each not in judged and _makes_capsules(each)]
    # One of the rest may have its kind from another's capsule, but each such chain has an end.
    if known or any(_kind_without_capsules(each) is kind for each in rest):
        yield from rest


@functools.cache
def _kind_without_capsules(library: Library) -> Kind:
    try:
        return (_by_name(library) or _by_symbols_and_links(library, ())).kind
    except elf.ElfError:
        return Kind.PER_THREAD


@functools.cache
def _makes_capsules(library: Library) -> bool:
    if (found := _by_name(library)) and not found.needs_gate:
        return False
    try:
        return "PyCapsule_New" in library.read().imports
    except elf.ElfError:
        return False


def _by_symbols(described: elf.Elf) -> Classification:
    if described.has_thread_locals:
        return Classification(Kind.PER_THREAD, "has thread-local variables")
    suspects = described.imports & _ALL_EVIDENCE
    if described.is_cython:
        suspects -= _USED_BY_CYTHON
    for kind, meaning, symbols in _SYMBOL_SETS:
        if found := suspects & symbols:
            return Classification(kind, f"{meaning} ({min(found)})")
    return Classification(Kind.STATELESS, "keeps the GIL, and uses no thread-locals or locks")
