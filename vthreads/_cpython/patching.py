"""The registry: the only code that changes the stdlib, and it does so in place.

Rebinding `time.sleep` would miss every closure, default argument and class attribute that holds
the old function, and a subclass of a C type would miss every existing instance. So a built-in
function keeps its identity and has its C entry point redirected, and a C type gets new methods
in its own dictionary. Both rest on structures from CPython's public headers.
"""

import contextlib
import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

from vthreads._cpython import capi, interpreter

T = TypeVar("T")

_IMMUTABLE_TYPE = 1 << 8
_FLAGS_OFFSET = capi.HEADER + 19 * capi.WORD  # PyTypeObject.tp_flags
_DEFINITION, _SELF, _VECTORCALL = 0, 1, 4  # These index the words of a `PyCFunctionObject`.
_METHODS = 6  # This word of a `PyModuleDef` points to its table of functions.
_MISSING = object()
_FROZEN_AT_START = 1000  # Python 3.12 counts a few hundred immortal objects as frozen.

_NO_ARGUMENTS, _ONE_ARGUMENT, _ANY_ARGUMENTS = 4, 8, 3  # PyMethodDef.ml_flags
# For each way of calling, a C function with that signature which calls a special method of its
# first argument. The first two build no tuple, and leave it to C to count the arguments.
_FORWARDERS = {
    _NO_ARGUMENTS: ("PyNumber_Negative", "__neg__"),
    _ONE_ARGUMENT: ("PyObject_GetItem", "__getitem__"),
    _ANY_ARGUMENTS: ("PyObject_Call", "__call__"),
}
_VECTOR = 0x82  # This way of calling passes an array, and so builds no tuple or dict.
vector_forwarder = 0  # The extension sets this to the address of a forwarder for it.
_new_builtin = capi.function("PyCMethod_New", ctypes.py_object, *[ctypes.c_void_p] * 4)
_definition_of = capi.function("PyModule_GetDef", ctypes.c_void_p, ctypes.py_object)
_allocate = capi.function("PyMem_RawMalloc", ctypes.c_void_p, ctypes.c_size_t)

_undo: list[Callable[[], object]] = []
# These replacements have not yet been applied to methods that were already bound.
_replaced_methods: dict[tuple[type, str], Callable[..., object]] = {}


def original(function: T) -> T:
    """A callable that keeps doing what `function` does now, whatever is patched later."""
    if type(function) is not BuiltinFunctionType:
        return function
    fields = capi.words(id(function) + capi.HEADER, 3)
    copy: T = _new_builtin(fields[0], fields[1], fields[2], None)
    return copy


def built_in(module: ModuleType, name: str) -> Callable[..., Any]:
    """A C module's own function, even if a debugger had put another in its place before us."""
    definition = _definition_of(module)
    entry = capi.words(definition + capi.HEADER, _METHODS + 1)[_METHODS] if definition else 0
    while entry and (text := capi.words(entry, 1)[0]):
        if ctypes.string_at(text) == name.encode():
            return cast("Callable[..., object]", _new_builtin(entry, id(module), None, None))
        entry += 4 * capi.WORD
    return cast("Callable[..., object]", original(getattr(module, name)))


def replace(owner: object, name: str, replacement: Callable[..., object]) -> None:
    """Make `owner.name`, and every reference already taken to it, call `replacement`."""
    current = getattr(owner, name, None)
    if isinstance(replacement, FunctionType) and current is not None:
        named = isinstance(current, FunctionType) or "<locals>" in replacement.__qualname__
        for field in (
            ("__doc__", "__module__", "__name__", "__qualname__") if named else ("__doc__",)
        ):
            setattr(replacement, field, getattr(current, field, getattr(replacement, field)))
    if isinstance(owner, type):
        rebind(owner, name, replacement)
        _replaced_methods[owner, name] = replacement
    elif type(current) is BuiltinFunctionType:
        _redirect(current, replacement)
    else:
        rebind(owner, name, replacement)


def wrap(owner: object, name: str, make: Callable[..., object]) -> None:
    """Replace `owner.name` by `make(the original)`, if this platform has it."""
    current = getattr(owner, name, None)
    if current is not None:
        replace(owner, name, cast("Callable[..., object]", make(original(current))))


def rebind(owner: object, name: str, value: object) -> None:
    """Assign an attribute, even on a C type. Earlier references keep the old value."""
    previous = vars(owner).get(name, _MISSING)
    _assign(owner, name, value)
    _undo.append(lambda: _assign(owner, name, previous))


