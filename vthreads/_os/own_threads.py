"""The runtime's own OS threads: carriers, compensating carriers and the monitor.

They block the signals that the main thread blocks, so that they take none which the program has
blocked. They also begin and end on their own kernel threads, wherever they travel in between.
"""

import _thread
from collections.abc import Callable

from vthreads._cpython.patching import original
from vthreads._os import thread_settings

_get_native_id = original(_thread.get_native_id)

native_ids: set[int] = set()
starting: set[object] = set()  # It has a token for each that is not yet in `native_ids`.
mask: set[int] | None = None  # None until `patch_all` follows the main thread's.
go_home: Callable[[], object] = int  # The gates replace these two.
go_back: Callable[[], object] = int


def start(start_thread: Callable[[Callable[[], None]], object], run: Callable[[], object]) -> None:
    """A new thread inherits from the kernel thread that starts it, which must be nobody's own."""

    def live() -> None:
        native_ids.add(native_id := _get_native_id())
        try:
            _take_mask()
            starting.discard(token)
            run()
        finally:
            go_home()
            native_ids.discard(native_id)

    starting.add(token := object())
    go_home()
    try:
        start_thread(live)
    except BaseException:
        starting.discard(token)
        raise
    finally:
        go_back()


def _take_mask() -> None:
    taken = None
    while taken is not mask:
        if (taken := mask) is not None:
            thread_settings.set_mask(taken)


def after_fork() -> None:
    native_ids.clear()
    starting.clear()
