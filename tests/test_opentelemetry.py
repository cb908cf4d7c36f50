"""`vthreads.opentelemetry`, with the real SDK. Instrumenting lasts, so each test has a process."""

import importlib.util

import pytest

from tests.support import program


@pytest.fixture
def sdk(need):
    need(importlib.util.find_spec("opentelemetry"), "opentelemetry-sdk")


def every_way_of_starting_work():
    import _thread
    import asyncio
    import contextvars
    import sys
    import threading
    from concurrent.futures import ThreadPoolExecutor

    from opentelemetry.sdk.trace import TracerProvider

    import vthreads
    import vthreads.opentelemetry

    for step in sys.argv[1].split():
        {"patch": vthreads.patch_all, "instrument": vthreads.opentelemetry.instrument}[step]()
    tracer = TracerProvider().get_tracer("test")
    pool, limited = ThreadPoolExecutor(1), vthreads.VirtualThreadExecutor(1)
    factory = vthreads.Thread.of_virtual().factory()

    def in_scope(fn):
        with vthreads.TaskScope() as scope:
            scope.fork(fn)

    def in_subclass(fn):
        type("Worker", (threading.Thread,), {"run": lambda self: fn()})().start()

    def in_fork_join(fn):
        with vthreads.ForkJoinPool() as workers:
            workers.invoke(type("Job", (vthreads.RecursiveAction,), {"compute": lambda _: fn()})())

    async def in_executor(fn):
        await asyncio.get_running_loop().run_in_executor(pool, fn)

    ways = {
        "spawn": vthreads.spawn,
        "run": vthreads.run,
        "virtual builder": vthreads.Thread.of_virtual().start,
        "platform builder": vthreads.Thread.of_platform().start,
        "Thread": lambda fn: threading.Thread(target=fn).start(),
        "Thread subclass": in_subclass,
        "Timer": lambda fn: threading.Timer(0, fn).start(),
        "executor": vthreads.VirtualThreadExecutor().submit,
        "executor with a limit": limited.submit,
        "executor with a factory": vthreads.VirtualThreadExecutor(thread_factory=factory).submit,
        "ThreadPoolExecutor": pool.submit,
        "run_in_executor": lambda fn: asyncio.run(in_executor(fn)),
        "to_thread": lambda fn: asyncio.run(vthreads.to_thread(fn)),
        "scope": in_scope,
        "parallel_map": lambda fn: list(vthreads.parallel_map(lambda _: fn(), [0])),
        "fork/join": in_fork_join,
        "blocking": vthreads.blocking,
    }
    if vthreads.is_patched():
        ways["bare thread"] = lambda fn: _thread.start_new_thread(fn, ())

    def span_started_by(start):
        spans = vthreads.Channel(1)
        start(lambda: spans.send(tracer.start_span("child")))
        return spans.receive(20)

    def check():
        for name, start in ways.items():
            with tracer.start_as_current_span(name) as parent:
                assert span_started_by(start).parent == parent.get_span_context(), name
            assert span_started_by(start).parent is None, name

    check()
    vthreads.run(check)

    other = contextvars.ContextVar("other", default=False)
    other.set(True)
    with tracer.start_as_current_span("parent"):
        assert vthreads.run(other.get) == getattr(sys.flags, "thread_inherit_context", False)


@pytest.mark.parametrize(
    "steps",
    [
        "instrument patch instrument",
        pytest.param("patch instrument", marks=pytest.mark.slow),
        pytest.param("instrument", marks=pytest.mark.slow),
    ],
)
def test_work_keeps_its_parent_span_and_nothing_else(sdk, steps):
    assert not program(every_way_of_starting_work, steps).stderr


def test_the_metrics_are_the_stats_and_read_few_threads(sdk):
    def script():
        import dataclasses
        from unittest import mock

        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        import vthreads
        import vthreads.opentelemetry as module
        from tests.support import quiet, until

        module.instrument()
        metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
        module.instrument()

        def collect_with(count):
            for n in range(count):
                quiet().start(vthreads.park, None if n % 4 else 600)
            until(lambda: not vthreads.stats().runnable)
            (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
            assert next(m for m in scope.metrics if m.name == "vthreads.pins").data.is_monotonic
            return {
                point.attributes.get("state", metric.name.removeprefix("vthreads.")): point.value
                for metric in scope.metrics
                for point in metric.data.data_points
            }

        few = collect_with(8)
        assert {*few, "threads"} == dataclasses.asdict(vthreads.stats()).keys()
        assert (few["waiting"], few["timed_waiting"], few["started"]) == (6, 2, 8)
        read, state_of = [], module.state_of
        with mock.patch.object(module, "state_of", lambda task: read.append(1) or state_of(task)):
            many = collect_with(5000)
        assert len(read) == 2000
        assert many["waiting"] + many["timed_waiting"] == many["started"] == 5008
        assert abs(many["timed_waiting"] - 1252) < 150

    assert not program(script).stderr


def test_a_missing_extra_is_named_in_one_line():
    source = "import sys; sys.modules['opentelemetry'] = None; import vthreads.opentelemetry"
    lines = program(source, check=False).stderr.splitlines()
    assert lines[-1].startswith('ModuleNotFoundError: vthreads.opentelemetry needs the extra "')
    assert sum("Error" in line and not line.startswith(" ") for line in lines) == 1


@pytest.mark.parametrize(
    "steps",
    [
        "global set global",
        pytest.param("global set given", marks=pytest.mark.slow),
        pytest.param("given set global", marks=pytest.mark.slow),
    ],
)
def test_instrumenting_twice_publishes_once(sdk, steps):
    def script():
        import sys
        from unittest import mock

        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        import vthreads
        import vthreads.opentelemetry as module

        provider = MeterProvider([reader := InMemoryMetricReader()])
        steps = {
            "global": module.instrument,
            "given": lambda: module.instrument(provider),
            "set": lambda: metrics.set_meter_provider(provider),
        }
        with mock.patch.object(provider, "get_meter", wraps=provider.get_meter) as get_meter:
            for step in sys.argv[1].split():
                steps[step]()
        assert get_meter.call_count == 1  # Only some releases of the SDK ignore a duplicate.
        vthreads.run(int)
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        started = [metric for metric in scope.metrics if metric.name == "vthreads.started"]
        assert [point.value for metric in started for point in metric.data.data_points] == [1]

    assert not program(script, steps).stderr
