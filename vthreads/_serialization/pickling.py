"""Pickling what frames hold, where cloudpickle alone would change how the program goes on.

- Cells keep their identity, so a frame and its closures still share their variables.
- A nested function keeps its module's globals, and not a copy of them.
- A script's own functions and classes go by name, as an imported module's do.
- A view of a dict, and a loop over its values, see later changes to it.
- An exception keeps its cause, its context and the lines of its traceback.
- The runtime's own objects are refused: each is tied to threads that are not being saved.
"""

import ast
import collections
import contextlib
import copyreg
import enum
import gc
import io
import itertools
import operator
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, TracebackType
from typing import cast

import cloudpickle

from vthreads._serialization import functions, makers, threads
from vthreads._serialization.slots import Global

Reduction = tuple[object, ...]

_PROTOCOL = 5
_DICT_ITERATORS: dict[type, str] = {
    type(iter({}.values())): "values",
    type(iter({}.items())): "items",
    type(reversed({}.values())): "reversed values",
    type(reversed({}.items())): "reversed items",
}
_DICT_VIEWS: dict[type, object] = {
    type({}.keys()): dict.keys,
    type({}.values()): dict.values,
    type({}.items()): dict.items,
}
_FUNCTION_FIELDS = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
)
_EXCEPTION_FIELDS = "__cause__", "__context__", "__suppress_context__", "__traceback__"


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles objects for the current thread, whose frames have these globals."""

    def __init__(self, namespaces: Iterable[dict[str, object]]) -> None:
        self.output = io.BytesIO()
        super().__init__(self.output, _PROTOCOL)
        self._namespaces = list({id(each): each for each in namespaces}.values())
        self._thread = threading.current_thread()
        self.own_thread: list[object] = []  # has the thread, once an object has referred to it

    def reducer_override(self, value: object) -> object:
        kind = type(value)
        if kind is CellType:
            return _reduce_cell(cast(CellType, value))
        if kind is Global:
            return makers.module_global, tuple(cast(Global, value))
        if kind is FunctionType:
            return self._reduce_function(cast(FunctionType, value))
        if issubclass(kind, type):
            return self._reduce_class(cast(type, value))
        if value is self._thread:
            self.own_thread.append(value)
            arguments = threads.saved_class(self._thread), self._thread.name, self._thread.daemon
            state = threads.own_attributes(self._thread)
            return makers.thread, arguments, state, None, None, makers.set_attributes
        if issubclass(kind, BaseException):
            return self._reduce_exception(cast(BaseException, value))
        if kind is TracebackType:
            return _reduce_traceback(cast(TracebackType, value))
        if kind in _DICT_ITERATORS:
            return _reduce_dict_iterator(cast(Iterator[object], value))
        if kind in _DICT_VIEWS and _is_plain_dict(source := gc.get_referents(value)[0]):
            return _DICT_VIEWS[kind], (source,)
        if kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr):
            raise TypeError("it is a file")  # of which cloudpickle would make a `StringIO`
        if kind is itertools.count:
            return _reduce_count(value)
        if kind is object:
            return self._reduce_sentinel(value)
        if _is_tied_to_threads(kind):
            raise TypeError(f"a {kind.__module__}.{kind.__qualname__} belongs to running threads")
        return NotImplemented

    def _reduce_class(self, kind: type) -> object:
        for name in ("Lock", "RLock"):  # when patched, they are not where their names say
            if kind is getattr(threading, name):
                return makers.module_global, ("threading", name)
        original = threads.original_class(kind)
        if original is not kind:
            return makers.thread_class, (original,)
        return NotImplemented if _has_name(kind) else super().reducer_override(kind)

    def _reduce_function(self, function: FunctionType) -> object:
        if _has_name(function):
            return NotImplemented
        code, module = function.__code__, functions.importable_module(function.__globals__)
        if module is None:
            reduction = super().reducer_override(function)
            if reduction is NotImplemented:
                return reduction
            make, (*arguments, _stand_in_cells), *rest = reduction
            return make, (*arguments, function.__closure__), *rest
        if list(functions.functions_named(module, code.co_qualname)) == [function]:
            return makers.decorated_function, (module.__name__, code.co_qualname)
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        with contextlib.suppress(NameError):  # from 3.14 they are evaluated now, and may not exist
            fields["__annotations__"] = function.__annotations__
        parts, state = (module.__name__, code, function.__closure__), (vars(function), fields)
        return makers.nested_function, parts, state, None, None, makers.set_attributes

    def _reduce_exception(self, error: BaseException) -> object:
        kind = type(error)
        custom = self.dispatch_table.get(kind)
        reduction = error.__reduce_ex__(_PROTOCOL) if custom is None else custom(error)
        if isinstance(reduction, str) or len(reduction) > 3:
            return reduction
        make, arguments, own_state = (*reduction, None)[:3]
        fields = {name: getattr(error, name) for name in _EXCEPTION_FIELDS}
        reducers = kind.__reduce__, kind.__reduce_ex__
        if make is kind and not (custom or any(type(each) is FunctionType for each in reducers)):
            make, arguments = makers.exception, (kind, arguments)
            slots: list[str] = copyreg._slotnames(kind)  # type: ignore[attr-defined]
            fields |= {name: getattr(error, name) for name in slots if hasattr(error, name)}
        return make, arguments, (own_state, fields), None, None, makers.restore_exception

    def _reduce_sentinel(self, value: object) -> object:
        """A bare `object()` has nothing but its identity, which only a name can keep."""
        for module in filter(None, map(functions.importable_module, self._namespaces)):
            for name, each in vars(module).copy().items():
                if each is value:
                    return makers.module_global, (module.__name__, name)
        return NotImplemented


def _has_name(value: type | FunctionType) -> bool:
    home = getattr(sys.modules.get(value.__module__), "__dict__", {})
    module = functions.importable_module(home)
    return module is not None and functions.look_up(module, value.__qualname__) is value


def _is_tied_to_threads(kind: type) -> bool:
    return not issubclass(kind, enum.Enum) and any(
        base is threading.Thread or str(base.__module__).partition(".")[0] == "vthreads"
        for base in kind.__mro__
    )


def _reduce_cell(cell: CellType) -> Reduction:
    """The contents come second, since they may lead back to the cell."""
    try:
        return makers.cell, (), (cell.cell_contents,), None, None, makers.fill_cell
    except ValueError:
        return makers.cell, ()


def _reduce_traceback(first: TracebackType) -> Reduction:
    places = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0)
        for frame, line in traceback.walk_tb(first)
    ]
    return makers.traceback, (places,)


def _is_plain_dict(source: object) -> bool:
    """Whether its copy is sure to be a dict with the same order."""
    return type(source) in (dict, collections.defaultdict, collections.Counter)


def _reduce_dict_iterator(iterator: Iterator[object]) -> object:
    if not operator.length_hint(iterator):
        return NotImplemented
    source = next(each for each in gc.get_referents(iterator) if isinstance(each, dict))
    if not _is_plain_dict(source):
        return NotImplemented
    rest = iterator.__reduce__()[1][0]
    return makers.dict_iterator, (source, _DICT_ITERATORS[type(iterator)], len(source), rest)


def _reduce_count(counter: object) -> object:
    """From 3.14 nothing in `itertools` can be pickled, but this is how endless loops count."""
    try:
        return itertools.count, ast.literal_eval(repr(counter)[len("count") : -1] + ",)")
    except (ValueError, SyntaxError):  # it counts something other than plain numbers
        return NotImplemented
