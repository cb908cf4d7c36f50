"""The optional compiled parts. `setup.py` builds each into an extension module in this folder."""

import importlib
from types import ModuleType

from vthreads import _config


class UnavailableError(Exception):
    """A compiled part is off. The message says why, as a clause that can follow "because"."""


def load(part: str) -> ModuleType:
    """Return the extension called `part`, or raise `UnavailableError`."""
    if not _config.setting("native"):
        raise UnavailableError("the setting native is false")
    try:
        return importlib.import_module(f"{__name__}._{part}")
    except ModuleNotFoundError:
        raise UnavailableError(
            "it was not built when vthreads was installed, which needs a C compiler and Python's"
            " headers"
        ) from None
    except ImportError as error:
        raise UnavailableError(f"it could not be loaded: {error}") from error
