"""The proof that gating is complete: a walk that lists each ungated pointer, with its reason.

It shares no code with the gating, and looks at every class and every object that the collector
knows. A library that is gated only in part would see two sets of thread-locals in one thread.
"""

import types
from typing import NamedTuple

from vthreads._cpython import pointers
from vthreads._cpython.pointers import Pointer
from vthreads._gates import gating
from vthreads._os.binaries.loaded import Library

UNEXPLAINED = "no reason is known, so this is a fault in vthreads"
_MEMORY = "any thread may do this for the collector, and libraries compare these slots"
_CYTHON = "Cython's modules share this class, so its instances are gated by their own code"
_DATA = "it only frees an array or a number, and its gate would double the cost of a sum"
_COMPARED = "the library compares this function's address, which a gate would change"
_FULL = "all gates are in use"
_MEMORY_SLOTS = ("tp_traverse", "tp_clear", "tp_alloc", "tp_free", "tp_is_gc")
_MOST_GATES = 65535
_DESCRIPTORS = (
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.WrapperDescriptorType,
)


class Ungated(NamedTuple):
    library: Library
    holder: str  # This names the class, function or descriptor.
    field: str
    reason: str


def ungated() -> list[Ungated]:
    """Every pointer that leads into a gated library, but not through a gate."""
    spans = [(span, library) for library in gating.gated.copy() for span in library.code]
    if not spans:
        return []
    lowest, highest = min(span.start for span, _ in spans), max(span.stop for span, _ in spans)
    objects = pointers.holders()
    for holder in objects[:]:  # The collector does not know a callable that refers to nothing.
        if issubclass(type(holder), (type, types.ModuleType)):
            objects += pointers.members_of(holder)
    libraries: dict[int, Library | None] = {}
    found = []
    for holder in {id(each): each for each in objects}.values():
        for pointer in pointers.held_by(holder):
            if (address := pointer.address) not in libraries and lowest <= address < highest:
                libraries[address] = next((each for span, each in spans if address in span), None)
            if library := libraries.get(address):
                found.append(Ungated(library, _name_of(holder), pointer.field, _reason(pointer)))
    return found


def _class_of(holder: object) -> type:
    """The class that the pointer belongs to."""
    if type(holder) in _DESCRIPTORS:
        return holder.__objclass__  # type: ignore[attr-defined, no-any-return]
    return holder if issubclass(type(holder), type) else type(holder)  # type: ignore[return-value]


def _name_of(holder: object) -> str:
    owner = pointers.c_name_of(_class_of(holder))
    named = type(holder) in (*_DESCRIPTORS, types.BuiltinFunctionType)
    return f"{owner}.{holder.__name__}" if named else owner  # type: ignore[attr-defined]


def _reason(pointer: Pointer) -> str:
    if pointer.field in _MEMORY_SLOTS:
        return _MEMORY
    if pointer.address in gating.compared:
        return _COMPARED
    owner = _class_of(pointer.holder)
    if pointer.field == "tp_dealloc" and pointers.is_numeric_buffer(owner):
        return _DATA
    is_instance = owner is type(pointer.holder)
    if not is_instance and (
        pointers.c_name_of(owner).startswith("_cython_") or pointers.is_cython_function(owner)
    ):
        return _CYTHON
    return _FULL if gating.status().gates == _MOST_GATES else UNEXPLAINED
