"""The functions that a saved thread's pickle calls to make its objects again.

Saved bytes refer to this module and these functions by name, so names and parameters here are part
of the stored format.
"""

import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    TracebackType,
    WrapperDescriptorType,
)

from vthreads._cpython.frames import bytecode
from vthreads._serialization import functions, threads

Place = tuple[str, str, int]  # of an entry in a traceback: the file, the function and the line


def cell() -> CellType:
    return CellType()


def fill_cell(target: CellType, contents: tuple[object]) -> None:
    (target.cell_contents,) = contents


def module_global(module: str, name: str, method: str | None = None) -> object:
    found = getattr(importlib.import_module(module), name)
    return found if method is None else getattr(found, method)


def decorated_function(module: str, qualname: str) -> FunctionType:
    for function in functions.functions_named(importlib.import_module(module), qualname):
        return function
    raise LookupError(f"the function {module}.{qualname} is missing")


def nested_function(
    module: str, code: CodeType, cells: tuple[CellType, ...] | None
) -> FunctionType:
    """The module's own code is used if it is unchanged, since that has today's line numbers."""
    home = importlib.import_module(module)
    current = functions.matching_code(home, code.co_qualname, bytecode.fingerprint(code))
    return FunctionType(current or code, vars(home), closure=cells)


def set_attributes(target: object, state: tuple[dict[str, object], dict[str, object]]) -> None:
    """The first are put in the object's `__dict__`. The second are slots and the like."""
    vars(target).update(state[0])
    for name, value in state[1].items():
        object.__setattr__(target, name, value)


def dict_iterator(source: dict[object, object], view: str, size: int, rest: list[object]) -> object:
    if len(source) != size:  # the dict holds the iterator, and is still being loaded
        return iter(rest)
    items = getattr(dict, view.removeprefix("reversed "))(source)
    iterator: Iterator[object] = reversed(items) if view.startswith("reversed ") else iter(items)
    for _ in itertools.islice(iterator, size - len(rest)):
        pass
    return iterator


def exception(kind: type[BaseException], args: tuple[object, ...]) -> object:
    """Make it as its built-in base does. A subclass often takes other arguments than `args`."""
    error = _built_in_method(kind, "__new__")(kind, *args)
    _built_in_method(kind, "__init__")(error, *args)
    return error


def _built_in_method(kind: type, name: str) -> Callable[..., object]:
    methods = (vars(base).get(name) for base in kind.__mro__)
    return next(
        each for each in methods if isinstance(each, BuiltinMethodType | WrapperDescriptorType)
    )


def restore_exception(error: BaseException, state: tuple[object, dict[str, object]]) -> None:
    own_state, fields = state
    if own_state is not None:
        error.__setstate__(own_state)  # type: ignore[arg-type]
    set_attributes(error, ({}, fields))


def traceback(places: list[Place]) -> TracebackType | None:
    """Its frames are stand-ins, with no variables."""
    entry = None
    for file, name, line in reversed(places):
        code = _own_frame.__code__.replace(
            co_filename=file, co_name=name, co_qualname=name, co_firstlineno=line
        )
        entry = TracebackType(entry, next(FunctionType(code, {"sys": sys})()), -1, line)
    return entry


def _own_frame() -> Iterator[object]:
    """A generator's frame, unlike a function's, does not keep its callers' frames alive."""
    yield sys._getframe()


def thread(kind: type | None, name: str, daemon: bool) -> object:
    return threads.blank(kind, name, daemon)


def thread_class(kind: type) -> type:
    return threads.resumable_class(kind)
