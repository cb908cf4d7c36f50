"""The work of the pytest plugin. `pytest_vthreads` loads it once the flag or the mark is used.

A simulated test's own fixtures are part of its program: they may start threads, and each run needs
fresh ones. So those of function scope are set up and torn down inside each run, and wider ones
outside. pytest has no public way to do that, or to move fixtures to another thread, so some private
names are used here.
"""

import contextlib
import contextvars
import functools
import inspect
import sys
import unittest
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

import pytest

from vthreads._core import Shield, Task
from vthreads._cpython.temporary_patches import Function
from vthreads._patch import patch_all
from vthreads._simulation import search
from vthreads._threads import main
from vthreads._threads.thread import Thread

__tracebackhide__ = True  # pytest leaves this module's frames out of a failure.


class _NotSetUp(pytest.skip.Exception):  # type: ignore[misc, name-defined]
    """It ends a run in which a fixture has asked, by name, for a wider one that is not set up."""


_NO_FAILURES = (
    pytest.skip.Exception,
    pytest.xfail.Exception,
    pytest.exit.Exception,
    unittest.SkipTest,
)
_LONGEST_STOP = 5.0  # A test that has timed out gets this long to unwind.


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(owner), name, value)
        yield


@contextlib.contextmanager
def _refusing_wider_set_up() -> Iterator[None]:
    execute = pytest.FixtureDef.execute

    def execute_if_narrow(definition: pytest.FixtureDef[object], request: Any) -> object:
        cached = definition.cached_result
        is_set_up = cached is not None and cached[1] is definition.cache_key(request)
        if definition.scope != "function" and not is_set_up:
            raise _NotSetUp(definition.argname)
        return execute(definition, request)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytest.FixtureDef, "execute", execute_if_narrow)
        yield


def _django_connections() -> list[Any]:
    """The current thread's, if Django is in use."""
    registry, db = sys.modules.get("django.apps"), sys.modules.get("django.db")
    if db is None or registry is None or not registry.apps.ready:
        return []
    return list(db.connections.all(initialized_only=True))


def _options_of(mark: pytest.Mark) -> tuple[int | None, int | None]:
    if mark.args or mark.kwargs.keys() - {"runs", "seed"}:
        pytest.fail("the simulated mark takes only runs= and seed=", pytrace=False)
    return mark.kwargs.get("runs"), mark.kwargs.get("seed")


def _replay_line(seed: int) -> str:
    return f"@pytest.mark.simulated(seed={seed})"


class SimulatedTest:
    """One marked test. Make it before the test is set up."""

    def __init__(self, item: pytest.Item, mark: pytest.Mark) -> None:
        self._runs, self._seed = _options_of(mark)
        if not isinstance(item, pytest.Function) or inspect.iscoroutinefunction(item.obj):
            pytest.fail(
                "the simulated mark is for plain test functions; call asyncio.run() inside one",
                pytrace=False,
            )
        patch_all()
        self._item = item
        if isinstance(item.instance, unittest.TestCase) and self._runs is not None:
            pytest.fail(
                "a TestCase reports its own failures, so it cannot take runs=;"
                " call vthreads.testing.explore() inside it",
                pytrace=False,
            )
        self._own = [name for name in item.fixturenames if self._is_own(name)]
        item.funcargs.update(dict.fromkeys(self._own))  # pytest sets up only the missing ones.

    def _is_own(self, name: str) -> bool:
        """pytest's fixtures, such as `tmp_path` and `capsys`, work only once for each test."""
        definitions = self._item._fixtureinfo.name2fixturedefs.get(name)
        return bool(definitions) and self._is_for_each_run(definitions[-1])  # type: ignore[index]

    @staticmethod
    def _is_for_each_run(definition: pytest.FixtureDef[object]) -> bool:
        is_pytests = definition.func.__module__.startswith("_pytest.")
        # Those with an underscore call a class's `setup_method` and the like.
        is_repeatable = definition.argname == "monkeypatch" or definition.argname[0] == "_"
        return definition.scope == "function" and (is_repeatable or not is_pytests)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A block in which the item's `runtest` is simulated."""
        # Under `--vthreads` the item's own attribute would leave the simulation.
        runtest = functools.partial(type(self._item).runtest, self._item)
        with _replaced(self._item, "runtest", functools.partial(self._simulate, runtest)):
            yield

    def _simulate(self, runtest: Callable[[], None]) -> None:
        while True:
            # A run uses the connections of the wider fixtures, which have their transactions there.
            # One of its own would also stay open, and keep the test database from being dropped.
            databases = self._with_wider_fixtures(_django_connections)
            try:
                with contextlib.ExitStack() as stack:
                    for database in databases:
                        database.inc_thread_sharing()
                        stack.callback(database.dec_thread_sharing)
                    return self._search(functools.partial(self._once, databases, runtest))
            except _NotSetUp as error:
                set_up = functools.partial(self._item._request.getfixturevalue, error.msg)
            self._with_wider_fixtures(set_up)

    def _with_wider_fixtures(self, fn: Callable[[], object]) -> Any:
        """Call `fn` on the thread that sets those up."""
        plugins = self._item.config.pluginmanager.get_plugins()
        virtual = next((each for each in plugins if isinstance(each, VirtualTests)), None)
        return fn() if virtual is None else virtual.call(fn)

    def _search(self, once: Callable[[], None]) -> None:
        if self._runs is None:
            search.simulate(once, self._seed)
        else:
            seed = 0 if self._seed is None else self._seed
            search.search(once, self._runs, seed, _replay_line, _NO_FAILURES)

    def _once(self, databases: list[Any], runtest: Callable[[], None]) -> None:
        for database in databases:
            sys.modules["django.db"].connections[database.alias] = database
        request = self._item._request
        before = set(request._fixture_defs)
        with contextlib.ExitStack() as stack:
            stack.callback(self._tear_down, before)
            with _refusing_wider_set_up():
                for name in self._own:
                    self._item.funcargs[name] = request.getfixturevalue(name)
            runtest()

    def _tear_down(self, before: set[str]) -> None:
        request = self._item._request
        with contextlib.ExitStack() as stack:
            for name in request._arg2fixturedefs.keys() - request._fixture_defs.keys():
                for failed in request._arg2fixturedefs[name]:  # Each has cached its exception.
                    if failed.scope == "function":
                        stack.callback(failed.finish, request)  # type: ignore[arg-type]
            for name, active in list(request._fixture_defs.items()):
                if name not in before and self._is_for_each_run(active):
                    del request._fixture_defs[name]
                    # A fixture may have used the one that it overrides.
                    for definition in request._arg2fixturedefs.get(name, (active,)):
                        if definition.scope == "function":
                            stack.callback(definition.finish, request)  # type: ignore[arg-type]


