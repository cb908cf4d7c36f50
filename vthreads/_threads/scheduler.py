"""`Scheduler` and `configure`: the users' handles on pools of carriers."""

from typing import Self

from vthreads import _config
from vthreads._core import Pool, current_task, join, runtime


def close_pool(pool: Pool) -> None:
    """Wait for the pool's non-daemon threads, and those that they start; then take no more."""
    me = current_task()
    try:
        # A thread that has just ended still counts, since it may have started another first.
        while runtime.is_running(pool) and (
            tasks := [task for task in pool.tasks() if not (task.daemon or task is me)]
        ):
            for task in tasks:
                join(task)
    finally:
        pool.close()


class Scheduler:
    """Carriers of their own for some threads, and for the threads that those start.

    Leaving the `with` block waits for its non-daemon threads. The carriers end with the last one.
    """

    __module__ = "vthreads"

    def __init__(
        self,
        parallelism: int | None = None,
        max_carriers: int | None = None,
        time_slice: float | None = None,
    ) -> None:
        self._pool = runtime.new_pool(_config.pool_settings(parallelism, max_carriers, time_slice))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        close_pool(self._pool)


def configure(
    parallelism: int | None = None,
    max_carriers: int | None = None,
    max_threads: int | None = None,
    time_slice: float | None = None,
    inspect: bool | None = None,
    *,
    native: bool | None = None,
    max_shadows: int | None = None,
) -> None:
    """Change settings; None leaves one as it is. `parallelism` is fixed by the first thread."""
    given = {
        "parallelism": parallelism,
        "max_carriers": max_carriers,
        "max_threads": max_threads,
        "time_slice": time_slice,
        "inspect": inspect,
        "native": native,
        "max_shadows": max_shadows,
    }
    changes = {
        name: _config.check(name, value) for name, value in given.items() if value is not None
    }
    pool = runtime.default
    if pool is not None:
        running = pool.settings.parallelism
        if parallelism not in (None, running):
            raise RuntimeError(
                f"parallelism is {running} and the scheduler is running;"
                " call configure() before the first virtual thread starts."
            )
        pool.settings = _config.pool_settings(running, max_carriers, time_slice)
    else:
        _config.pool_settings(parallelism or _config.configured.get("parallelism"), max_carriers)
    _config.configured.update(changes)
    if max_threads is not None:
        runtime.set_limit(max_threads)
    for listener in _config.listeners:
        listener()
