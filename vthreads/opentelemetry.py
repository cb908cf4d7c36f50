"""OpenTelemetry: work keeps the span that started it, and the figures of `stats()` are metrics.

Only OpenTelemetry's own context passes to new threads. Were all context variables to pass, turning
tracing on would change what a program does: a thread would see its starter's Flask request.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import cast

from vthreads._core import runtime
from vthreads._diagnostics.counters import Stats, stats_with
from vthreads._diagnostics.spread import spread
from vthreads._os.unpatched import monotonic
from vthreads._sync.lock import Lock
from vthreads._threads.propagation import propagate
from vthreads._threads.thread import ThreadState, state_of

try:
    from opentelemetry import context, metrics
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'vthreads.opentelemetry needs the extra "opentelemetry"; install that with:'
        " pip install opentelemetry-api",
        name=error.name,
    ) from None

__all__ = ["instrument"]

_SAMPLE = 2000  # With more threads than this, the counts by state are estimates.
_STATES = ("runnable", "blocked", "waiting", "timed_waiting")
_TOTALS = ("started", "steals", "preemptions", "compensations", "pins", "stalls", "hand_offs")

_lock = Lock()  # It guards the two below.
_is_propagating = False
_providers: list[metrics.MeterProvider | None] = []  # None stands for the global one.


def instrument(meter_provider: metrics.MeterProvider | None = None) -> None:
    """Give new threads and executors' tasks their starter's span, and publish metrics.

    The metrics go to `meter_provider`, or else to the global one, which may be set later. Calling
    this again changes nothing, except to publish to another provider.
    """
    global _is_propagating
    provider = meter_provider or metrics.get_meter_provider()
    with _lock:
        if not _is_propagating:
            _propagate()
            _is_propagating = True
        # Until the global provider is set, a proxy is in its place.
        if provider not in [each or metrics.get_meter_provider() for each in _providers]:
            _publish(provider.get_meter("vthreads"))
            _providers.append(meter_provider)


def _propagate() -> None:
    token = context.attach(context.get_current())
    context.detach(token)
    variable = getattr(token, "var", None)
    if not isinstance(variable, ContextVar):
        raise RuntimeError(
            "OpenTelemetry's context is not kept in a context variable; unset OTEL_PYTHON_CONTEXT."
        )
    propagate(variable)


def _estimate(turn: int) -> Stats:
    """As `stats()`, from the states of only some of the threads. Their total is exact."""
    tasks = runtime.tasks()
    shares: defaultdict[ThreadState, float] = defaultdict(float)
    for task, weight in spread(tasks, _SAMPLE, turn):
        shares[state_of(task)] += weight
    # Rounding the running sum keeps the total.
    counts, reached = dict.fromkeys(ThreadState, 0), 0.0
    for state, share in shares.items():
        counts[state] = round(reached + share) - round(reached)
        reached += share
    return stats_with(counts.__getitem__)


class _Readings:
    """A collection asks each instrument once, and they all share one reading."""

    _SHELF_LIFE = 1.0

    def __init__(self) -> None:
        self._unread: dict[str, float] = {}
        self._taken_at = 0.0
        self._turn = 0

    def take(self, field: str) -> float:
        value = self._unread.pop(field, None)
        if value is None or monotonic() - self._taken_at > self._SHELF_LIFE:
            self._turn += 1
            figures = dataclasses.asdict(_estimate(self._turn))
            value = figures.pop(field)
            self._unread, self._taken_at = figures, monotonic()
        return cast(float, value)


def _publish(meter: metrics.Meter) -> None:
    readings = _Readings()

    def by_state(options: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for state in _STATES:
            yield metrics.Observation(readings.take(state), {"state": state})

    def observe(field: str, options: metrics.CallbackOptions) -> list[metrics.Observation]:
        return [metrics.Observation(readings.take(field))]

    meter.create_observable_up_down_counter(
        "vthreads.threads", [by_state], "{thread}", "Live virtual threads, by state"
    )
    for field in dataclasses.fields(Stats):
        if field.name not in ("threads", *_STATES):
            name, callbacks = f"vthreads.{field.name}", [functools.partial(observe, field.name)]
            words = f"vthreads.stats().{field.name}"
            if field.name in _TOTALS:
                meter.create_observable_counter(name, callbacks, description=words)
            elif field.type is int:
                meter.create_observable_up_down_counter(name, callbacks, description=words)
            else:
                meter.create_observable_gauge(name, callbacks, "s", words)
