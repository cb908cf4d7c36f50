"""`ScopedValue`: a context variable that can be set only for the length of a block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Generic, TypeVar, overload

T = TypeVar("T")
D = TypeVar("D")
_UNBOUND = object()


class _Binding(Generic[T]):
    __slots__ = ("outer", "value", "withdrawn")

    def __init__(self, value: T, outer: "_Binding[T] | None") -> None:
        self.value, self.outer, self.withdrawn = value, outer, False


class ScopedValue(Generic[T]):
    """A value that a block lends to all that it calls and forks."""

    __module__ = "vthreads"
    __slots__ = ("_variable",)

    def __init__(self, name: str = "unnamed") -> None:
        if not isinstance(name, str):
            raise TypeError(f"a ScopedValue's name must be a str, not {name!r}")
        self._variable: ContextVar[_Binding[T]] = ContextVar(name)

    @contextlib.contextmanager
    def bind(self, value: T) -> Iterator[T]:
        """A block in which `get` returns `value`."""
        binding = _Binding(value, self._variable.get(None))
        token = self._variable.set(binding)
        try:
            yield value
        finally:
            try:
                self._variable.reset(token)
            except ValueError:  # Another thread has closed the generator that this block is in.
                binding.withdrawn = True

    def _binding(self) -> "_Binding[T] | None":
        binding = self._variable.get(None)
        while binding is not None and binding.withdrawn:
            binding = binding.outer
        return binding

    @overload
    def get(self) -> T: ...

    @overload
    def get(self, default: D) -> T | D: ...

    def get(self, default: object = _UNBOUND) -> object:
        """The innermost binding. Without one, return `default` or raise `LookupError`."""
        binding = self._binding()
        value = default if binding is None else binding.value
        if value is _UNBOUND:
            raise LookupError(f"{self!r} is not bound here; call get() inside its bind() block.")
        return value

    def is_bound(self) -> bool:
        return self._binding() is not None

    def __repr__(self) -> str:
        return f"ScopedValue({self._variable.name!r})"
