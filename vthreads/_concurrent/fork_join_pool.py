"""`ForkJoinPool`: the user's handle on carriers that run fork/join tasks."""

import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar

from vthreads import _config
from vthreads._concurrent.fork_join import ForkJoinTask, check_task
from vthreads._concurrent.stealing import Crew
from vthreads._core import Shield, current_task, runtime
from vthreads._threads.scheduler import close_pool

T = TypeVar("T")
TaskT = TypeVar("TaskT", bound=ForkJoinTask[object])


class ForkJoinPool:
    """Carriers of their own that share out recursive tasks by stealing.

    A carrier takes its newest task first, or with `async_mode` its oldest; a thief always takes the
    oldest. `exception_handler(task, exception)` is told of each failure that nobody joins.

    Leaving the `with` block waits for all tasks. If the block raises, they are interrupted first.
    """

    __module__ = "vthreads"

    def __init__(
        self,
        parallelism: int | None = None,
        async_mode: bool = False,
        max_carriers: int | None = None,
        keep_alive: float | None = None,
        exception_handler: Callable[[Any, BaseException], object] | None = None,
    ) -> None:
        if exception_handler is not None and not callable(exception_handler):
            raise TypeError(f"exception_handler must be callable, not {exception_handler!r}")
        settings = _config.pool_settings(parallelism, max_carriers, 0, keep_alive)
        self._crew = Crew(settings, bool(async_mode), False, exception_handler)
        self._closed = False
        # A pool that is dropped unclosed gives its carriers back.
        weakref.finalize(self, self._crew.close_when_idle).atexit = False

    @property
    def parallelism(self) -> int:
        return self._crew.pool.settings.parallelism

    @property
    def steal_count(self) -> int:
        """How many tasks a carrier has taken from another's queue."""
        return self._crew.steals

    def submit(self, task: TaskT) -> TaskT:
        """Queue `task`, and return it to be joined."""
        check_task(task)
        if self._closed and not self._crew.employs(current_task()):
            raise RuntimeError("this ForkJoinPool is closed, and takes no more tasks")
        if not runtime.is_running(self._crew.pool):
            raise RuntimeError("this ForkJoinPool did not survive os.fork(); make a new one")
        task._fj_submit(self._crew)
        return task

    def invoke(self, task: ForkJoinTask[T]) -> T:
        """Run `task` in this pool, and return or raise what it does."""
        return self.submit(task).join()

    def close(self) -> None:
        """Take no more tasks, and wait for the rest. Ctrl-C or an interrupt stops them."""
        crew = self._crew
        if crew.employs(current_task()):
            raise RuntimeError("a task cannot close its own ForkJoinPool, which would wait for it")
        self._closed = True
        try:
            crew.wait_until_idle()
            close_pool(crew.pool)  # This waits for the threads that tasks have started.
        except BaseException:
            crew.abort()
            with Shield():  # A second Ctrl-C still gets through.
                crew.wait_until_idle()
            raise
        finally:
            crew.close_when_idle()
            crew.report_unseen()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._crew.abort()
            with Shield():
                self.close()

    def __repr__(self) -> str:
        state = f"parallelism {self.parallelism}{', closed' if self._closed else ''}"
        return f"<ForkJoinPool ({state}) at {id(self):#x}>"
