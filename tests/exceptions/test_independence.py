"""The runtime depends on nothing that a program can replace or break."""

import logging
import threading
import time

import pytest

import vthreads
from tests.support import PATIENCE, program, quiet, results, until
from vthreads._core import notices


def test_mocked_clocks_and_system_calls_do_not_reach_the_runtime():
    def script():
        import contextlib
        import os
        import socket
        import sys
        import tempfile
        import threading
        import time
        from unittest import mock

        import vthreads

        vthreads.patch_all()
        pair, file = socket.socketpair(), tempfile.TemporaryFile()  # noqa: SIM115
        sleep, real = time.sleep, (time.monotonic, time.time, os.getpid, os.fstat)

        def work():
            sleep(0.01)
            threading.Event().wait(0.01)
            with contextlib.suppress(TimeoutError), vthreads.timeout(0.01):
                pair[0].recv(1)
            file.write(b"data")
            file.seek(0)
            return vthreads.blocking(file.read), vthreads.stats().threads

        names = {
            "time": "monotonic time process_time thread_time sleep",
            "os": "getpid fstat stat lseek get_blocking eventfd read write close dup",
            "select": "poll epoll select",
            "gc": "get_count isenabled get_threshold",
        }
        with contextlib.ExitStack() as stack:
            for module, functions in names.items():
                for name in functions.split():
                    stack.enter_context(mock.patch(f"{module}.{name}", side_effect=AssertionError))
            # As freezegun does, replace the functions in every module that has imported them.
            for name, module in list(sys.modules.items()):
                for key, value in list(vars(module).items()) if name.startswith("vthreads") else ():
                    if any(value is function for function in real):
                        stack.enter_context(mock.patch.object(module, key, lambda: 0))
            outcome = vthreads.run(work)
        print(outcome)

    done = program(script)
    assert (done.stdout, done.stderr) == ("(b'data', 1)\n", "")


def test_the_runtimes_threads_run_no_code_of_a_target_or_a_thread():
    calls = []

    def record(self, *args):
        if not vthreads.is_virtual() and threading.current_thread().name == "vthreads":
            calls.append(args)
        raise AttributeError

    class Meta(type):
        __hash__ = __repr__ = record

    class Target(metaclass=Meta):
        __getattr__ = __repr__ = __hash__ = record

        def __call__(self, argument):
            with vthreads._core.Pinned():  # This holds the carrier as an unknown C call would.
                released.wait()

    class Named(vthreads.Thread):
        __getattr__ = record
        name = property(record)

    released = threading.Event()
    with vthreads.Scheduler(1) as scheduler:
        thread = Named(target=Target(), name="named", args=[True])
        quiet().scheduler(scheduler).start(thread.start).join()
        try:
            until(lambda: scheduler._pool.counts["pins"])
            assert "named" in vthreads.dump()
        finally:
            released.set()
    assert not calls


def test_an_error_on_a_runtime_thread_is_logged_and_the_thread_goes_on(caplog):
    errors = [None, LookupError()]

    def loop():
        if error := errors.pop():
            raise error

    with caplog.at_level(logging.WARNING, "vthreads"):
        notices.keep_running("test", loop)
        until(lambda: "LookupError" in caplog.text)
    assert not errors and "test_independence.py" in caplog.text


@pytest.mark.parametrize("base", [threading.Thread, vthreads.Thread])
def test_a_subclass_may_use_any_name_that_the_stdlib_leaves_free(base):
    names = ["_pool", "_value", "_error", "_handler", "_virtual", "_fail", "_scope", "state"]

    class Worker(base):
        def run(self):
            self.seen = [getattr(self, name) for name in names]

    worker = Worker()
    for name in names:
        setattr(worker, name, "mine")
    worker.start()
    worker.join()
    assert worker.seen == [getattr(worker, name) for name in names] == ["mine"] * len(names)


def test_vthreads_keeps_only_prefixed_fields_on_a_thread():
    public = {"future", "interrupt", "is_virtual", "result", "state"}
    public |= {"of_platform", "of_virtual", "ofPlatform", "ofVirtual"}
    with vthreads.TaskScope() as scope:
        threads = [scope.fork(int), quiet().start(int), vthreads.Thread.of_platform().start(int)]
    results(threads)
    stdlibs = {*dir(threading.Thread()), *public}
    extra = {name for thread in threads for name in dir(thread)} - stdlibs
    assert not [name for name in extra if not name.startswith(("_vthreads_", "__", "_is_protocol"))]


def test_an_interrupt_that_a_thread_never_met_does_not_pass_on_with_its_ident():
    def script():
        import threading

        import vthreads

        stop, idents = threading.Event(), []

        def nap():
            vthreads.sleep(0.001)
            idents.append(threading.get_ident())

        first = threading.Thread(target=stop.wait)
        first.start()
        vthreads.interrupt(first)
        stop.set()
        first.join()
        for count in range(1, 30):
            later = threading.Thread(target=nap)
            later.start()
            later.join()
            assert len(idents) == count

    program(script)


def test_a_lock_is_not_owned_by_a_later_thread_with_its_holders_ident():
    lock = threading.RLock()
    start = quiet(vthreads.Thread.of_platform()).start
    start(lock.acquire).join()
    assert not any(start(lock.acquire, False).result() for _ in range(20))


VALUE = vthreads.ScopedValue()
BLOCKS = {
    "timeout": (lambda: vthreads.timeout(0.001), lambda: time.sleep(0.01) is None),
    "scope": (lambda: vthreads.TaskScope(0.001), lambda: time.sleep(0.01) is None),
    "binding": (lambda: VALUE.bind(1), lambda: not VALUE.is_bound()),
    "no preemption": (vthreads.no_preemption, lambda: not _task().no_preemption),
    "uninterruptible": (vthreads.uninterruptible, lambda: not _task().scopes),
}


def _task():
    return vthreads._core.current_task()


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("builder", [vthreads.Thread.of_virtual, vthreads.Thread.of_platform])
def test_a_block_that_another_thread_closes_ends_for_the_thread_that_entered_it(builder, name):
    block, has_ended = BLOCKS[name]

    def rows():
        with block():
            yield

    def consume():
        generator = rows()
        next(generator)
        with vthreads.uninterruptible():
            quiet().start(generator.close).result(PATIENCE)
        return has_ended()

    assert quiet(builder()).start(consume).result(PATIENCE)
