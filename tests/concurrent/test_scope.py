import gc
import os
import queue
import socket
import threading
import time
import weakref

import pytest

import vthreads
from tests.support import PATIENCE, program, until, until_parked
from vthreads import CountDownLatch, Interrupted, ScopedValue, TaskScope
from vthreads.testing import simulate


def forever():
    vthreads.sleep(3600)


def fail(error):
    raise error


def fail_when_interrupted(error):
    try:
        forever()
    finally:
        raise error


def test_no_child_outlives_the_block(inside):
    @inside
    def _():
        barrier = threading.Barrier(20)
        with TaskScope() as scope:
            children = [
                scope.fork(lambda n, *, by: (barrier.wait(), n * by), n, by=2) for n in range(20)
            ]
        assert not any(child.is_alive() for child in children)
        assert [child.result()[1] for child in children] == list(range(0, 40, 2))
        assert all(child.is_virtual and child._vthreads_scope is scope for child in children)


def test_a_failure_interrupts_the_rest_and_all_real_failures_come_out(inside):
    @inside
    def _():
        first, second = ValueError(), KeyError()
        with pytest.raises(ExceptionGroup) as caught, TaskScope() as scope:
            sleeper = scope.fork(forever)
            scope.fork(fail_when_interrupted, second)
            scope.fork(fail, first)
        assert caught.value.exceptions == (first, second)
        with pytest.raises(Interrupted):
            sleeper.result()


def test_a_failure_interrupts_the_block_too(inside):
    @inside
    def _():
        with pytest.raises(ExceptionGroup), TaskScope() as scope:
            scope.fork(fail, ValueError())
            forever()
        vthreads.sleep(0.001)  # no interrupt is left over


def test_the_blocks_own_error_stays_bare_unless_children_failed_too():
    mine, theirs = ValueError(), KeyError()
    with pytest.raises(ValueError), TaskScope() as scope:
        scope.fork(forever)
        raise mine
    with pytest.raises(ExceptionGroup) as caught, TaskScope() as scope:
        scope.fork(fail_when_interrupted, theirs)
        raise mine
    assert caught.value.exceptions == (theirs, mine)


def test_a_failure_that_the_block_raises_again_comes_out_once():
    with pytest.raises(ExceptionGroup) as caught, TaskScope() as scope:
        child = scope.fork(fail, ValueError())
        with vthreads.uninterruptible():
            child.result(PATIENCE)
    assert len(caught.value.exceptions) == 1


def test_exit_in_a_child_stays_bare():
    with pytest.raises(SystemExit), TaskScope() as scope:
        scope.fork(forever)
        scope.fork(fail, SystemExit(3))


def test_cancel_stops_children_in_every_kind_of_wait():
    lock, (near, far), (reader, writer) = threading.Lock(), socket.socketpair(), os.pipe()
    waits = [lock.acquire, queue.Queue().get, threading.Event().wait, vthreads.Channel().receive]
    waits += [lambda: near.recv(1), lambda: os.read(reader, 1), lambda: time.sleep(3600)]
    with lock, near, far, TaskScope() as scope:
        children = [scope.fork(wait) for wait in waits]
        until_parked(*children)
        scope.cancel()
        children.append(scope.fork(forever))
        vthreads.sleep(0.001)  # the block goes on
    os.close(reader), os.close(writer)
    assert scope.cancelled
    for child in children:
        with pytest.raises(Interrupted):
            child.result()


def test_a_child_is_interrupted_only_once():
    def tidy(scope):
        try:
            forever()
        except Interrupted:
            scope.cancel()
            vthreads.sleep(20)  # over the deadline
            return "tidied"

    def main():
        with TaskScope(timeout=10) as scope:
            scope.cancel()
            child = scope.fork(tidy, scope)
        return child.result()

    assert simulate(main) == "tidied"


def test_interrupting_one_child_leaves_the_others_alone():
    with TaskScope() as scope:
        victim = scope.fork(forever)
        other = scope.fork(lambda: (victim.join(), vthreads.sleep(0.001), "done")[-1])
        victim.interrupt()
    assert other.result() == "done"


def test_the_deadline_stops_the_children_and_the_block(inside):
    @inside
    def _():
        for body in (int, forever):
            with pytest.raises(TimeoutError, match="0.005 s"), TaskScope(timeout=0.005) as scope:
                child = scope.fork(forever)
                body()
            assert not child.is_alive()


