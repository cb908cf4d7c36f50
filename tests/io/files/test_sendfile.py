"""`os.sendfile` to a socket."""

import os
import sys

import pytest

from tests.io.net.support import BULK, parked, read_exactly
from tests.support import PATIENCE
from vthreads._os import nowait

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it always compensates")


@pytest.fixture
def source(tmp_path, keep):
    (tmp_path / "data").write_bytes(BULK)
    return keep(open(tmp_path / "data", "rb", 0))


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(("offset", "position"), [(7, 3), (None, 1003)])
def test_cached_data_stays_on_the_carrier(
    alone, pair, source, compensated, blocking, offset, position
):
    near, far = pair
    near.setblocking(blocking)
    source.seek(3)
    assert alone(os.sendfile, near.fileno(), source.fileno(), offset, 1000).result(PATIENCE) == 1000
    assert read_exactly(far, 1000) == BULK[offset or 3 :][:1000]
    assert source.tell() == position
    assert alone(os.sendfile, near.fileno(), source.fileno(), len(BULK), 9).result(PATIENCE) == 0
    assert not compensated


def test_a_blocking_socket_parks_until_all_is_sent(alone, pair, source):
    near, far = pair
    sender = parked(alone(os.sendfile, near.fileno(), source.fileno(), 0, 2 * len(BULK)))
    assert read_exactly(far, len(BULK)) == BULK
    assert sender.result(PATIENCE) == len(BULK)


def test_data_that_needs_the_disk_is_compensated(alone, pair, source, compensated, monkeypatch):
    def miss(*args):
        raise BlockingIOError

    monkeypatch.setattr(nowait, "preadv", miss)
    pair[0].setblocking(False)
    assert alone(os.sendfile, pair[0].fileno(), source.fileno(), 0, 9).result(PATIENCE) == 9
    assert len(compensated) == 1
