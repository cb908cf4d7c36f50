"""Pins: a carrier stuck in a call that vthreads does not know. Each place is reported once."""

from types import CodeType

from vthreads._config import PACKAGE
from vthreads._core import lifecycle, notices
from vthreads._core.scheduler.carrier import Carrier
from vthreads._core.scheduler.pool import Pool
from vthreads._core.task import name_of

_OWN_CARRIERS = 128  # After a pin, so many threads with that target get carriers of their own.
_REPORT_UNFINISHED = 2.5
_MOST_PLACES = 1000


class Place:
    """Where pins happen, and how bad they have been. The monitor writes; any thread reads."""

    def __init__(self, stack: list[tuple[str, int, str]]) -> None:
        self.stack = stack  # Each has a file, line and function, outermost first.
        self.count = 0
        self.longest = 0.0


places: dict[tuple[str, int, str], Place] = {}
lifecycle.reset_in_child.add(lifecycle.Stage.RUNTIME, places.clear)


class Pin:
    """One pin, followed by the monitor from its detection to its end."""

    def __init__(
        self, pool: Pool, carrier: Carrier, frames: list[tuple[CodeType, int]], began: float
    ) -> None:
        self._pool, self._carrier = pool, carrier
        self._began = began
        self._target = carrier.task.kind_of_work()
        self._thread = name_of(carrier.task.thread)
        self._stack = [
            (code.co_filename, line, code.co_name)
            for code, line in reversed(frames)
            if not code.co_filename.startswith(PACKAGE)
        ] or [("<built-in>", 0, getattr(self._target, "co_name", str(self._target)))]
        self._place: Place | None = None

    def lasts(self, now: float) -> None:
        """Call this at each look, once the pin is long enough to count."""
        duration = now - self._began
        if self._place is None:
            self._pool.count("pins")
            self._pool.pinning_targets[self._target] = _OWN_CARRIERS
            self._place = Place(self._stack)
            if len(places) < _MOST_PLACES or self._stack[-1] in places:
                self._place = places.setdefault(self._stack[-1], self._place)
            self._place.count += 1
        self._place.longest = max(self._place.longest, duration)
        if duration >= _REPORT_UNFINISHED:
            self._report(f"has pinned {self._carrier.name} for {duration:.2f} s so far")

    def ends(self, now: float) -> None:
        if self._place is not None:
            self._place.longest = max(self._place.longest, now - self._began)
            self._report(f"pinned {self._carrier.name} for {now - self._began:.2f} s")

    def _report(self, event: str) -> None:
        lines = [f'  File "{file}", line {line}, in {name}' for file, line, name in self._stack]
        notices.once(
            self._stack[-1],
            f"Virtual thread {self._thread!r} {event}, in a call that vthreads cannot park."
            " Threads that had started on that carrier had to wait.\n" + "\n".join(lines) + "\n"
            "Wrap the call with vthreads.offload(), or keep this thread on an OS thread with"
            " patch_all(platform_threads=[...]).",
        )
