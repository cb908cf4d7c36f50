"""`vthreads run --profile`, in the program's process: a profile of its whole life.

The file is also written now and then, since a signal or `os._exit` may end the program unannounced.
"""

import contextlib

from vthreads._cli import profile_file
from vthreads._cli.failure import Failure
from vthreads._cli.profile_formats import Profile
from vthreads._core import lifecycle
from vthreads._diagnostics import profiling
from vthreads._diagnostics.profiling import Batch
from vthreads._diagnostics.server import signals_blocked
from vthreads._os.unpatched import monotonic, os, time

_SAVE_INTERVAL = 1.0
_SAVE_SHARE = 0.005  # A large profile is saved less often, so as to take only this share of time.


class _Recording:
    def __init__(self, path: str, cpu: bool) -> None:
        self._path = path
        self._pid = os.getpid()
        self._profile = Profile(f"process {self._pid}", cpu)
        self._can_be_rewritten = os.path.isfile(path) or not os.path.exists(path)
        self._save_at = 0.0

    def add(self, batch: Batch) -> bool:
        self._profile.add(batch)
        if self._can_be_rewritten and monotonic() >= self._save_at:
            began = time.thread_time()
            with contextlib.suppress(Failure):  # It is reported at the end, if it lasts.
                profile_file.write(self._path, self._profile)
            cost = time.thread_time() - began
            self._save_at = monotonic() + max(_SAVE_INTERVAL, cost / _SAVE_SHARE)
        return True

    def is_open(self) -> bool:
        return True

    def close(self) -> None:
        """It holds nothing between two saves."""

    def finish(self) -> None:
        if os.getpid() != self._pid:
            return
        profiling.stop()
        try:
            profile_file.write(self._path, self._profile)
            words = self._profile.summary(self._path)
        except Failure as failure:
            words = f"vthreads run: {failure}\n"
        with contextlib.suppress(OSError):
            os.write(2, words.encode(errors="backslashreplace"))


def begin(path: str, cpu: bool) -> None:
    recording = _Recording(path, cpu)
    lifecycle.watch_process()
    lifecycle.last_step.add(lifecycle.Stage.TOOLS, recording.finish)
    with signals_blocked():
        profiling.start(recording, cpu)
