"""Patches that can be switched on and off, and that cost nothing while they are off."""

import ctypes
import gc
from collections.abc import Callable
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

from vthreads._cpython import capi, interpreter, patching

Function = Callable[..., Any]
Maker = Callable[[Function], Function]  # Given the original, it returns the replacement.

_WORDS = (patching._DEFINITION, patching._SELF, patching._VECTORCALL)
_type_modified = capi.function("PyType_Modified", None, ctypes.py_object)


class _Redirection:
    """Both ways for one built-in function. Making one takes memory for good, so it is kept."""

    def __init__(self, function: Function, make: Maker) -> None:
        self._function = function
        self._fields = capi.words(id(function) + capi.HEADER, max(_WORDS) + 1)
        self._off = self._read()
        redirect(function, make(patching.original(function)))
        self._on = self._read()

    def _read(self) -> list[int]:
        return [self._fields[index] for index in _WORDS]

    def _write(self, values: list[int]) -> None:
        fields, (first, second, third) = self._fields, _WORDS
        with interpreter.world_stopped():
            fields[first], fields[second], fields[third] = values

    def switch_on(self) -> None:
        self._write(self._on)

    def switch_off(self) -> None:
        self._write(self._off)


def redirect(function: Function, replacement: Function) -> None:
    """Make a built-in function or bound method call `replacement` from now on."""
    patching.replace(SimpleNamespace(function=function), "function", replacement)


def set_in_static_type(owner: type, name: str, value: object) -> None:
    """From Python 3.13 some types keep their dictionary where assignment does not look."""
    (dictionary,) = gc.get_referents(vars(owner))

    def put(value: object) -> None:
        interpreter.keep_forever(dictionary[name])  # A cache may point to it for a moment more.
        dictionary[name] = value
        _type_modified(owner)

    previous = dictionary[name]
    put(value)
    patching.on_restore(lambda: put(previous))


class TemporaryPatches:
    """A set of patches. Its user must not switch it from two threads at once."""

    def __init__(self) -> None:
        self._wanted: list[tuple[object, str, Maker]] = []
        self._redirections: dict[int, _Redirection] = {}
        self._undo: list[Callable[[], object]] = []

    def add(self, owner: object, name: str, make: Maker) -> None:
        """While on, `owner.name` is `make(the original)`, if this platform has it."""
        if hasattr(owner, name):
            self._wanted.append((owner, name, make))

    def switch_on(self) -> None:
        for owner, name, make in self._wanted:
            current = getattr(owner, name)
            if type(current) is BuiltinFunctionType:
                self._redirect(current, make)
            else:
                self._rebind(owner, name, make(current))

    def switch_off(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _redirect(self, function: Function, make: Maker) -> None:
        """The function keeps its identity, so references that were taken earlier follow."""
        if id(function) not in self._redirections:
            self._redirections[id(function)] = _Redirection(function, make)
        redirection = self._redirections[id(function)]
        redirection.switch_on()
        self._undo.append(redirection.switch_off)

    def _rebind(self, owner: object, name: str, replacement: Function) -> None:
        previous = vars(owner).get(name, patching._MISSING)
        patching._assign(owner, name, replacement)

        def undo() -> None:
            if vars(owner).get(name) is replacement:  # Otherwise the program has set its own.
                patching._assign(owner, name, previous)

        self._undo.append(undo)
