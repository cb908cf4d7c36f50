"""Gates for calls through ctypes, which can lead into any library.

Each `CDLL` and each prototype is a class of its own, so that is where the gate goes. A function
that keeps the GIL may be one of CPython's, which must see the caller's own thread state.
"""

import _ctypes
import ctypes
import sys
from collections.abc import Callable, Iterator

from vthreads._cpython import patching, pointers
from vthreads._gates import gating, stand_ins
from vthreads._libraries import pinning_calls
from vthreads._os import loaded

_FUNCTION: type = _ctypes.CFuncPtr
_PACKAGE = __name__.partition(".")[0]


def _is_ours(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] == _PACKAGE


def why_ungated(kind: type) -> str | None:
    if getattr(kind, "_flags_", 0) & _ctypes.FUNCFLAG_PYTHONAPI:
        return "it keeps the GIL, and may be part of the interpreter"
    return None


def _gate(kind: type) -> None:
    if why_ungated(kind) is not None:
        return
    if compiled := gating.compiled_for("ctypes"):
        if path := getattr(_ctypes, "__file__", None):
            stand_ins.install(compiled, loaded.named(path))
        compiled.gate_calls(kind)
    else:
        pinning_calls.add_checkpoints(kind)


def _opening(dlopen: Callable[..., object]) -> Callable[..., object]:
    """A library's constructors run as the thread that loads it."""

    def call(*args: object) -> object:
        compiled = gating.compiled_if_possible() if args and args[0] else None
        return compiled.call(dlopen, args) if compiled else dlopen(*args)

    return call


def _init_subclass(kind: type, /, **options: object) -> None:
    super(_FUNCTION, kind).__init_subclass__(**options)  # type: ignore[arg-type]
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is vars(ctypes):
        frame = frame.f_back
    if not _is_ours(frame.f_globals.get("__name__")):
        _gate(kind)


def _used_by_the_runtime() -> Iterator[type]:
    """The classes of the functions that ctypes and vthreads keep in their modules' globals."""
    modules = [module for name, module in sys.modules.copy().items() if _is_ours(name)]
    for module in (ctypes, *modules):
        for value in vars(module).copy().values():
            if issubclass(type(value), _FUNCTION):
                yield type(value)
            elif type(value) is ctypes.CDLL:
                yield value._FuncPtr


def install() -> None:
    patching.wrap(_ctypes, "dlopen", _opening)
    patching.rebind(_FUNCTION, "__init_subclass__", classmethod(_init_subclass))
    exempt = set(_used_by_the_runtime())
    for kind in pointers.descendants([_FUNCTION])[1:]:
        if kind not in exempt:
            _gate(kind)
