"""Fast-path wrappers: making a Python function try a C fast path first, in place.

The function keeps its identity and its signature, and stays a Python function, so references,
mocks and introspection are not affected. Only its code changes: it tries the C, and if that
declines, calls a copy of what it was. That call takes no C stack, which every parked thread would
pay for. And since the result comes back through an atomic step, a signal handler cannot run between
an operation and the statement that stores its result.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

from vthreads._cpython.sections import atomic_step

F = TypeVar("F", bound=Callable[..., object])

DECLINED = object()  # The C leaves the whole call to the Python.
UNFINISHED = object()  # Within the C, an attempt has found that it would have to wait.

make_direct_call: Callable[..., Callable[..., object]] | None = None  # The extension provides it.

# The strings become the objects that they name. The function must keep its number of free
# variables, and the line after `return` uses them at no cost.
_WRAPPER = """
def enclosing({free}):
    def wrapper({parameters}):
        _fast = "fast"
        _declined = "declined"
        if (_result := _fast({names})) is _declined:
            _python = "python"
            return _python({parameters})
        return _result
        ({free})
    return wrapper
"""


def copy_of(function: F) -> F:
    """A function that keeps doing what this one does now."""
    source = cast(FunctionType, function)
    copy = FunctionType(
        source.__code__, source.__globals__, None, source.__defaults__, source.__closure__
    )
    return cast(F, copy)


def direct_call(kind: str, original: Callable[..., object], python: F, *settings: object) -> F:
    """`python`, a wrapper of `original`; but C calls `original` itself if that will not wait.

    `kind` names the test in `_speedups/native/direct.c`, which is given the `settings`.
    """
    if make_direct_call is None:
        return python
    in_c = make_direct_call(kind, original, python, settings)
    return cast(F, functools.update_wrapper(in_c, original))


def add_fast_path(function: Callable[..., object], fast: Callable[..., object]) -> None:
    """`fast` gets one argument for each of `function`'s parameters."""
    code = function.__code__
    arguments = inspect.getargs(code)
    starred = [(arguments.varargs, "*"), (arguments.varkw, "**")]
    parameters = ", ".join(arguments.args + [stars + name for name, stars in starred if name])
    source = _WRAPPER.format(
        free=", ".join(code.co_freevars),
        parameters=parameters,
        names=parameters.replace("*", ""),
    )
    made: dict[str, Callable[..., FunctionType]] = {}
    exec(compile(source, __file__, "exec"), made)
    wrapper = made["enclosing"](*code.co_freevars)
    objects = {"fast": fast, "python": copy_of(function), "declined": DECLINED}
    wrapper.__code__ = wrapper.__code__.replace(
        co_consts=tuple(objects.get(each, each) for each in wrapper.__code__.co_consts),
        co_posonlyargcount=code.co_posonlyargcount,
        co_name=code.co_name,
        co_qualname=code.co_qualname,
    )
    function.__code__ = atomic_step(wrapper).__code__
