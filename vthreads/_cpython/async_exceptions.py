"""`ctypes.pythonapi.PyThreadState_SetAsyncExc`, with which libraries enforce time limits."""

import ctypes
from collections.abc import Callable

from vthreads._cpython.patching import rebind

Error = BaseException | type[BaseException]
# It is given an ident, and an exception or None to withdraw one. It says whether it took the call.
Interceptor = Callable[[int, Error | None], bool]
_NAME = "PyThreadState_SetAsyncExc"


class _StandIn:
    """The replacement forwards attributes, since callers set `argtypes` on the function."""

    def __init__(self, function: Callable[[object, object], int], interceptor: Interceptor) -> None:
        vars(self).update(_function=function, _interceptor=interceptor)

    def __getattr__(self, name: str) -> Callable[..., int]:
        return getattr(vars(self)["_function"], name)  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._function, name, value)

    def __call__(self, ident: object, error: object) -> int:
        number, given = getattr(ident, "value", ident), error
        if isinstance(given, ctypes.py_object):
            given = given.value if given else None
        wanted = given if isinstance(given, (type, BaseException)) else None
        if isinstance(number, int) and self._interceptor(number, wanted):
            return 1
        return self._function(ident, error)


def intercept(interceptor: Interceptor) -> None:
    rebind(ctypes.pythonapi, _NAME, _StandIn(getattr(ctypes.pythonapi, _NAME), interceptor))
