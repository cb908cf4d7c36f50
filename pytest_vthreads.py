"""vthreads' pytest plugin: the `simulated` mark and the `--vthreads` flag.

pytest loads it wherever vthreads is installed. It stands outside the package so that a session that
uses neither of them does not import vthreads at all. It must load on any release of pytest.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Generator
from types import ModuleType

import pytest

_SIMULATED = "_vthreads_simulated"  # This attribute of a marked item holds its `SimulatedTest`.
_OLDEST_PYTEST = (8, 1)  # Older releases tear fixtures down differently, and so fail sound tests.


def _plugin() -> ModuleType:
    if getattr(pytest, "version_tuple", ()) < _OLDEST_PYTEST:
        raise pytest.UsageError(
            "the simulated mark and --vthreads need pytest {}.{} or later,".format(*_OLDEST_PYTEST)
            + f" and this is pytest {pytest.__version__}; upgrade it"
        )
    return importlib.import_module("vthreads._simulation.plugin")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("vthreads").addoption(
        "--vthreads",
        action="store_true",
        help="call vthreads.patch_all() before collection, and run tests on a virtual thread",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "simulated(runs=None, seed=None): run the test and its threads in virtual time;"
        " with runs, under that many schedules",
    )
    if config.getoption("vthreads"):
        config.pluginmanager.register(_plugin().VirtualTests())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    mark = item.get_closest_marker("simulated")
    if mark is not None:
        setattr(item, _SIMULATED, _plugin().SimulatedTest(item, mark))


@pytest.hookimpl(hookwrapper=True)  # Older releases of pytest know only this kind of wrapper.
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    test = vars(item).pop(_SIMULATED, None)
    with contextlib.nullcontext() if test is None else test.running():
        yield
