"""Being told when a module has been imported."""

import importlib._bootstrap
import sys
from collections.abc import Callable

from vthreads._cpython.patching import wrap


def on_import(listener: Callable[[str], object]) -> None:
    """Call `listener(name)` whenever a module has run, before its importer gets it.

    It listens to the message that importlib logs then. Wrapping the loading itself would put a
    frame of ours in every import's traceback, and shift the stack level of its warnings.
    """

    def listening(say: Callable[..., None]) -> Callable[..., None]:
        def verbose_message(message: str, *args: str, verbosity: int = 1) -> None:
            if message == "import {!r} # {!r}":
                listener(args[0])
            if sys.flags.verbose:
                say(message, *args, verbosity=verbosity)

        return verbose_message

    wrap(importlib._bootstrap, "_verbose_message", listening)
