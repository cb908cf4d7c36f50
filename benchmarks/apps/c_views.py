"""The Flask app of `web`, whose heavy view calls the C library that `HEAVY_LIBRARY` names."""

import os

from benchmarks.apps import c_calls
from benchmarks.apps.web import app

_call = getattr(c_calls, os.environ["HEAVY_LIBRARY"])()


def heavy(sent: str) -> str:
    _call()
    return f"heavy {sent}"


app.view_functions["heavy"] = heavy