class VirtualTests:
    """The plugin for `--vthreads`. Tests and fixtures all run on one virtual thread, as they would
    on one main thread. The real one keeps pytest's own work, and the signals."""

    def __init__(self) -> None:
        patch_all()
        self._thread: Thread[None] | None = None

    def _start(self) -> Thread[None]:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        builder = Thread.of_virtual().name("pytest").daemon(False)
        return builder.start(contextvars.copy_context().run, _serve, self._calls)

    def _moved(self, fn: Function) -> Function:
        return lambda *args: self.call(functools.partial(fn, *args))

    def call(self, fn: Callable[[], object]) -> object:
        thread = self._thread = self._thread or self._start()
        outcome: Future[object] = Future()
        progress = Task.of_platform(0)  # Waiting in `run` would show the tests a third thread.
        outcome.add_done_callback(lambda _: progress.finish())
        call = functools.partial(_settle, outcome, fn)
        try:
            main.serve_during(progress, lambda: self._calls.put(call))
        except BaseException:  # It is Ctrl-C or a timeout.
            self._stop(thread, outcome)
            raise
        return outcome.result()

    def _stop(self, thread: Thread[None], outcome: Future[object]) -> None:
        """If the call ends the thread is kept, so that it tears down what it has set up."""
        task: Task = thread._vthreads_task  # type: ignore[assignment]
        task.interrupt(SystemExit)  # Unlike `Interrupted`, this also ends a computation.
        self._thread, task.daemon = None, True
        with Shield():
            wait([outcome], _LONGEST_STOP)
        if outcome.done():
            self._thread, task.daemon = thread, False
            task.withdraw_interrupt()
        else:
            self._calls.put(None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        state = item.session._setupstate
        with (
            _replaced(state, "setup", self._moved(state.setup)),
            _replaced(item, "runtest", self._moved(item.runtest)),
            _replaced(state, "teardown_exact", self._moved(state.teardown_exact)),
        ):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        """A session that ends early tears its fixtures down here."""
        state = session._setupstate
        with _replaced(state, "teardown_exact", self._moved(state.teardown_exact)):
            return (yield)

    def pytest_unconfigure(self) -> None:
        if self._thread is not None:
            self._calls.put(None)
            self._thread.join()


def _serve(calls: "SimpleQueue[Callable[[], object] | None]") -> None:
    while True:
        with contextlib.suppress(SystemExit):  # It was meant for a call that had just ended.
            if (call := calls.get()) is None:
                return
            call()


def _settle(outcome: Future[object], fn: Callable[[], object]) -> None:
    try:
        outcome.set_result(fn())
    except BaseException as error:
        outcome.set_exception(error)
