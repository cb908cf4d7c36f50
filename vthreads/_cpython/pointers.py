"""The pointers to C functions that CPython keeps in classes, descriptors and built-in functions."""

import ctypes
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from vthreads._cpython import capi, patching

_HAS_VECTORCALL = 1 << 11
# These are the words of `PyTypeObject` after its size. Those that hold no function are dashes.
_TYPE = """
    - - - tp_dealloc vectorcall_offset tp_getattr tp_setattr async tp_repr number sequence mapping
    tp_hash tp_call tp_str tp_getattro tp_setattro buffer - - tp_traverse tp_clear tp_richcompare
    - tp_iter tp_iternext - - - - - tp_descr_get tp_descr_set - tp_init tp_alloc tp_new tp_free
    tp_is_gc - - - - - tp_del - tp_finalize tp_vectorcall
""".split()  # noqa: SIM905
_TABLES = {"async": 4, "number": 36, "sequence": 10, "mapping": 3, "buffer": 2}  # These are sizes.
_CALL_BY_POINTER = capi.address_of(ctypes.pythonapi["PyVectorcall_Call"])
_DESCRIBED = 3  # This word of a descriptor, after its header, points to its definition.


class Pointer(NamedTuple):
    holder: object
    field: str
    address: int


def descendants(classes: Iterable[type]) -> list[type]:
    """These classes, followed by all that derive from them."""
    found = list(classes)
    seen = set(map(id, found))
    for kind in found:
        for child in _subclasses_of(kind):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def classes_among(objects: Iterable[object]) -> list[type]:
    """This is not `isinstance`, which a proxy could answer with code of its own."""
    return cast("list[type]", [each for each in objects if issubclass(type(each), type)])


def ancestors(classes: Iterable[type]) -> list[type]:
    """These classes, with their bases."""
    return list({id(base): base for kind in classes for base in _mro_of(kind) or ()}.values())


def holders() -> list[object]:
    """Every object that can hold such a pointer, among many that cannot."""
    return [*descendants([object]), *patching.tracked_objects()]


def members_of(holder: object) -> list[object]:
    """What a class or a module holds in its own namespace. No code of its own is run."""
    base = type if issubclass(type(holder), type) else types.ModuleType
    return list(vars(base)["__dict__"].__get__(holder).copy().values())


def _words(address: int, count: int) -> list[int]:
    return capi.words(address, count).tolist()


def _fields_of(holder: object, count: int) -> list[int]:
    return _words(id(holder) + capi.HEADER, count)


def _slots_of(kind: object) -> dict[str, int]:
    return dict(zip(_TYPE, _fields_of(kind, len(_TYPE) + 1)[1:], strict=True))


def _word_of(kind: type, name: str) -> int:
    return _fields_of(kind, _TYPE.index(name) + 2)[-1]


def held_by(holder: object) -> Iterator[Pointer]:
    """The function pointers through which CPython would call on this object's behalf."""
    kind = type(holder)
    found: dict[str, int] = {}
    if issubclass(kind, type):
        slots = _slots_of(holder)
        found = {name: word for name, word in slots.items() if name.startswith("tp_")}
        for name, size in _TABLES.items():
            table = _words(slots[name], size) if slots[name] else []
            found.update({f"tp_as_{name}[{index}]": word for index, word in enumerate(table)})
    elif issubclass(kind, types.BuiltinFunctionType) or is_cython_function(kind):
        found["ml_meth"] = _words(_fields_of(holder, 1)[0], 2)[1]
    elif kind in (types.MethodDescriptorType, types.ClassMethodDescriptorType):
        found["ml_meth"] = _words(_fields_of(holder, _DESCRIBED + 1)[_DESCRIBED], 2)[1]
    elif kind is types.GetSetDescriptorType:
        _, found["get"], found["set"] = _words(_fields_of(holder, _DESCRIBED + 1)[_DESCRIBED], 3)
    elif kind is types.WrapperDescriptorType:
        found["d_wrapped"] = _fields_of(holder, _DESCRIBED + 2)[-1]
    elif _flags_of(kind) & _HAS_VECTORCALL or _word_of(kind, "tp_call") == _CALL_BY_POINTER:
        where = id(holder) + _word_of(kind, "vectorcall_offset")
        found["vectorcall"] = ctypes.c_size_t.from_address(where).value
    return (Pointer(holder, field, address) for field, address in found.items() if address)


def is_numeric_buffer(kind: type) -> bool:
    """Whether its instances can be multiplied, and export their memory."""
    fields = {pointer.field for pointer in held_by(kind)}
    return fields >= {"tp_as_number[2]", "tp_as_buffer[0]"}


def c_name_of(kind: type) -> str:
    return ctypes.string_at(_fields_of(kind, 2)[1]).decode(errors="replace")


def is_cython_function(kind: type) -> bool:
    return "cython_function" in _name_of(kind)


# These bypass a metaclass's own attributes.
_mro_of = vars(type)["__mro__"].__get__
_subclasses_of = vars(type)["__subclasses__"]
_flags_of = vars(type)["__flags__"].__get__
_name_of = vars(type)["__name__"].__get__
