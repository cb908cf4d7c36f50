import gc
import os
import signal

import hypothesis
import pytest

import vthreads
from tests.extensions import extension, gates, library  # noqa: F401
from tests.support import quiet
from vthreads._gates import gating

# A script's background job inherits SIGINT ignored, and would pass that on to the tests of Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
if gating.status().why_off:
    # Some tests load C libraries, after which no thread of the others would share a carrier.
    vthreads.configure(max_shadows=0)
vthreads.patch_all()

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=[1, 2, 4], ids=lambda count: f"carriers={count}")
def parallelism(request):
    return request.param


@pytest.fixture
def start(parallelism):
    """`start(fn, *args)` gives a virtual thread on a scheduler with 1, 2 or 4 carriers."""
    with vthreads.Scheduler(parallelism) as scheduler:
        yield quiet().scheduler(scheduler).start


@pytest.fixture
def alone():
    """As `start`, on one carrier: a call that fails to park holds up every other thread."""
    with vthreads.Scheduler(1, max_carriers=512) as scheduler:
        scheduler._pool._add_spare = lambda: None
        yield quiet().scheduler(scheduler).start


@pytest.fixture
def no_collection():
    """Without the GIL, a collection can put off freeing what is dropped on another OS thread."""
    gc.disable()
    gc.collect()  # which waits for one in progress
    yield
    gc.enable()


@pytest.fixture
def need():
    """`need(found, what)` skips for lack of a server or package; in CI it fails instead."""

    def check(found, what):
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
        return found

    return check


@pytest.fixture
def capped():
    """As `alone`, with room for one compensating carrier."""
    with vthreads.Scheduler(1, max_carriers=2) as scheduler:
        scheduler._pool._add_spare = lambda: None
        yield quiet().scheduler(scheduler).start