def test_the_deadline_reaches_children_while_the_owner_cannot_be_interrupted():
    with pytest.raises(TimeoutError), TaskScope(timeout=0.005) as scope:
        child = scope.fork(forever)
        with vthreads.uninterruptible():
            child.join()


def test_a_failure_while_timing_out_is_not_lost():
    with pytest.raises(ExceptionGroup) as caught, TaskScope(timeout=0.005) as scope:
        scope.fork(fail_when_interrupted, KeyError())
    assert [type(error) for error in caught.value.exceptions] == [KeyError, TimeoutError]


def nest(depth, started, ended):
    try:
        with TaskScope() as scope:
            for _ in range(2 if depth else 0):
                scope.fork(nest, depth - 1, started, ended)
            started.count_down()
            if not depth:
                forever()
    finally:
        ended.append(depth)


def test_an_interrupt_travels_down_nested_scopes(anywhere):
    started, ended = CountDownLatch(15), []
    root = anywhere(nest, 3, started, ended)
    assert started.wait(PATIENCE)
    root.interrupt()
    with pytest.raises(Interrupted):
        root.result(PATIENCE)
    assert len(ended) == 15 and ended[-1] == 3


def test_a_timeout_round_a_scope_cancels_it():
    outer = pytest.raises(TimeoutError, match="^timed out")
    with outer, vthreads.timeout(0.005), TaskScope(timeout=3600) as scope:
        child = scope.fork(forever)
    assert not child.is_alive()


def test_cancellation_survives_a_handled_failure_of_an_inner_scope():
    def middle():
        with pytest.raises(ExceptionGroup), TaskScope() as inner:
            inner.fork(fail_when_interrupted, KeyError())
        forever()

    with TaskScope() as outer:
        child = outer.fork(middle)
        outer.cancel()
    with pytest.raises(Interrupted):
        child.result()


@pytest.mark.parametrize("limit", [None, 1, 3])
def test_children_can_fork_and_keep_to_the_limit(inside, limit):
    running, seen = set(), []

    def crawl(scope, name):
        running.add(name)
        seen.append(len(running))
        for branch in "ab" if len(name) < 4 else "":
            scope.fork(crawl, scope, name + branch)
        vthreads.yield_now()
        running.remove(name)

    @inside
    def _():
        with TaskScope(limit=limit) as scope:
            scope.fork(crawl, scope, "")

    assert len(seen) == 31 and max(seen) <= (limit or 31)


def test_a_grandchild_can_fork_into_a_full_scope():
    def child():
        with TaskScope() as inner:
            inner.fork(outer.fork, ran.append, True)

    ran = []
    with TaskScope(limit=1) as outer:
        outer.fork(child)
    assert ran == [True]


def test_the_limit_holds_back_fork(anywhere):
    gate, forked = threading.Event(), []

    def owner():
        with TaskScope(limit=2) as scope:
            for _ in range(5):
                forked.append(scope.fork(gate.wait))

    thread = anywhere(owner)
    until(lambda: len(forked) >= 2)
    until_parked(thread)
    assert len(forked) == 2
    gate.set()
    thread.result(PATIENCE)
    assert len(forked) == 5


def test_a_failure_ends_an_endless_loop_of_limited_forks(inside):
    @inside
    def _():
        with pytest.raises(ExceptionGroup), TaskScope(limit=2) as scope:
            while True:
                scope.fork(fail, ValueError())


def test_what_the_limit_held_back_never_starts_after_cancel():
    ran, held = [], []

    def first():
        held.append(scope.fork(ran.append, "queued"))
        scope.cancel()

    with TaskScope(limit=1) as scope:
        scope.fork(first)
        held.append(scope.fork(ran.append, "waiting"))
    assert not ran and len(held) == 2
    for child in held:
        with pytest.raises(Interrupted):
            child.result()


def test_first_success_wins_over_failures_and_cancels_the_rest(inside):
    @inside
    def _():
        with TaskScope.first_success() as scope:
            loser = scope.fork(fail, ValueError())
            scope.fork(fail_when_interrupted, KeyError())
            scope.fork(lambda: loser.join() or "won")
        assert scope.result() == "won"


def test_first_success_can_be_none():
    with TaskScope.first_success() as scope:
        scope.fork(forever)
        scope.fork(lambda: None)
    assert scope.result() is None


