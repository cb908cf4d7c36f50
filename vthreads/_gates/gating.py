"""Which libraries get gates, and when: those already imported at once, and others as they load.

An extension's classification is final only once it has been imported. So what it makes meanwhile is
recorded, and gated afterwards. What it makes later is gated as it is made. The compiled part is
loaded for the first library that may need it, so a program that has none pays nothing.
"""

import _imp
import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple

from vthreads import _config, _native
from vthreads._core import Pinned, atomic, current_task, lifecycle, shadows
from vthreads._cpython import patching, pointers
from vthreads._gates import comparisons, import_hooks, unprotected
from vthreads._os import unpatched
from vthreads._os.binaries import classification, elf, loaded
from vthreads._os.binaries.classification import Kind
from vthreads._os.binaries.loaded import Library

_LOANS = {Kind.PER_CALL: 1, Kind.PER_THREAD: 2}  # These are the values of `Loan` in gates.h.
_PROCESSORS = ("x86_64", "aarch64")
_OTHER_KINDS = (Kind.INTERPRETER, Kind.SYSTEM, Kind.ADAPTED)

gated: dict[Library, Kind] = {}
compared: set[int] = set()  # See `comparisons.py`.
on_load: lifecycle.Hooks[[ModuleType]] = lifecycle.Hooks()

_mutex = unpatched.Mutex()  # It guards `_outcome` and `_recorders`.
_outcome: ModuleType | str | None = None  # The compiled part, or why it is off.
_recorded: list[object] = []
_recorders = 0
_made_on_creation: dict[str, list[object]] = {}  # This is by path, until the module is executed.
_dlopen = import_hooks.linker["dlopen"]
_dlopen.restype = ctypes.c_void_p


class Status(NamedTuple):
    why_off: str | None  # It can follow "Gates are off because".
    gates: int = 0
    shadows: int = 0
    kept_shadows: int = 0
    hand_offs: int = 0


def status() -> Status:
    """This loads and tests the compiled part, if nothing has needed it yet."""
    outcome = _load()
    return Status(outcome) if isinstance(outcome, str) else Status(None, *outcome.counts())


def compiled_for(library: str, kind: Kind = Kind.PER_THREAD) -> ModuleType | None:
    """The compiled part. If that is off, `library` gets what protection there is without it."""
    if isinstance(outcome := _load(), str) and kind is Kind.PER_THREAD:
        unprotected.protect(library, outcome)
    return compiled_if_loaded()


def compiled_if_possible() -> ModuleType | None:
    outcome = _load()
    return None if isinstance(outcome, str) else outcome


def compiled_if_loaded() -> ModuleType | None:
    return _outcome if isinstance(_outcome, ModuleType) else None


def on_shadow(function: Callable[..., object]) -> Callable[..., object]:
    """Make an ungated function run as the same OS thread as the gated calls in its callbacks."""
    if (compiled := compiled_if_loaded()) is None:
        return function
    return functools.wraps(function)(
        lambda *args: compiled.call(function, args, _LOANS[Kind.PER_CALL])
    )


def _load() -> ModuleType | str:
    if _outcome is not None:
        return _outcome
    if _config.FREE_THREADED:
        return _settle(
            "a gate must sometimes be lifted during a call, and without the GIL other threads"
            " would then pass it"
        )
    if sys.platform != "linux" or platform.machine() not in _PROCESSORS or not _has_glibc():
        return _settle("they need Linux, glibc, and x86-64 or aarch64")
    try:
        return _settle(_native.load("gates"))
    except _native.UnavailableError as error:
        return _settle(str(error))


def _has_glibc() -> bool:
    return hasattr(import_hooks.linker, "gnu_get_libc_version")


@atomic
def _settle(outcome: ModuleType | str) -> ModuleType | str:
    global _outcome
    with Pinned(), _mutex:  # Reading the limits could park, and a sibling would then get in too.
        if _outcome is None:
            _outcome = outcome if isinstance(outcome, str) else shadows.start(outcome) or outcome
            if isinstance(_outcome, ModuleType):
                on_load.run(_outcome)
        return _outcome


@functools.cache
def parts_of(extension: Library) -> list[Library]:
    """An extension, and the libraries that it links which can hold entry points for CPython."""
    found, parts = [extension], [extension]
    for library in found:
        with contextlib.suppress(elf.ElfError):
            for name in library.read().needed:
                other = None if classification.is_runtime(name) else loaded.linked(name)
                if other is not None and other not in found:
                    found.append(other)
                    if (
                        other.read().calls_cpython
                        and classification.of(other).kind not in _OTHER_KINDS
                    ):
                        parts.append(other)
    return parts


def _enrol(name: str, path: str) -> ModuleType | None:
    """If an imported extension needs gates and can have them, let its pointers be gated."""
    found = classification.of_extension(path)
    compiled = compiled_for(name, found.kind) if found.needs_gate else None
    for library in parts_of(loaded.named(path)) if compiled else ():
        if compiled and library not in gated:
            gated[library] = kind = max(found.kind, classification.of(library).kind)
            import_hooks.install_in_interpreter(compiled)
            import_hooks.install(compiled, library)
            if kind is Kind.PER_THREAD:
                import_hooks.watch_thread_locals(compiled, library)
            _add_code(compiled, library, _LOANS[kind])
    return compiled


def _add_code(compiled: ModuleType, library: Library, loan: int) -> None:
    found = comparisons.compared_in(library)
    compared.update(found)
    for span in library.code:
        start = span.start
        for address in sorted(filter(span.__contains__, found)):
            compiled.add_code(start, address, loan, False)
            if found[address]:
                compiled.add_code(address, address + 1, loan, True)
            start = address + 1
        compiled.add_code(start, span.stop, loan, False)


