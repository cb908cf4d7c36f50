"""Carriers: stealing, fairness, limits, and staying quiet when idle."""

import os
import threading
import time
from types import SimpleNamespace

import greenlet
import pytest

import vthreads
from tests.support import PATIENCE, os_thread, program, quiet, results, until
from vthreads._os import unpatched


@pytest.mark.parametrize("count", [2, 4])
def test_an_idle_carrier_steals_unstarted_threads(count):
    with vthreads.Scheduler(count, time_slice=0) as scheduler:
        start = quiet().scheduler(scheduler).start

        def hog():
            children = [vthreads.spawn(os_thread) for _ in range(40)]
            while not all(child.state.name == "TERMINATED" for child in children):
                pass  # never gives its carrier up, so its share of the children must be stolen
            return os_thread(), results(children)

        own, others = start(hog).result(PATIENCE)
        assert own not in others
        assert scheduler._pool.counts["steals"] > 0


def test_a_burst_is_spread_over_the_carriers(start, parallelism):
    everyone = threading.Barrier(200)
    threads = [start(lambda: (everyone.wait(PATIENCE), os_thread())[1]) for _ in range(200)]
    carriers = set(results(threads))
    assert len(carriers) >= parallelism
    assert os_thread() not in carriers


def test_a_started_thread_keeps_its_carrier(start):
    def wander():
        return {time.sleep(0.0001) or os_thread() for _ in range(20)}

    assert all(len(seen) == 1 for seen in results([start(wander) for _ in range(20)]))


def test_yielding_threads_take_turns(alone):
    order = []

    def take_turns(name):
        for _ in range(3):
            order.append(name)
            vthreads.yield_now()

    def parent():
        with vthreads.no_preemption():
            children = [vthreads.spawn(take_turns, name) for name in "abc"]
        results(children)

    alone(parent).result(PATIENCE)
    assert sorted(order) == list("aaabbbccc")
    assert order != sorted(order)


def test_threads_that_keep_waking_each_other_starve_nobody(alone):
    done = []
    ping, pong = threading.Semaphore(1), threading.Semaphore(0)

    def rally(mine, other):
        while not done:
            mine.acquire()
            other.release()

    players = [alone(rally, ping, pong), alone(rally, pong, ping)]
    alone(lambda: (time.sleep(0.01), done.append(True))).result(PATIENCE)
    results(players)


def test_an_endless_stream_of_new_threads_starves_nobody(alone):
    done = threading.Event()

    def breed():
        if not done.is_set():
            vthreads.spawn(breed)

    alone(breed)
    alone(lambda: (time.sleep(0.01), done.set())).result(PATIENCE)


def test_timers_fire_in_order_and_never_early(alone):
    woke = []
    origin = time.monotonic() + 0.05

    def sleep_until(offset):
        vthreads.sleep(max(origin + offset - time.monotonic(), 0))
        woke.append(offset)
        return time.monotonic() >= origin + offset

    assert all(results([alone(sleep_until, offset) for offset in (0.4, 0.0, 0.2)]))
    assert woke == sorted(woke)


def test_ended_waits_do_not_pile_up_in_the_timer_heap():
    with vthreads.Scheduler(1) as scheduler:
        start = quiet().scheduler(scheduler).start
        earliest = start(vthreads.park, 100)

        def wait_often():
            for _ in range(10_000):
                vthreads.spawn(int).join(1000)

        start(wait_often).result(PATIENCE)
        assert len(scheduler._pool.regular[0].timers.heap) < 2500
        vthreads.unpark(earliest)


def test_users_greenlets_park_and_resume(start):
    def generate(number):
        me = threading.current_thread()

        def inner():
            for step in range(3):
                time.sleep(0.001)
                assert threading.current_thread() is me
                outer.switch((number, step))

        outer, child = greenlet.getcurrent(), greenlet.greenlet(inner)
        return [child.switch() for _ in range(3)]

    found = results([start(generate, number) for number in range(20)])
    assert found == [[(number, step) for step in range(3)] for number in range(20)]


