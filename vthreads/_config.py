"""Settings: their ranges, their environment variables and their defaults."""

import math
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

# The build decides how objects and frames are laid out. On a free-threaded one the GIL can still
# be turned on at any time, which importing one extension is enough to do.
FREE_THREADED = "t" in sys.abiflags
gil_enabled: Callable[[], bool] = getattr(sys, "_is_gil_enabled", (True).__bool__)
PACKAGE = os.path.dirname(__file__) + os.sep  # Every source file of vthreads is under this.
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}

T = TypeVar("T")


class _Range(NamedTuple):
    types: tuple[type, ...]
    parse: Callable[[str], float]
    low: float
    high: float
    wording: str


def _whole(low: int, high: int) -> _Range:
    return _Range((int,), int, low, high, f"a whole number from {low} to {high}")


_TRUE_OR_FALSE = _Range((bool,), lambda text: _SWITCH[text.lower()], 0, 1, "true or false")
_RANGES = {
    "parallelism": _whole(1, 256),
    "max_carriers": _whole(1, 32767),
    "max_threads": _whole(1, 1_000_000_000),
    "time_slice": _Range((int, float), float, 0, 60, "a number of seconds from 0 (off) to 60"),
    "keep_alive": _Range((int, float), float, 0, 86400, "a number of seconds from 0 to 86400"),
    "inspect": _TRUE_OR_FALSE,
    "native": _TRUE_OR_FALSE,
    "max_shadows": _whole(0, 4_194_304),
}
_DEFAULTS = {
    "max_carriers": 512,
    "max_threads": 10_000_000,
    "time_slice": 0.01,
    "keep_alive": 2.0,
    "inspect": False,
    "native": True,
    "max_shadows": None,  # The operating system sets the limit.
}
configured: dict[str, Any] = {}  # what `configure()` has set
listeners: list[Callable[[], object]] = []  # called after `configure()`


def check(name: str, value: T) -> T:
    """Return `value` if it suits the setting `name`, and raise if not."""
    allowed = _RANGES[name]
    message = f"{name} is {value!r}; set it to {allowed.wording}."
    if type(value) not in allowed.types or not isinstance(value, int | float):
        raise TypeError(message)
    if not allowed.low <= value <= allowed.high:
        raise ValueError(message)
    return value


def _chosen(name: str, given: object) -> Any:
    """The value that the user chose: by argument, by `configure()` or in the environment."""
    if given is not None:
        return check(name, given)
    if name in configured:
        return configured[name]
    variable = f"VTHREADS_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    try:
        return check(name, _RANGES[name].parse(text))
    except (KeyError, ValueError):
        raise ValueError(f"{variable} is {text!r}; set it to {_RANGES[name].wording}.") from None


def setting(name: str, given: object = None) -> Any:
    """The value in force for a setting other than `parallelism`."""
    value = _chosen(name, given)
    return _DEFAULTS[name] if value is None else value


def words_in(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read().split()
    except OSError:
        return []


def cpu_quota(membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> float:
    """How many cores' worth of time this process's cgroup and those above it allow."""
    cores = math.inf
    for line in words_in(membership):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            mount, files = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # This is version 1.
            mount, files = f"{root}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own group at the root, so every level is tried.
        names = group.split("/")
        for depth in range(1, len(names) + 1):
            folder = mount + "/".join(names[:depth])
            words = [word for name in files for word in words_in(f"{folder}/{name}")]
            if len(words) == 2 and words[0].isdigit():  # No limit is "max" or -1.
                cores = min(cores, int(words[0]) / int(words[1]))
    return cores


def usable_cores() -> int:
    cores = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    return math.ceil(min(cores, cpu_quota(), 256))


class PoolSettings(NamedTuple):
    """What one pool of carriers runs with."""

    parallelism: int
    max_carriers: int
    time_slice: float
    keep_alive: float


def pool_settings(
    parallelism: int | None = None,
    max_carriers: int | None = None,
    time_slice: float | None = None,
    keep_alive: float | None = None,
) -> PoolSettings:
    """Fill in what is not given, and check that the values agree."""
    cap = setting("max_carriers", max_carriers)
    count = _chosen("parallelism", parallelism) or (1 if gil_enabled() else usable_cores())
    if count > cap:
        if _chosen("parallelism", parallelism) and (parallelism or not max_carriers):
            raise ValueError(f"max_carriers is {cap}; set it to at least parallelism ({count}).")
        count = cap
    return PoolSettings(
        count, cap, setting("time_slice", time_slice), setting("keep_alive", keep_alive)
    )
