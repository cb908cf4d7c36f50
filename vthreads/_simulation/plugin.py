"""The work of the pytest plugin. `pytest_vthreads` loads it once the flag or the mark is used.

A simulated test's own fixtures are part of its program: they may start threads, and each run needs
fresh ones. So those of function scope are set up and torn down inside each run. pytest has no
public way to do that, or to move fixtures to another thread, so some private names are used here.
"""

import contextlib
import contextvars
import functools
import inspect
import unittest
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from queue import SimpleQueue

import pytest

from vthreads._core import Shield, Task
from vthreads._cpython.temporary_patches import Function
from vthreads._patch import patch_all
from vthreads._simulation import search
from vthreads._threads import main
from vthreads._threads.thread import Thread

__tracebackhide__ = True  # pytest leaves this module's frames out of a failure.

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
        once = functools.partial(
            self._once, functools.partial(type(self._item).runtest, self._item)
        )
        with _replaced(self._item, "runtest", functools.partial(self._simulate, once)):
            yield

    def _simulate(self, once: Callable[[], None]) -> None:
        if self._runs is None:
            search.simulate(once, self._seed)
        else:
            seed = 0 if self._seed is None else self._seed
            search.search(once, self._runs, seed, _replay_line, _NO_FAILURES)

    def _once(self, runtest: Callable[[], None]) -> None:
        request = self._item._request
        before = set(request._fixture_defs)
        with contextlib.ExitStack() as stack:
            stack.callback(self._tear_down, before)
            for name in self._own:
                self._item.funcargs[name] = request.getfixturevalue(name)
            runtest()

    def _tear_down(self, before: set[str]) -> None:
        request = self._item._request
        with contextlib.ExitStack() as stack:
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
        return lambda *args: self._call(functools.partial(fn, *args))

    def _call(self, fn: Callable[[], object]) -> object:
        thread = self._thread = self._thread or self._start()
        outcome: Future[object] = Future()
        progress = Task.of_platform(0)  # Waiting in `run` would show the tests a third thread.
        outcome.add_done_callback(lambda _: progress.finish())
        call = functools.partial(_settle, outcome, fn)
        try:
            main.serve_during(progress, lambda: self._calls.put(call))
        except BaseException:  # It is Ctrl-C or a timeout, and the thread is not used again.
            self._abandon(thread)
            raise
        return outcome.result()

    def _abandon(self, thread: Thread[None]) -> None:
        self._thread = None
        self._calls.put(None)
        task: Task = thread._vthreads_task  # type: ignore[assignment]
        task.daemon = True
        task.interrupt(SystemExit)  # Unlike `Interrupted`, this also ends a computation.
        with Shield():
            thread.join(_LONGEST_STOP)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        state = item.session._setupstate
        with (
            _replaced(state, "setup", self._moved(state.setup)),
            _replaced(item, "runtest", self._moved(item.runtest)),
            _replaced(state, "teardown_exact", self._moved(state.teardown_exact)),
        ):
            return (yield)

    def pytest_unconfigure(self) -> None:
        if self._thread is not None:
            self._calls.put(None)
            self._thread.join()


def _serve(calls: "SimpleQueue[Callable[[], object] | None]") -> None:
    while (call := calls.get()) is not None:
        call()


def _settle(outcome: Future[object], fn: Callable[[], object]) -> None:
    try:
        outcome.set_result(fn())
    except BaseException as error:
        outcome.set_exception(error)
