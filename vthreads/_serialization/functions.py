"""Finding a function, and its code, by module and qualified name.

A name often leads to a decorator's result, so the search goes on through whatever that wraps. A
nested function has no name to look up; its code is a constant of the function around it. Saving
does the same search as loading, and uses a name only if the search finds the code.
"""

import contextlib
import importlib
import os
import platform
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

import cloudpickle

from vthreads._cpython.frames import bytecode
from vthreads._serialization.envelope import FunctionName, refusal

_WRAPPED = "__wrapped__", "__func__", "fget", "fset", "fdel"
_WIDEST_SEARCH = 200  # objects behind one name


def importable_module(namespace: dict[str, object]) -> ModuleType | None:
    """The module with these globals, if another process can be expected to have it too."""
    name = namespace.get("__name__")
    if (
        not isinstance(name, str)
        or getattr(sys.modules.get(name), "__dict__", None) is not namespace
    ):
        return None
    if name == "__main__" and not os.path.isfile(str(namespace.get("__file__", ""))):
        return None  # a prompt, a notebook or `python -c`
    by_value = cloudpickle.list_registry_pickle_by_value()
    if any(f"{name}.".startswith(f"{package}.") for package in by_value):
        return None
    return sys.modules[name]


def look_up(module: ModuleType, qualname: str) -> object:
    """What a dotted name stands for, as its class or module holds it; or None."""
    found: object = module
    for part in qualname.split("."):
        if isinstance(found, type) and part.startswith("__") and not part.endswith("__"):
            part = f"_{found.__name__.lstrip('_')}{part}"
        found = getattr(found, "__dict__", {}).get(part)
    return found


def functions_named(module: ModuleType, qualname: str) -> Iterator[FunctionType]:
    """The functions that were defined under this name. A property may have three."""
    queue = deque([look_up(module, qualname)])
    seen: dict[int, object] = {}
    while queue and len(seen) < _WIDEST_SEARCH:
        each = queue.popleft()
        if id(each) in seen:
            continue
        seen[id(each)] = each
        if (
            type(each) is FunctionType
            and each.__globals__ is vars(module)
            and each.__code__.co_qualname == qualname
        ):
            yield each
        queue.extend(_wrapped_by(each))


def _wrapped_by(wrapper: object) -> list[object]:
    found: list[object] = []
    for name in (*_WRAPPED, "func"):
        with contextlib.suppress(Exception):  # a proxy may raise anything
            found.append(getattr(wrapper, name))
    if type(wrapper) is FunctionType:
        for cell in wrapper.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                found.append(cell.cell_contents)
    elif not issubclass(type(wrapper), type):
        with contextlib.suppress(Exception):
            found.extend(vars(wrapper).values())
    return [each for each in found if callable(each)]


def _codes_named(module: ModuleType, qualname: str) -> Iterator[CodeType]:
    # On 3.11 a comprehension's name is its function's, then `<locals>`; inside it there is none.
    for function in functions_named(module, qualname.partition(".<locals>.")[0]):
        for code in bytecode.nested(function.__code__):
            if code.co_qualname == qualname:
                yield code


def matching_code(module: ModuleType, qualname: str, fingerprint: str) -> CodeType | None:
    codes = _codes_named(module, qualname)
    return next((code for code in codes if bytecode.fingerprint(code) == fingerprint), None)


def name_of(code: CodeType, namespace: dict[str, object]) -> FunctionName | None:
    """The name under which `load` finds this code, or None if it must be saved whole."""
    module, fingerprint = importable_module(namespace), bytecode.fingerprint(code)
    if module is None or matching_code(module, code.co_qualname, fingerprint) is None:
        return None
    return FunctionName(module.__name__, code.co_qualname, fingerprint)


def load(name: FunctionName, saved_by: str) -> tuple[CodeType, dict[str, object]]:
    """The code and the globals of a function, which must be as it was."""
    title = f"the function {name.module}.{name.qualname}"
    try:
        module = importlib.import_module(name.module)
    except Exception as error:
        raise refusal(f"{title} is missing: its module cannot be imported ({error!r})") from error
    code = matching_code(module, name.qualname, name.fingerprint)
    if code is not None:
        return code, vars(module)
    if not any(_codes_named(module, name.qualname)):
        advice = "; resume it from the script that saved it" if name.module == "__main__" else ""
        raise refusal(f"{title} is missing{advice}")
    reason = f"{title} has changed since the thread was saved"
    if saved_by != platform.python_version():
        reason += f", or Python {saved_by} compiled it differently"
    raise refusal(reason)
