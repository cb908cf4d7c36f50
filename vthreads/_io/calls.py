"""The types of a call that is being patched, and of a way to patch it."""

from collections.abc import Callable
from typing import Any

Call = Callable[..., Any]
Policy = Callable[[Call], Call]  # It takes the original call and returns its replacement.
