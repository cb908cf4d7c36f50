import pytest

from vthreads._simulation import outside


@pytest.fixture(autouse=True)
def brief_grace(monkeypatch):
    """Other tests leave threads behind, and each deadlock would wait a second for those."""
    monkeypatch.setattr(outside, "GRACE", 0.02)
