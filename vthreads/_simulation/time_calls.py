"""The stdlib's ways of reading the time, made to give a simulated thread its run's clock."""

import datetime
import functools
import sys
import time
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType

from vthreads._core import atomic_step, current_director
from vthreads._cpython import patching
from vthreads._cpython.temporary_patches import (
    Function,
    Maker,
    TemporaryPatches,
    redirect,
    set_in_static_type,
)
from vthreads._os import unpatched
from vthreads._simulation import limits
from vthreads._simulation.clock import Clock
from vthreads._simulation.run import current_run
from vthreads._simulation.users_code import is_users

_Start = Callable[[Clock], int]
_STARTS: dict[str, _Start] = {
    "time": lambda clock: clock.wall_start,
    "monotonic": lambda clock: int(clock.start),
    "perf_counter": lambda clock: clock.counter_start,
}
_STARTS_BY_ID = {time.CLOCK_REALTIME: _STARTS["time"], time.CLOCK_MONOTONIC: _STARTS["monotonic"]}
# Some loops end only once the clock is past their deadline, and not at it, as in multiprocessing's
# `poll(0)`. So the clock creeps for a thread that has read it this often without a wait.
_OFTEN_IN_A_LIBRARY, _OFTEN = 50, 10_000
# These are the classes themselves, even while a tool such as freezegun has put others in place.
_DATETIME, _DATE = type(datetime.datetime.min), type(datetime.date.min)
_DATETIME = next(kind for kind in _DATETIME.__mro__ if kind.__module__ == "datetime")
_DATE = next(kind for kind in _DATE.__mro__ if kind.__module__ == "datetime")


def _is_library_timing(start: _Start) -> bool:
    """Whether a library is reading the clock that is meant for deadlines."""
    caller = sys._getframe(2).f_back
    is_library = caller is not None and not is_users(caller)
    return is_library and start is _STARTS["monotonic"]


def _read(start: _Start) -> Clock | None:
    """The current thread's virtual clock, if it has one. This counts as a reading."""
    run = current_run()
    if run is None:
        return None
    clock = run.clock
    clock.readings += 1
    count = run.current.readings = run.current.readings + 1
    if count % _OFTEN_IN_A_LIBRARY == 0 and (count % _OFTEN == 0 or _is_library_timing(start)):
        clock.creep()
    if clock.readings > limits.MOST_READINGS and run.carrier.runs_plain_code():
        clock.readings = 0
        run.exceed(sys._getframe(), limits.TOO_MANY_READINGS)
    return clock


def _for_the_runtime(real: Function) -> Function:
    @atomic_step
    def monotonic() -> object:
        run = current_director()
        return real() if run is None else run.clock.now  # type: ignore[attr-defined]

    return monotonic


def _seconds(start: _Start, clock: Clock) -> float:
    return start(clock) + clock.shown()


def _nanoseconds(start: _Start, clock: Clock) -> int:
    whole, fraction = divmod(clock.shown(), 1)
    return (start(clock) + int(whole)) * 10**9 + round(fraction * 1e9)


def _reader(unit: Callable[[_Start, Clock], float], start: _Start) -> Maker:
    def make(real: Function) -> Function:
        def read() -> object:
            clock = _read(start)
            return real() if clock is None else unit(start, clock)

        return read

    return make


def _reader_by_id(unit: Callable[[_Start, Clock], float]) -> Maker:
    def make(real: Function) -> Function:
        def read(which: int, /) -> object:
            value = real(which)
            clock = _read(_STARTS_BY_ID[which]) if which in _STARTS_BY_ID else None
            return value if clock is None else unit(_STARTS_BY_ID[which], clock)

        return read

    return make


def _wall_time() -> float | None:
    clock = _read(_STARTS["time"])
    return None if clock is None else _seconds(_STARTS["time"], clock)


def _of_seconds(real: Function) -> Function:
    return lambda seconds=None, /: real(_wall_time() if seconds is None else seconds)


def _of_fields(count: int) -> Maker:
    """For a function whose last argument, after `count` others, is the local time by default."""

    def make(real: Function) -> Function:
        def call(*args: object) -> object:
            now = _wall_time() if len(args) == count else None
            return real(*args) if now is None else real(*args, unpatched.time.localtime(now))

        return call

    return make


def add_to(patches: TemporaryPatches) -> None:
    patches.add(unpatched, "monotonic", _for_the_runtime)
    for suffix, unit in (("", _seconds), ("_ns", _nanoseconds)):
        for name, start in _STARTS.items():
            patches.add(time, name + suffix, _reader(unit, start))
        patches.add(time, "clock_gettime" + suffix, _reader_by_id(unit))
    for name in ("gmtime", "localtime", "ctime"):
        patches.add(time, name, _of_seconds)
    patches.add(time, "asctime", _of_fields(0))
    patches.add(time, "strftime", _of_fields(1))


def _constructor(owner: type, name: str, at: Function) -> Function:
    """A class method that gives the present, as `at(cls, seconds, ...)` gives any other time."""
    real = vars(owner)[name]

    def construct(cls: type, /, *args: object, **kwargs: object) -> object:
        value = real(cls, *args, **kwargs)  # This also gives the stdlib's errors and warnings.
        now = _wall_time()
        return value if now is None else at(cls, now, *args, **kwargs)

    construct.__name__, construct.__doc__ = name, real.__doc__
    return construct


@functools.cache
def patch_datetime() -> None:
    """This is done once and for good, since finding methods that are already bound, such as a
    dataclass's `default_factory=datetime.now`, takes a walk of the heap."""
    at = vars(_DATETIME)["fromtimestamp"]
    constructors: dict[tuple[type, str], Function] = {
        (_DATETIME, "now"): at,
        (_DATETIME, "utcnow"): lambda cls, now: at(cls, now, datetime.UTC).replace(tzinfo=None),
        (_DATE, "today"): lambda cls, now: cls.fromtimestamp(now),
    }
    built_ins = [each for each in patching.tracked_objects() if type(each) is BuiltinFunctionType]
    for (owner, name), constructor in constructors.items():
        construct = _constructor(owner, name, constructor)
        set_in_static_type(owner, name, classmethod(construct))
        for method in built_ins:
            cls = method.__self__
            if method.__name__ == name and isinstance(cls, type) and issubclass(cls, owner):
                redirect(method, MethodType(construct, cls))
