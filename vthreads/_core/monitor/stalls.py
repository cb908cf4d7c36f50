"""The record of calls that held up a carrier. One of 5 ms is a stall, and one of 0.1 s also a pin.

Stalls are totalled by place, and so are the calls that were handed off instead. Each place that
pins is logged once.
"""

from types import CodeType

from vthreads._config import PACKAGE
from vthreads._core import lifecycle, notices
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.scheduler.pool import Pool
from vthreads._core.task import name_of

SHORTEST_STALL, _SHORTEST_PIN = 0.005, 0.1
_REPORT_UNFINISHED = 2.5  # A pin that lasts this long is logged before it ends.
_MOST_PLACES = 1000

Site = tuple[str, int, str]  # The file, line and function.

_RELEASED_GIL = (
    "in a call that vthreads cannot park. Threads that had started on that carrier had to wait.",
    "Wrap the call with vthreads.offload(), or keep this thread on an OS thread with"
    " patch_all(platform_threads=[...]).",
)
_KEPT_GIL = (
    "in a call that kept the GIL. Every other thread had to wait, as it would on OS threads.",
    "Split the work into smaller calls, or move it to another process.",
)


class Place:
    """Where long calls are made, and how long they have been. Any thread may read it."""

    def __init__(self, stack: list[Site]) -> None:
        self.stack = stack  # This is outermost first.
        self.count = self.pins = 0
        self.seconds = self.longest = 0.0


class Places(dict[Site, Place]):
    def count_call(self, stack: list[Site]) -> Place:
        if stack[-1] not in self and len(self) >= _MOST_PLACES:
            stack = [("<elsewhere>", 0, "")]
        place = self.get(stack[-1]) or self.setdefault(stack[-1], Place(stack))
        place.count += 1
        return place


stalled = Places()  # The monitor writes these.
handed_off = Places()  # Carriers write these.
lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, stalled.clear)
lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, handed_off.clear)


class Stall:
    """One stall, from when it is long enough to count until its end."""

    def __init__(
        self, pool: Pool, carrier: Carrier, frames: list[tuple[CodeType, int]], keeps_gil: bool
    ) -> None:
        self._pool, self._carrier, self._keeps_gil = pool, carrier, keeps_gil
        target = carrier.task.kind_of_work()
        self._thread = name_of(carrier.task.thread)
        self._stack = [
            (code.co_filename, line, code.co_name)
            for code, line in reversed(frames)
            if not code.co_filename.startswith(PACKAGE)
        ] or [("<built-in>", 0, getattr(target, "co_name", str(target)))]
        self._seconds = 0.0
        self.is_pin = False
        self._place = stalled.count_call(self._stack)
        pool.count("stalls")

    def has_lasted(self, seconds: float) -> None:
        self._place.seconds += seconds - self._seconds
        self._place.longest = max(self._place.longest, seconds)
        self._seconds = seconds
        if seconds >= _SHORTEST_PIN and not self.is_pin:
            self.is_pin = True
            self._place.pins += 1
            self._pool.count("pins")
        if seconds >= _REPORT_UNFINISHED and not self._keeps_gil:
            self._report(f"has pinned {self._carrier.name} for {seconds:.2f} s so far")

    def ends(self) -> None:
        # Loading a large library takes long, happens once, and has no cure.
        if self.is_pin and not self._stack[-1][0].startswith("<frozen importlib"):
            self._report(f"pinned {self._carrier.name} for {self._seconds:.2f} s")

    def _report(self, event: str) -> None:
        harm, cure = _KEPT_GIL if self._keeps_gil else _RELEASED_GIL
        lines = [f'  File "{file}", line {line}, in {name}' for file, line, name in self._stack]
        heading = f"Virtual thread {self._thread!r} {event}, {harm}"
        notices.once(self._stack[-1], "\n".join([heading, *lines, cure]))
