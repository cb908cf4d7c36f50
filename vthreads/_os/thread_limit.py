"""How many OS threads a process can have and still go on."""

import contextlib
import functools

from vthreads import _config

# Each thread takes three of the process's mappings: a stack, its guard, and Python's frames.
_MAPPINGS_OF_A_THREAD, _OTHER_MAPPINGS, _USUAL_MAPPINGS = 3, 3000, 65530


@functools.cache
def most_threads() -> int:
    """The system refuses a thread at its other limits. At this one every allocation would fail."""
    mappings = _USUAL_MAPPINGS
    with contextlib.suppress(IndexError):
        mappings = int(_config.words_in("/proc/sys/vm/max_map_count")[0])
    return max(mappings - _OTHER_MAPPINGS, mappings // 2) // _MAPPINGS_OF_A_THREAD
