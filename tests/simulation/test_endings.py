"""How a run ends: results, failures, deadlocks, limits and the unwinding of what is left."""

import _thread
import contextvars
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import vthreads
from vthreads._os import unpatched
from vthreads._simulation import limits
from vthreads.testing import Deadlock, explore, settle, simulate


def start(fn, *args, **options):
    thread = threading.Thread(target=fn, args=args, **options)
    thread.start()
    return thread


def test_it_returns_or_raises_what_the_function_does_in_the_callers_context():
    variable = contextvars.ContextVar("variable")
    variable.set(7)
    assert simulate(variable.get) == 7
    with pytest.raises(ZeroDivisionError):
        simulate(lambda: 1 / 0)


def test_threads_take_turns_in_the_order_in_which_they_became_runnable():
    def main():
        log = []
        for name in "abc":
            start(lambda name=name: (log.append(name), time.sleep(0), log.append(name.upper())))
        return log

    assert "".join(simulate(main)) == "abcABC"


@pytest.mark.parametrize(
    "launch", [start, vthreads.spawn, lambda f: _thread.start_new_thread(f, ())]
)
def test_an_uncaught_exception_in_any_thread_fails_the_run(launch):
    def main():
        launch(lambda: {}["missing"])
        threading.Event().wait()

    with pytest.raises(KeyError, match="not caught in thread 1"):
        simulate(main)


def test_an_exception_that_a_scope_or_future_hands_over_does_not():
    def main():
        with ThreadPoolExecutor() as pool:
            assert pool.submit(lambda: 1 / 0).exception()
        with pytest.raises((ZeroDivisionError, ExceptionGroup)), vthreads.TaskScope() as scope:
            scope.fork(lambda: 1 / 0)

    simulate(main)


@pytest.mark.parametrize("make", [threading.Lock, unpatched.allocate_lock], ids=["new", "from C"])
def test_a_deadlock_shows_each_stack_and_wait_and_leaves_no_lock_held(make):
    first, second = make(), make()

    def take(outer, inner):
        with outer:
            time.sleep(1)
            with inner:
                pass

    def main():
        start(take, second, first, name="back\x1bward")
        take(first, second)

    with pytest.raises(Deadlock) as caught:
        simulate(main)
    text = str(caught.value)
    assert "thread 0 (main) waits on Lock" in text and r"thread 1 (back\x1bward) waits on" in text
    assert text.count("with inner:") == 2
    assert not first.locked() and not second.locked()


def test_a_non_daemon_thread_is_awaited_and_fails_the_run_if_it_can_never_end():
    log = []
    simulate(lambda: start(lambda: log.append(time.sleep(60))))
    assert log == [None]
    with pytest.raises(Deadlock, match="not a daemon can never end"):
        simulate(lambda: start(threading.Event().wait))


def test_the_workers_of_an_executor_that_has_become_garbage_are_no_deadlock():
    def main():
        pool = ThreadPoolExecutor()
        pool.cycle = pool
        return pool.submit(int).result()

    assert simulate(main) == 0


def test_daemon_threads_are_unwound_and_their_clean_up_may_wait():
    log = []

    def heartbeat():
        try:
            while True:
                time.sleep(1)
        finally:
            time.sleep(5)
            log.append("cleaned")

    thread = simulate(lambda: (start(heartbeat, daemon=True), time.sleep(10))[0])
    assert log == ["cleaned"] and not thread.is_alive()


def test_a_thread_that_refuses_to_unwind_is_left_behind():
    def stubborn():
        while True:
            try:  # noqa: SIM105
                time.sleep(1)
            except BaseException:
                pass

    thread = simulate(lambda: start(stubborn, daemon=True))
    assert thread.is_alive()


def test_a_daemon_in_a_call_on_another_os_thread_ends_after_that_call():
    release = unpatched.Signal()
    thread = simulate(lambda: (start(vthreads.blocking, release.wait, daemon=True), settle())[0])
    assert thread.is_alive()
    release.send()
    thread.join()


def poll_the_clock():
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass


def tick_for_ever():
    while True:
        time.sleep(1)


def spin():
    while True:
        pass


def spin_on_one_line():
    while True: pass  # fmt: skip  # noqa: E701


@pytest.mark.parametrize(
    ("loop", "seed", "limit", "value", "words"),
    [
        (poll_the_clock, None, "MOST_READINGS", 1000, "readings of a clock"),
        (tick_for_ever, None, "MOST_TURNS", 1000, "waits, after 999 s"),
        (spin, None, "LONGEST_COMPUTATION", 0.01, "computing without a wait"),
        (spin_on_one_line, None, "LONGEST_COMPUTATION", 0.01, "computing without a wait"),
        (spin_on_one_line, 1, "MOST_POINTS", 1000, "has met its limit"),
        (spin, 1, "MOST_POINTS", 1000, "lines and synchronisations"),
    ],
)
def test_an_endless_loop_meets_a_limit(monkeypatch, loop, seed, limit, value, words):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(RuntimeError, match=f"(?s){words}.*in {loop.__name__}"):
        simulate(loop, seed)


def test_a_thread_that_spins_on_a_flag_lets_the_others_run(monkeypatch):
    monkeypatch.setattr(limits, "SLICE", 0.01)

    def main():
        flag = []
        start(flag.append, True)
        while not flag:
            pass

    simulate(main)
    explore(main, 12)


@pytest.mark.parametrize("loop", [tick_for_ever, spin])
def test_an_exception_in_the_caller_stops_the_run(loop):
    def stop(*args):
        raise KeyboardInterrupt

    def main():
        threads.append(threading.current_thread())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        loop()

    threads = []
    previous = signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            simulate(main)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not threads[0].is_alive()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: simulate(3), TypeError, "needs a function"),
        (lambda: simulate(int, "7"), TypeError, "seed is '7'"),
        (lambda: explore(int, 0), ValueError, "runs is 0"),
        (lambda: explore(int, 1.5), TypeError, "runs is 1.5"),
        (lambda: simulate(lambda: simulate(int)), RuntimeError, "inside a simulation"),
        (settle, RuntimeError, "only be called inside"),
    ],
)
def test_misuse_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()