def test_first_success_raises_when_nobody_succeeds():
    with pytest.raises(ExceptionGroup) as caught, TaskScope.first_success() as scope:
        scope.fork(fail, ValueError())
        scope.fork(fail, KeyError())
    assert len(caught.value.exceptions) == 2
    with pytest.raises(ExceptionGroup):
        scope.result()
    with pytest.raises(TimeoutError) as late, TaskScope.first_success(timeout=0.005) as scope:
        scope.fork(fail_when_interrupted, ValueError())
    assert isinstance(late.value.__cause__, ExceptionGroup)
    with TaskScope.first_success() as scope:
        pass
    with pytest.raises(RuntimeError, match="no child"):
        scope.result()


def test_a_supervised_failure_cancels_nobody_and_is_logged_only_if_unseen(caplog):
    with TaskScope.supervised() as scope:
        seen, unseen = scope.fork(fail, ValueError("seen")), scope.fork(fail, KeyError("unseen"))
        survivor = scope.fork(
            lambda a, b: (a.join(), b.join(), vthreads.sleep(0.001)), seen, unseen
        )
    assert survivor.result() == (None, None, None)
    with pytest.raises(ValueError):
        seen.result()
    del seen, unseen
    gc.collect()  # without the GIL, what an idle carrier made is freed only by a collection
    logged = [record.exc_info[1] for record in caplog.records if "supervised" in record.message]
    assert [error.args for error in logged] == [("unseen",)]


def test_a_long_lived_scope_forgets_its_ended_children(no_collection):
    class Result:
        pass

    with TaskScope(limit=10) as scope:
        child = scope.fork(Result)
        result = weakref.ref(child.result(PATIENCE))
        del child
        for _ in range(4000):
            scope.fork(int)
        assert len(scope._children) < 1500
        assert result() is None


def test_forks_inherit_scoped_values_and_bindings_nest():
    user = ScopedValue("user")

    def child():
        with user.bind("inner"), TaskScope() as scope:
            grandchild = scope.fork(user.get)
        return grandchild.result(), user.get()

    with TaskScope() as scope:
        before = scope.fork(user.is_bound)
        with user.bind("outer"):
            bound = scope.fork(child)
    assert (before.result(), bound.result()) == (False, ("inner", "outer"))
    assert user.get(None) is None
    with pytest.raises(LookupError, match="'user'.* not bound"):
        user.get()


def test_misuse_gets_a_clear_error():
    scope = TaskScope.first_success()
    with pytest.raises(RuntimeError, match="not been entered"):
        scope.fork(int)
    with scope:
        child = scope.fork(forever)
        for result in (scope.result, child.result):
            with pytest.raises(RuntimeError, match="has not ended"):
                result()
        with pytest.raises(TypeError, match="needs a function"):
            scope.fork(7)
        assert "first success, open" in repr(scope)
        scope.cancel()
    with pytest.raises(RuntimeError, match="has ended"):
        scope.fork(int)
    with pytest.raises(RuntimeError, match="has been used"), scope:
        pass
    with pytest.raises(RuntimeError, match="only TaskScope.first_success"):
        TaskScope().result()
    with pytest.raises(ValueError, match="limit is 0"):
        TaskScope(limit=0)
    with pytest.raises(TypeError, match="timeout is 'soon'"):
        TaskScope(timeout="soon")


def test_a_fork_that_cannot_start_raises_and_leaves_the_scope_usable():
    def main():
        import vthreads

        vthreads.configure(max_threads=2)
        gate = vthreads.CountDownLatch(1)
        with vthreads.TaskScope(limit=3) as scope:
            for _ in range(5):
                try:
                    scope.fork(gate.wait)
                except RuntimeError as error:
                    print("max_threads" in str(error))
            gate.count_down()

    assert program(main).stdout.split() == ["True"] * 3


def test_ctrl_c_cancels_the_children_and_waits_for_them():
    def main():
        import signal
        import threading

        import vthreads

        def child(depth, ended):
            try:
                with vthreads.TaskScope() as scope:
                    if depth:
                        scope.fork(child, depth - 1, ended)
                    else:
                        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                        # CPython misses a signal that lands just before a thread sleeps.
                        main_task.notify()
                        vthreads.sleep(3600)
            finally:
                vthreads.sleep(0.002)
                ended.append(depth)

        def once_the_owner_waits(scope, ended):
            while scope._owner.waiter is None:
                vthreads.sleep(0.001)
            child(2, ended)

        for body in (int, vthreads.park, lambda: scope.fork(int)):
            ended = []
            try:
                with vthreads.TaskScope(limit=1) as scope:
                    main_task = scope._owner
                    scope.fork(once_the_owner_waits, scope, ended)
                    body()
            except KeyboardInterrupt:
                print(ended)

    assert program(main).stdout.splitlines() == ["[0, 1, 2]"] * 3
