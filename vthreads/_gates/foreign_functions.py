"""Gates for calls through ctypes, which can lead into any library.

Each `CDLL` and each prototype is a class of its own, so that is where the gate goes. A call of
one of CPython's own functions passes straight through it (see `native/foreign.c`).
"""

import _ctypes
import ctypes
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from vthreads._cpython import patching, pointers
from vthreads._gates import gating, import_hooks, pinning_calls
from vthreads._os.binaries import loaded

_FUNCTION: type = _ctypes.CFuncPtr
_PACKAGE = __name__.partition(".")[0]


def _is_ours(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] == _PACKAGE


def _acts_for_the_runtime(frame: FrameType) -> bool:
    while frame.f_back and frame.f_globals is vars(ctypes):
        frame = frame.f_back
    return _is_ours(frame.f_globals.get("__name__"))


def _keeps_gil(kind: type) -> bool:
    return bool(getattr(kind, "_flags_", 0) & _ctypes.FUNCFLAG_PYTHONAPI)


def _gate(kind: type) -> None:
    """One that keeps the GIL is most often CPython's, and so is no cause for a warning."""
    compiled = gating.compiled_if_possible() if _keeps_gil(kind) else gating.compiled_for("ctypes")
    if compiled:
        if path := getattr(_ctypes, "__file__", None):
            import_hooks.install(compiled, loaded.named(path))
        compiled.gate_calls(kind)
    elif not _keeps_gil(kind):
        pinning_calls.add_checkpoints(kind)


def _opening(dlopen: Callable[..., object]) -> Callable[..., object]:
    """A library's constructors run as the thread that loads it."""

    def call(*args: object) -> object:
        is_programs = args and args[0] and not _acts_for_the_runtime(sys._getframe(1))
        compiled = gating.compiled_if_possible() if is_programs else None
        return compiled.call(dlopen, args) if compiled else dlopen(*args)

    return call


def _init_subclass(kind: type, /, **options: object) -> None:
    super(_FUNCTION, kind).__init_subclass__(**options)  # type: ignore[arg-type]
    if not _acts_for_the_runtime(sys._getframe(1)):
        _gate(kind)


def _used_by_the_runtime() -> Iterator[type]:
    """The classes of the functions that ctypes and vthreads keep in their modules' globals."""
    modules = [module for name, module in sys.modules.copy().items() if _is_ours(name)]
    for module in (ctypes, *modules):
        for value in vars(module).copy().values():
            if issubclass(type(value), _FUNCTION):
                yield type(value)
            elif type(value) in (ctypes.CDLL, ctypes.PyDLL):
                yield value._FuncPtr


def install() -> None:
    patching.wrap(_ctypes, "dlopen", _opening)
    patching.rebind(_FUNCTION, "__init_subclass__", classmethod(_init_subclass))
    exempt = set(_used_by_the_runtime())
    for kind in pointers.descendants([_FUNCTION])[1:]:
        # The runtime has many prototypes that keep the GIL, and not all are in its globals.
        if kind not in exempt and (kind.__name__ == "_FuncPtr" or not _keeps_gil(kind)):
            _gate(kind)