@contextlib.contextmanager
def heap_thawed() -> Iterator[None]:
    """In this block, searches of the heap also find what `gc.freeze()` has set aside."""
    frozen = gc.get_freeze_count() > _FROZEN_AT_START
    if frozen:
        gc.unfreeze()
    try:
        yield
    finally:
        if frozen:
            gc.freeze()


def tracked_objects() -> list[object]:
    """As `gc.get_objects`, with the frozen ones."""
    with heap_thawed():
        return gc.get_objects()


def redirect_bound_methods() -> None:
    """Reach methods that were bound before their C type was patched, as `Condition` binds them."""
    owners = tuple({owner for owner, _ in _replaced_methods})
    built_ins = [each for each in tracked_objects() if type(each) is BuiltinFunctionType]
    for found in built_ins:
        instance = found.__self__
        if issubclass(type(instance), owners):
            for owner in type(instance).__mro__:
                replacement = _replaced_methods.get((owner, found.__name__))
                if replacement is not None:
                    _redirect_bound(found, replacement)
                    break
    _replaced_methods.clear()


def on_restore(step: Callable[[], object]) -> None:
    _undo.append(step)


def restore() -> None:
    """Undo every patch. The interpreter's last steps run on the plain stdlib."""
    while _undo:
        _undo.pop()()


def _assign(owner: object, name: str, value: object) -> None:
    immutable = isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE
    if immutable:
        flags = ctypes.c_ulong.from_address(id(owner) + _FLAGS_OFFSET)
        if flags.value != cast(type, owner).__flags__:
            raise RuntimeError("vthreads does not know this Python's type layout")
        flags.value &= ~_IMMUTABLE_TYPE
    try:
        if value is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    finally:
        if immutable:
            flags.value |= _IMMUTABLE_TYPE


def _redirect(function: BuiltinFunctionType, replacement: Callable[..., object]) -> None:
    # A function whose `__self__` is a module prints and pickles as it did before.
    home = function.__self__
    flags = _flags(capi.words(id(function) + capi.HEADER, 1)[_DEFINITION]).value
    flags = flags if flags in _FORWARDERS else _ANY_ARGUMENTS
    namespace = {"__slots__": ("replacement",), _FORWARDERS[flags][1]: staticmethod(replacement)}
    target = type("module", (ModuleType,), namespace)(getattr(home, "__name__", "builtins"))
    target.replacement = replacement
    if flags == _ANY_ARGUMENTS and vector_forwarder:
        flags = _VECTOR
    interpreter.share(target)
    supported = [group for group in _CAPABILITIES if function in group]
    for group in supported:  # A built-in's hash changes with its entry point.
        group.remove(function)
    _undo.append(_point(function, target, flags))
    for group in supported:
        group.add(function)


def _redirect_bound(method: BuiltinFunctionType, replacement: Callable[..., object]) -> None:
    instance = method.__self__
    _point(method, MethodType(replacement, instance), _ANY_ARGUMENTS)
    capi.decref(id(instance))  # The new `__self__` holds the instance now.


def _flags(definition: int) -> ctypes.c_int:
    return ctypes.c_int.from_address(definition + 2 * capi.WORD)


def _point(function: BuiltinFunctionType, target: object, flags: int) -> Callable[[], None]:
    """Make `function` forward its calls to `target`. Returns the way back."""
    fields = capi.words(id(function) + capi.HEADER, 5)
    definition = _allocate(4 * capi.WORD)
    copy = capi.words(definition, 4)  # PyMethodDef: name, entry point, flags, doc
    copy[:] = capi.words(fields[_DEFINITION], 4)
    if flags == _VECTOR:
        copy[1] = vector_forwarder
    else:
        copy[1] = capi.address_of(ctypes.pythonapi[_FORWARDERS[flags][0]])
    _flags(definition).value = flags
    capi.incref(target)

    def write(*values: int) -> None:
        with interpreter.world_stopped():
            fields[_DEFINITION], fields[_SELF], fields[_VECTORCALL] = values

    before = fields[_DEFINITION], fields[_SELF], fields[_VECTORCALL]
    model = _new_builtin(definition, None, None, None)  # CPython chooses its way of being called.
    write(definition, id(target), capi.words(id(model) + capi.HEADER, 5)[_VECTORCALL])

    def undo(keep_alive: object = function) -> None:
        write(*before)

    return undo


_CAPABILITIES: tuple[set[Callable[..., object]], ...] = (
    os.supports_fd,
    os.supports_dir_fd,
    os.supports_follow_symlinks,
    os.supports_effective_ids,
)
