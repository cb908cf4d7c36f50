"""The functions that the compiled part stands in for, in the libraries that import them.

Through them it learns when a library releases the GIL, and when it makes a class or a callable.
"""

import contextlib
import ctypes
import functools
from types import ModuleType

from vthreads._os.binaries import elf, loaded
from vthreads._os.binaries.loaded import Library
from vthreads._os.binaries.pointer_search import places_of

_LARGEST_SEARCH = 64 << 20  # A library's pointers to CPython lie early in its data.
# These are in the order of the roles in imports.c. The first three rows make an object: their first
# argument, their second, and their result. None of those takes more than four arguments.
_BY_ROLE = (
    "PyType_Ready PyStructSequence_InitType PyStructSequence_InitType2 PyModule_AddFunctions",
    "PyModule_AddType",
    "PyCMethod_New PyCFunction_NewEx PyCFunction_New PyDescr_NewMethod PyDescr_NewClassMethod"
    " PyDescr_NewGetSet PyModule_Create2 PyStructSequence_NewType PyType_FromSpec PyType_FromSlots"
    " PyType_FromSpecWithBases PyType_FromModuleAndSpec PyType_FromMetaclass",
    "PyObject_GC_Track",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyGILState_Ensure",
)
_ROLES = {name: role for role, names in enumerate(_BY_ROLE) for name in names.split()}
_INTERPRETERS_ROLES = {"pthread_cond_signal": len(_BY_ROLE)}  # slots.c says why.
_THREAD_LOCAL_CALLS = ("__tls_get_addr", "pthread_setspecific", "PyThread_tss_set")
_THREAD_LOCAL_ROLES = {
    name: role for role, name in enumerate(_THREAD_LOCAL_CALLS, len(_BY_ROLE) + 1)
}

linker = ctypes.PyDLL(None)
_done: set[tuple[Library, int]] = set()


@functools.cache
def _pointer_to(name: str) -> int | None:
    function = getattr(linker, name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def install(compiled: ModuleType, library: Library) -> None:
    _replace(compiled, library, _ROLES)


def watch_thread_locals(compiled: ModuleType, library: Library) -> None:
    """For a library that keeps state; thread_locals.c says why."""
    _replace(compiled, library, _THREAD_LOCAL_ROLES)
    with contextlib.suppress(elf.ElfError):
        for address in library.tls_descriptors():
            # A resolver in the library itself is a stub for lazy binding, which must find itself.
            if ctypes.c_size_t.from_address(address).value not in library:
                compiled.watch_descriptor(address)


def install_in_interpreter(compiled: ModuleType) -> None:
    if interpreter := loaded.holding_interpreter():
        _replace(compiled, interpreter, _INTERPRETERS_ROLES)


def _replace(compiled: ModuleType, library: Library, roles: dict[str, int]) -> None:
    if (library, id(roles)) in _done:
        return
    _done.add((library, id(roles)))
    with contextlib.suppress(elf.ElfError):
        names = library.read().imports & roles.keys()
        for span in library.initialised_data() if names else ():
            for name in names:
                pointer = _pointer_to(name)
                for address in places_of(pointer, span[:_LARGEST_SEARCH]) if pointer else ():
                    compiled.hook_import(address, roles[name])
