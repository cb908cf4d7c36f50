"""One run of one operation, with the threads that wait for it and the thread that it waits for."""

import itertools
import threading

import vthreads
from tests.support import PATIENCE, quiet
from vthreads._core import current_task

_WAITING = ("WAITING", "TIMED_WAITING", "BLOCKED")


def _spin_until(condition):
    with vthreads.timeout(PATIENCE):
        while not condition():
            vthreads.sleep(0.00002)


class Trial:
    def __init__(self):
        # A hook can raise on entering `__exit__`, or as a call returns, on an OS thread too. So
        # the caller may be left with its lock, or without its result.
        self.from_a_hook = False
        self._subject = current_task()
        self._partner = None
        self._released = False

    def waiting(self, fn, *args):
        """A thread that has begun to wait in `fn`."""
        thread = quiet().start(fn, *args)
        _spin_until(lambda: thread.state.name in _WAITING)
        return thread

    def partner(self, act, set_up=int):
        """Have another thread call `act` once the operation waits, or else after it."""
        is_set_up, has_begun = [], []

        def live():
            set_up()
            is_set_up.append(True)
            _spin_until(lambda: self._released or (has_begun and self._subject.waiter))
            return act()

        self._partner = quiet().start(live)
        _spin_until(lambda: is_set_up)
        has_begun.append(True)
        return self._partner

    def release_partner(self):
        self._released = True
        if self._partner is not None:
            self._partner.join(PATIENCE / 10)  # It may itself be waiting for the operation.

    def let_partner_go(self):
        self._released = True

    def assert_free(self, lock):
        """Any thread can take the lock."""
        if self.from_a_hook and lock._is_owned() and not self.is_free(lock):
            lock.release()
        assert self.elsewhere(_take_and_release, lock, PATIENCE / 4), "the lock stays held"

    def is_free(self, lock):
        return self.elsewhere(_take_and_release, lock, 0.01)

    def elsewhere(self, fn, *args):
        return quiet().start(fn, *args).result(PATIENCE)


def _take_and_release(lock, timeout):
    return lock.acquire(timeout=timeout) and lock.release() is None


def enumerate_places(operation, inject):
    """Run the operation once for each place. Return how many there were.

    An operation is a generator. It sets up, yields the call, and then checks the invariants.
    """
    for n in itertools.count(1):
        trial = Trial()
        steps = operation(trial)
        try:
            came = inject(n, next(steps), trial)
            trial.let_partner_go()
            with vthreads.timeout(PATIENCE):
                next(steps, None)
            task = current_task()
            assert (task.waiter, list(task.scopes), task.no_preemption) == (None, [], 0)
        except BaseException as error:
            error.add_note(f"It came at place {n} on {threading.current_thread().name}.")
            raise
        if not came:
            return n - 1
