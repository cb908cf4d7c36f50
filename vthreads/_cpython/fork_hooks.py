"""Fork hooks that run nearer to the fork than those which were registered before them."""

import gc
import operator
import os
from collections.abc import Callable
from functools import partial

from vthreads._cpython import patching

Hook = Callable[[], object]


def register_innermost(before: Hook, after_in_parent: Hook, after_in_child: Hook) -> None:
    """As `os.register_at_fork`, but each hook goes to the front of the interpreter's list."""
    # Only those lists hold these new objects, so that is how they are found.
    own = partial(before), partial(after_in_parent), partial(after_in_child)
    os.register_at_fork(before=own[0], after_in_parent=own[1], after_in_child=own[2])
    with patching.heap_thawed():
        lists = [each for each in gc.get_referrers(*own) if type(each) is list]
    for hooks in lists:
        for hook in own:
            hooks.sort(key=partial(operator.is_not, hook))
