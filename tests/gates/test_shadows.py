"""Who keeps a shadow, who borrows one, and what happens when there are none left."""

import threading

import vthreads
from tests.support import PATIENCE, results, until
from vthreads._os.unpatched import get_ident


def test_each_thread_keeps_its_own_thread_locals(probe, start):
    everyone = threading.Barrier(50)

    def work(mine):
        first = probe.swap(mine)
        everyone.wait()
        return first, probe.swap(0)

    assert results([start(work, n) for n in range(50)]) == [(0, n) for n in range(50)]


def test_an_ended_threads_values_are_destroyed_and_reach_nobody(probe, alone):
    before = probe.counts()[0]
    assert [alone(probe.swap, 7).result(PATIENCE) for _ in range(20)] == [0] * 20
    until(lambda: probe.counts()[0] >= before + 20)


def test_blocking_and_nested_calls_use_the_callers_shadow(probe, passing, alone):
    def work():
        first = vthreads.blocking(probe.thread)
        return {first, probe.thread(), probe.call(probe.thread), passing.call(get_ident)}

    assert len(alone(work).result(PATIENCE)) == 1


def test_threads_borrow_one_shadow_for_a_library_that_keeps_nothing(run):
    def body():
        import threading

        import vthreads
        from vthreads._gates import gating
        from vthreads._os.unpatched import get_ident

        vthreads.patch_all()
        import passing

        everyone = threading.Barrier(500)

        def work():
            assert passing.call(get_ident) != get_ident()
            everyone.wait()
            return gating.status()

        seen = [each.result() for each in [vthreads.spawn(work) for _ in range(500)]]
        assert max(each.shadows for each in seen) < 40
        assert max(each.kept_shadows for each in seen) == 0

    run(body)


def test_a_borrowed_shadow_is_kept_once_another_library_has_run_on_it(probe, passing, alone):
    def work():
        passing.call(lambda: probe.swap(5))
        assert alone(passing.call, lambda: probe.swap(6)).result(PATIENCE) == 0
        return probe.swap(0)

    assert alone(work).result(PATIENCE) == 5


def test_past_the_limit_threads_borrow_with_one_warning(run):
    def body():
        import threading

        import vthreads
        from vthreads._gates import gating

        vthreads.patch_all()
        import probe

        everyone = threading.Barrier(8)

        def work(mine):
            probe.swap(mine)
            probe.call(everyone.wait)
            return probe.swap(mine), gating.status().kept_shadows

        seen = [each.result() for each in [vthreads.spawn(work, n) for n in range(1, 9)]]
        assert seen[0][0] == 1
        assert seen[1][0] == 2 and max(kept for _, kept in seen) == 2
        assert vthreads.spawn(probe.swap, 0).result() == 0

    assert run(body, VTHREADS_MAX_SHADOWS=2).stderr.count("max_shadows is 2") == 1


def test_with_no_shadow_to_be_had_the_call_runs_in_place(run):
    def body():
        import threading

        import vthreads
        from vthreads._gates import gating
        from vthreads._os.unpatched import get_ident

        vthreads.patch_all()
        import passing

        gating.compiled_if_loaded().set_limits(0, 2, 2, 0.01)
        everyone = threading.Barrier(5)

        def work():
            return get_ident() == passing.call(lambda: (everyone.wait(), get_ident())[1])

        in_place = [each.result() for each in [vthreads.spawn(work) for _ in range(5)]]
        assert sorted(in_place) == [False] * 2 + [True] * 3

    assert run(body).stderr.count("max_shadows") == 2  # One warning names it twice.


def test_shadows_end_with_their_threads(run):
    def body():
        import os

        import vthreads
        from tests.support import until
        from vthreads._gates import gating

        vthreads.patch_all()
        import probe

        source, sink = os.pipe()
        vthreads.spawn(probe.thread).result()
        before = len(os.listdir("/proc/self/task"))
        threads = [vthreads.spawn(probe.wait, source) for _ in range(40)]
        until(lambda: gating.status().hand_offs >= 40)
        os.write(sink, bytes(40))
        assert [each.result() for each in threads] == [[]] * 40
        until(lambda: not gating.status().kept_shadows)
        spares = gating.status().shadows
        assert spares <= 16
        until(lambda: len(os.listdir("/proc/self/task")) <= before + spares + 2)

    run(body)