def _is_standard(path: str) -> bool:
    """Whether this is a standard module that needs no gates.

    Asking this first spares a program that imports only such modules the reading of any library.
    """
    folder, name = os.path.split(path)
    return (
        folder.endswith("/lib-dynload") and not classification.of_standard_module(name).needs_gate
    )


def gate_built_in(module: ModuleType) -> None:
    """Gate a standard module that keeps state, if it is built into the interpreter.

    Its code has no range of its own there, so each function that only it points to is one.
    """
    if hasattr(module, "__file__") or not (compiled := compiled_for(module.__name__)):
        return
    classes = pointers.classes_among(vars(module).values())
    members = [member for owner in (module, *classes) for member in vars(owner).values()]
    own = {pointer.address for each in members for pointer in pointers.held_by(each)}
    related = set(map(id, pointers.descendants(classes)))
    for kind in pointers.descendants([object]):
        if id(kind) not in related:
            for each in (kind, *pointers.members_of(kind)):
                own.difference_update(pointer.address for pointer in pointers.held_by(each))
    import_hooks.install_in_interpreter(compiled)
    for address in own:
        compiled.add_code(address, address + 1, _LOANS[Kind.PER_THREAD], False)
    compiled.gate([module, *pointers.descendants(classes)])


def _open(path: str, lender: ModuleType | None = None) -> Kind | None:
    """The file's constructors run before it can be read. So they run on a borrowed shadow, and the
    thread is bound to that if the library turns out to keep state."""
    if not _dlopen(os.fsencode(os.path.abspath(path)), sys.getdlopenflags()):
        return None  # The import is about to fail, and will say why.
    kind = classification.forecast(path)
    if lender and kind is Kind.PER_THREAD:
        lender.visit(_LOANS[kind])
    return kind


def _prepare(path: str) -> ModuleType | None:
    """Load an extension's file and hook it, before its first line runs, if it may need gates."""
    if _is_standard(path) or path.startswith(_config.PACKAGE) or isinstance(_outcome, str):
        return None
    if _outcome is None and not _config.setting("native"):
        return None
    lender = compiled_if_possible() if current_task().virtual else None
    kind = lender.call(_open, (path, lender), _LOANS[Kind.PER_CALL]) if lender else _open(path)
    compiled = _load() if kind in _LOANS else None
    if not isinstance(compiled, ModuleType):
        return None
    loaded.is_told_of_imports = True  # While gates are on, every extension comes this way.
    for library in parts_of(loaded.named(path)):
        import_hooks.install(compiled, library)
    return compiled


@contextlib.contextmanager
def _recording(compiled: ModuleType, made: list[object]) -> Iterator[None]:
    """Imports nest and overlap, so this may add others' objects too, which does no harm."""
    start = _count_recorders(compiled, 1)
    try:
        yield
    finally:
        made += _recorded[start:]
        _count_recorders(compiled, -1)


@atomic
def _count_recorders(compiled: ModuleType, change: int) -> int:
    global _recorders, _recorded
    with _mutex:
        _recorders += change
        if not _recorders:
            _recorded = []
        compiled.record_into(_recorded if _recorders else None)
        return len(_recorded)


def _initialise(
    compiled: ModuleType, path: str, step: Callable[..., object], *args: object
) -> object:
    """Run a step of an import on the thread's shadow, where its thread-locals will be."""
    with _recording(compiled, _made_on_creation.setdefault(path, [])):
        keeps_state = classification.forecast(path) is Kind.PER_THREAD
        return compiled.call(step, args) if keeps_state else step(*args)


def _create_dynamic(original: Callable[..., object]) -> Callable[..., object]:
    def create_dynamic(spec: ModuleSpec, /, *args: object) -> object:
        path = getattr(spec, "origin", None)
        if isinstance(path, str) and (compiled := _prepare(path)):
            return _initialise(compiled, path, original, spec, *args)
        return original(spec, *args)

    return create_dynamic


def _exec_dynamic(original: Callable[[object], object]) -> Callable[[object], object]:
    def exec_dynamic(module: object, /) -> object:
        spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
        path = getattr(spec, "origin", None)
        if spec is None or not isinstance(path, str) or _is_standard(path):
            return original(module)
        try:
            if path in _made_on_creation and (compiled := compiled_if_loaded()):
                return _initialise(compiled, path, original, module)
            return original(module)
        finally:
            _gate_import(spec.name, path, module)

    return exec_dynamic


def _gate_import(name: str, path: str, module: object) -> None:
    made = _made_on_creation.pop(path, None)
    if compiled := _enrol(name, path):
        # With lazy binding, a library has no pointers to CPython to hook until it has used them.
        if made is None or not sys.getdlopenflags() & os.RTLD_NOW:
            compiled.gate(pointers.holders())
        else:
            # CPython itself readies a class's bases, and Python code may have derived from it.
            classes = pointers.classes_among(made)
            bases = pointers.ancestors(classes + pointers.classes_among([*vars(module).values()]))
            related, known = pointers.descendants(classes) + bases, set(map(id, classes))
            compiled.gate([module, *made, *(each for each in related if id(each) not in known)])


def install() -> None:
    patching.wrap(_imp, "create_dynamic", _create_dynamic)
    patching.wrap(_imp, "exec_dynamic", _exec_dynamic)
    imported = loaded.extension_modules().items()
    enrolled = [_enrol(name, path) for name, path in imported if not _is_standard(path)]
    if compiled := next(filter(None, enrolled), None):
        compiled.gate(pointers.holders())