def test_runaway_recursion_is_a_recursion_error(start):
    def through_python():
        vthreads.yield_now()
        through_python()

    def through_c():
        return list(map(lambda _: through_c(), [0]))  # noqa: C417

    for thread in [start(fn) for fn in (through_python, through_c) * 3]:
        with pytest.raises(RecursionError):
            thread.result(PATIENCE)
    assert start(lambda: time.sleep(0.001) or 7).result(PATIENCE) == 7


def test_children_run_on_their_parents_scheduler():
    with vthreads.Scheduler(1) as scheduler:
        parent = quiet().scheduler(scheduler).start(lambda: (os_thread(), vthreads.run(os_thread)))
        own, child = parent.result(PATIENCE)
    assert own == child != vthreads.run(os_thread)


def test_leaving_a_scheduler_waits_for_its_threads_and_ends_its_carriers():
    ended = []
    with vthreads.Scheduler(2) as scheduler:
        builder = vthreads.Thread.of_virtual().scheduler(scheduler)
        builder.start(lambda: (time.sleep(0.05), ended.append(True)))
    assert ended
    with pytest.raises(RuntimeError, match="scheduler is closed"):
        builder.start(int)
    until(lambda: not scheduler._pool.carriers)


def test_an_idle_runtime_makes_no_wake_ups():
    @program
    def _():
        import threading
        import time

        import psutil

        import vthreads

        me = psutil.Process()
        assert me.num_threads() == 1 and not vthreads.is_patched()
        vthreads.patch_all()
        assert me.num_threads() == 1, "patching starts nothing"
        threading.Thread(target=threading.Event().wait, daemon=True).start()

        def switches():
            others = [thread.id for thread in me.threads() if thread.id != me.pid]
            return [psutil.Process(each).num_ctx_switches() for each in others]

        for _ in range(50):
            before = switches()
            time.sleep(0.2)
            if switches() == before:
                break
        else:
            raise AssertionError("the runtime never went quiet")


def test_past_max_threads_a_start_fails_and_the_rest_run_on():
    @program
    def _():
        import threading

        import pytest

        import vthreads

        vthreads.configure(max_threads=50, parallelism=2)
        vthreads.patch_all()
        go = threading.Event()
        threads = [vthreads.spawn(go.wait) for _ in range(50)]
        late = threading.Thread(target=int)
        with pytest.raises(RuntimeError, match="max_threads is 50"):
            late.start()
        go.set()
        assert all(thread.result() for thread in threads)
        late.start()
        late.join()


class TestPins:
    """The unpatched `read` stands for a call that vthreads does not know."""

    @pytest.fixture
    def pipe(self):
        reader, writer = os.pipe()
        yield SimpleNamespace(reader=reader, write=lambda data: os.write(writer, data))
        os.close(writer)
        os.close(reader)

    def stuck(self, pipe, entered):
        entered.append(os_thread())
        return len(unpatched.os.read(pipe.reader, 1))

    def test_a_spare_runs_new_threads_then_retires(self, pipe, parallelism):
        with vthreads.Scheduler(parallelism) as scheduler:
            pool, start, entered = scheduler._pool, quiet().scheduler(scheduler).start, []
            pool.settings = pool.settings._replace(keep_alive=0.05)
            stuck = [start(self.stuck, pipe, entered) for _ in range(parallelism)]
            until(lambda: len(entered) == parallelism)
            assert start(os_thread).result(PATIENCE) not in entered
            pipe.write(b"x" * parallelism)
            assert results(stuck) == [1] * parallelism
            until(lambda: pool.carriers == pool.regular)

    def test_a_pin_is_logged_once_with_its_place_and_cure(self):
        def script():
            import vthreads
            from vthreads._os import unpatched

            def slow_native_call():
                unpatched.sleep(0.4)

            for _ in range(2):
                vthreads.Thread.of_virtual().name("evil\x1b[2J").start(slow_native_call).join()

        log = program(script).stderr
        assert log.count("in slow_native_call") == 1
        assert "pinned carrier-" in log and "offload" in log and "platform_threads" in log
        assert "\x1b" not in log
