"""Small programs that must come out right under every interleaving. Importing registers them."""

from tests.races.scenarios import carriers, locks, outside, programs, toolkit, waits  # noqa: F401
from tests.races.stage import SCENARIOS

__all__ = ["SCENARIOS"]
