"""Threads that are made in each of the usual ways can be saved."""

import concurrent.futures
import contextvars
import functools
import threading

import pytest

import vthreads
from tests.serialization.support import bytes_of, pause, resume, write, written
from tests.support import PATIENCE, program, quiet


def job(first, second=2):
    return first, second, pause()


def joined(thread):
    thread.start()
    thread.join(PATIENCE)


def submitted(executor):
    with executor:
        executor.submit(job, 1, second=2).result(PATIENCE)


def forked():
    with vthreads.TaskScope.supervised() as scope:
        subtask = scope.fork(job, 1)
    subtask.result()


WITH_RESULT = {
    "spawn": lambda: vthreads.spawn(job, 1).result(),
    "spawn with keywords": lambda: vthreads.spawn(job, first=1).result(),
    "spawn of a partial": lambda: vthreads.spawn(functools.partial(job, 1)).result(),
    "run": lambda: vthreads.run(job, 1),
    "virtual builder": lambda: (
        vthreads.Thread.of_virtual().inherit_context().start(job, 1).result()
    ),
    "platform builder": lambda: vthreads.Thread.of_platform().start(job, 1).result(),
    "VirtualThreadExecutor": lambda: submitted(vthreads.VirtualThreadExecutor()),
    "with a factory": lambda: submitted(vthreads.VirtualThreadExecutor(1, quiet().factory())),
    "ThreadPoolExecutor": lambda: submitted(concurrent.futures.ThreadPoolExecutor(1)),
    "scope": forked,
}


@pytest.mark.parametrize("way", WITH_RESULT.values(), ids=WITH_RESULT)
def test_a_thread_with_a_result_ends_with_serialized(way):
    with pytest.raises(vthreads.Serialized):
        way()
    assert resume(written.pop(), 3) == (1, 2, 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [lambda: threading.Thread(target=job, args=[1]), lambda: threading.Timer(0, job, [1])],
    ids=["Thread", "Timer"],
)
def test_a_stdlib_thread_ends_in_silence(make):
    joined(make())
    assert resume(written.pop(), 3) == (1, 2, 3)


def test_an_unpatched_stdlib_thread_ends_in_silence():
    def script():
        import threading

        import vthreads

        def job():
            return "resumed", vthreads.park_and_serialize(written.append)

        written = []
        thread = threading.Thread(target=job)
        thread.start()
        thread.join()
        assert vthreads.unpark_serialized(written[0], 1).result() == ("resumed", 1)

    assert program(script).stderr == ""


def test_the_target_may_be_the_call_itself():
    assert resume(bytes_of(vthreads.spawn(vthreads.park_and_serialize, write)), 4) == 4


def test_a_pools_worker_goes_on_to_the_next_task():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        saved, following = pool.submit(job, 1), pool.submit(int, "7")
    assert isinstance(saved.exception(), vthreads.Serialized)
    assert following.result() == 7


@pytest.mark.parametrize("daemon", [True, False])
def test_the_name_and_the_daemon_flag_are_kept(daemon):
    def own():
        me = threading.current_thread()
        pause()
        return me is threading.current_thread(), me.name, me.daemon, vthreads.is_virtual()

    for fn in (own, pause):
        thread = vthreads.unpark_serialized(bytes_of(quiet().name("é\n").daemon(daemon).start(fn)))
        assert (thread.name, thread.daemon) == ("é\n", daemon)
        assert thread.result(PATIENCE) == ((True, "é\n", daemon, True) if fn is own else None)


class Counter(threading.Thread):
    def __init__(self, limit):
        super().__init__(name="counter")
        self.limit, self.seen = limit, []

    def run(self):
        for number in range(self.limit):
            self.seen.append((number, self.step(), self is threading.current_thread()))

    @classmethod
    def step(cls):
        return pause()


def test_a_subclass_is_resumed_as_itself_with_its_attributes():
    joined(Counter(2))
    thread = vthreads.unpark_serialized(
        bytes_of(vthreads.unpark_serialized(written.pop(), "a")), "b"
    )
    thread.result(PATIENCE)
    assert isinstance(thread, Counter) and thread.name == "counter"
    assert thread.seen == [(0, "a", True), (1, "b", True)]


class Wrapping:
    def run(self):
        try:
            super().run()
        finally:
            self.ended = True


class StdlibWrapping(Wrapping, threading.Thread):
    pass


class VirtualWrapping(Wrapping, vthreads.Thread):
    pass


@pytest.mark.parametrize("kind, value", [(StdlibWrapping, None), (VirtualWrapping, (1, 2, 3))])
def test_a_subclass_that_calls_its_bases_run(kind, value):
    original = kind(target=job, args=[1])
    joined(original)
    thread = vthreads.unpark_serialized(written.pop(), 3)
    assert thread.result(PATIENCE) == value
    assert thread.ended and not hasattr(original, "ended")


def test_context_variables_are_not_saved():
    def job():
        VARIABLE.set("set")
        pause()
        return VARIABLE.get()

    assert resume(bytes_of(vthreads.spawn(job))) == "default"


VARIABLE = contextvars.ContextVar("variable", default="default")
