"""A plan: what `vthreads run` tells a new interpreter, through its environment."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")


def environment_for(
    plan: dict[str, Any], base: Mapping[str, str], seen: Mapping[str, str]
) -> dict[str, str]:
    """`base`, with what leads Python to the hook. That leaves the program the variables `seen`."""
    environment = dict(base)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (HOOK, base.get("PYTHONPATH"))))
    changed = {name for name, _ in environment.items() ^ seen.items()}
    restored = {name: seen.get(name) for name in changed}
    return {**environment, "_VTHREADS_RUN": json.dumps({**plan, "environment": restored})}


def interpreter_options(command: Sequence[str]) -> list[str]:
    """Those in a command such as `python -uO app.py`, one letter each."""
    options: list[str] = []
    words = iter(command[1:])
    for word in words:
        if word == "--check-hash-based-pycs":
            options += word, next(words)
            continue
        match = re.fullmatch(r"-(?=\w)([^cmWX]*)(.?)(.*)", word, re.DOTALL)
        if match is None:
            break
        switches, valued, value = match.groups()
        options += [f"-{letter}" for letter in switches]
        if valued in ("c", "m"):
            break
        if valued:
            options += f"-{valued}", value or next(words)
    return options
