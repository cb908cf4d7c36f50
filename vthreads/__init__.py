"""Virtual threads for Python: call `patch_all()`, and run blocking code on a million threads.

PYTEST_DONT_REWRITE (or pytest would warn that a plugin's package was imported before it started).
"""

from vthreads import _cpython  # noqa: F401 (first, to refuse an unsupported system clearly)
from vthreads._concurrent.channel import Channel, ChannelClosed
from vthreads._concurrent.executor import VirtualThreadExecutor
from vthreads._concurrent.fork_join import (
    CountedCompleter,
    RecursiveAction,
    RecursiveTask,
    invoke_all,
)
from vthreads._concurrent.fork_join_pool import ForkJoinPool
from vthreads._concurrent.latch import CountDownLatch
from vthreads._concurrent.mapping import parallel_map
from vthreads._concurrent.scope import TaskScope
from vthreads._concurrent.scoped_value import ScopedValue
from vthreads._concurrent.selection import select
from vthreads._core import blocking
from vthreads._diagnostics import dump, stats
from vthreads._errors import Interrupted, SerializationError, Serialized
from vthreads._patch import is_patched, patch_all
from vthreads._serialization import park_and_serialize, unpark_serialized
from vthreads._sync.waits import (
    move_on_after,
    no_preemption,
    park,
    remaining,
    sleep,
    timeout,
    uninterruptible,
    yield_now,
)
from vthreads._threads.launch import interrupt, unpark
from vthreads._threads.main import on_main, run, to_thread
from vthreads._threads.scheduler import Scheduler, configure
from vthreads._threads.spawning import is_virtual, offload, spawn
from vthreads._threads.thread import Thread, ThreadState

__all__ = [
    "Channel",
    "ChannelClosed",
    "CountDownLatch",
    "CountedCompleter",
    "ForkJoinPool",
    "Interrupted",
    "RecursiveAction",
    "RecursiveTask",
    "Scheduler",
    "ScopedValue",
    "SerializationError",
    "Serialized",
    "TaskScope",
    "Thread",
    "ThreadState",
    "VirtualThreadExecutor",
    "blocking",
    "configure",
    "dump",
    "interrupt",
    "invoke_all",
    "is_patched",
    "is_virtual",
    "move_on_after",
    "no_preemption",
    "offload",
    "on_main",
    "parallel_map",
    "park",
    "park_and_serialize",
    "patch_all",
    "remaining",
    "run",
    "select",
    "sleep",
    "spawn",
    "stats",
    "timeout",
    "to_thread",
    "uninterruptible",
    "unpark",
    "unpark_serialized",
    "yield_now",
]
