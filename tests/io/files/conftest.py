import math

import pytest

from vthreads._core import BlockingCall
from vthreads._io.files import pace


@pytest.fixture
def compensated(monkeypatch):
    """The calls made on compensating carriers. A busy machine does not count as a slow device."""
    calls = []
    run = BlockingCall.run

    def record(call, *args):
        calls.append(call.fn)
        run(call, *args)

    monkeypatch.setattr(BlockingCall, "run", record)
    monkeypatch.setattr(pace, "_LOST_PER_CALL", math.inf)
    pace.metadata.owed = pace.transfers.owed = 0
    return calls
